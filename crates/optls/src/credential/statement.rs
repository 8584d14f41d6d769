//! The signed part of a delegation, and its wire form.

use firstflight_record::{CertificateDer, Chain};
use firstflight_session::codec::{DecodeError, Put, Reader};

use super::{FOR_NONCE, FOR_PERIOD, FORMAT, decode_chain};
use crate::{Curve, Error, Period, PublicKey, Role};

/// What the signer of a delegation says.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    pub(crate) role: Role,
    pub(crate) key: PublicKey,
    pub(crate) bound: Bound,
    pub(crate) signer: Delegator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bound {
    Period(Period),
    Nonce([u8; 32]),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Delegator {
    Identity(Chain),
    /// A signing certificate's chain, and the TLS signature scheme that its key uses.
    Certificate(Vec<CertificateDer<'static>>, u16),
}

impl Statement {
    /// Keeps these signatures apart from all others by the same key.
    pub(crate) const CONTEXT: &str = "optls delegation";

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(320);
        out.put_u8(FORMAT);
        match &self.bound {
            Bound::Period(period) => {
                out.put_u8(FOR_PERIOD);
                period.encode(&mut out);
            }
            Bound::Nonce(nonce) => {
                out.put_u8(FOR_NONCE);
                out.put(nonce);
            }
        }
        out.put_u8((self.role == Role::Client).into());
        out.put_u16(match self.key.curve() {
            Curve::X25519 => 29,
            #[cfg(feature = "tls")]
            Curve::P256 => 23,
        });
        out.put_vector(self.key.as_bytes());
        match &self.signer {
            Delegator::Identity(chain) => {
                out.put_u8(0);
                chain.encode(&mut out);
            }
            Delegator::Certificate(chain, scheme) => {
                out.put_u8(1);
                out.put_vectors(chain);
                out.put_u16(*scheme);
            }
        }
        out
    }

    pub(super) fn decode(bound: Bound, r: &mut Reader<'_>) -> Result<Self, Error> {
        let role = if r.flag("role")? {
            Role::Client
        } else {
            Role::Server
        };
        let curve = match r.u16("curve")? {
            29 => Curve::X25519,
            #[cfg(feature = "tls")]
            23 => Curve::P256,
            _ => return Err(DecodeError::Invalid("curve").into()),
        };
        let key = PublicKey::from_bytes(curve, r.vector("key")?)?;
        let signer = match r.flag("signer")? {
            false => Delegator::Identity(Chain::decode(r)?),
            true => Delegator::Certificate(decode_chain(r)?, r.u16("signature scheme")?),
        };
        Ok(Self {
            role,
            key,
            bound,
            signer,
        })
    }
}
