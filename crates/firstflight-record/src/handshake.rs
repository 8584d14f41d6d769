//! Turns this crate's errors into handshake failures, so that every handshake reports them alike.
//!
//! The peer may be sent a failure's text in the clear, so no text here names a key.

use firstflight_session::{ErrorKind, HandshakeError, PeerIdentity};

use crate::{BadSignature, DelegationError, Id, IdError, NameError, RecordError, SignError};

impl From<Id> for PeerIdentity {
    fn from(id: Id) -> Self {
        Self::Ed25519(*id.as_bytes())
    }
}

impl From<BadSignature> for HandshakeError {
    fn from(error: BadSignature) -> Self {
        Self::new(ErrorKind::Forged, error.to_string())
    }
}

impl From<IdError> for HandshakeError {
    fn from(error: IdError) -> Self {
        Self::new(ErrorKind::BadCredential, error.to_string())
    }
}

impl From<SignError> for HandshakeError {
    fn from(error: SignError) -> Self {
        tracing::error!(%error, "cannot sign a handshake");
        Self::new(ErrorKind::Internal, "the signer failed")
    }
}

impl From<DelegationError> for HandshakeError {
    fn from(error: DelegationError) -> Self {
        use DelegationError as E;
        let kind = match error {
            E::Expired { .. } | E::NotYetValid { .. } => ErrorKind::Expired,
            E::Forged => ErrorKind::Forged,
            E::Malformed(_) => ErrorKind::Malformed,
            E::NeverValid | E::Format(_) | E::Key(_) => ErrorKind::BadCredential,
            E::OtherNodeKey(_) | E::OtherIdentity(_) => {
                return Self::new(ErrorKind::BadCredential, "the delegation names another key");
            }
            E::Sign(error) => return error.into(),
        };
        Self::new(kind, error.to_string())
    }
}

impl From<NameError> for HandshakeError {
    fn from(error: NameError) -> Self {
        use NameError as E;
        let kind = match error {
            E::Expired { .. } | E::NotYetValid { .. } => ErrorKind::Expired,
            E::NoCertificate | E::UnknownIssuer => ErrorKind::WrongServer,
            E::Invalid(_) => ErrorKind::BadCredential,
            E::OtherKey(_) => {
                return Self::new(ErrorKind::WrongServer, "the certificate is for another key");
            }
            E::OtherName(_) => {
                return Self::new(
                    ErrorKind::WrongServer,
                    "the certificate is for another name",
                );
            }
        };
        Self::new(kind, error.to_string())
    }
}

impl From<RecordError> for HandshakeError {
    fn from(error: RecordError) -> Self {
        use RecordError as E;
        let kind = match error {
            E::Forged => ErrorKind::Forged,
            E::Malformed(_) | E::TooLarge(_) => ErrorKind::Malformed,
            E::OutlastsDelegation | E::NeverValid | E::Format(_) => ErrorKind::BadCredential,
            E::OtherIdentity(_) => {
                return Self::new(
                    ErrorKind::WrongServer,
                    "the record is from another identity",
                );
            }
            E::Delegation(error) => return error.into(),
            E::Name(error) => return error.into(),
            E::Sign(error) => return error.into(),
        };
        Self::new(kind, error.to_string())
    }
}
