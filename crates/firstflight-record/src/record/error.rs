//! The ways in which making or reading a record fails.

use firstflight_session::codec::DecodeError;

use crate::{DelegationError, Id, NameError, Record, SignError};

/// Why a record cannot be made or accepted.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The record is genuine, and from this identity, which was not asked for.
    #[error("the record is from another identity, {0}")]
    OtherIdentity(Id),
    /// The signature is not the signing key's.
    #[error("the record is forged or damaged: its signature does not match")]
    Forged,
    /// Its validity reaches outside its delegation's.
    #[error("the record claims to be valid when its delegation is not")]
    OutlastsDelegation,
    /// It would end before it starts.
    #[error("a record must end after it starts")]
    NeverValid,
    /// It has this many bytes, which is more than [`Record::MAX_LEN`].
    #[error("the record has {0} bytes, and the limit is {max}", max = Record::MAX_LEN)]
    TooLarge(usize),
    /// Its format is this unknown one.
    #[error("the record has format {0}, which this version does not know")]
    Format(u8),
    /// Its bytes do not parse.
    #[error("the record is malformed: {0}")]
    Malformed(#[from] DecodeError),
    /// Its delegation is bad.
    #[error(transparent)]
    Delegation(#[from] DelegationError),
    /// Its certificates do not bind the name.
    #[error(transparent)]
    Name(#[from] NameError),
    /// The signer failed.
    #[error(transparent)]
    Sign(#[from] SignError),
}
