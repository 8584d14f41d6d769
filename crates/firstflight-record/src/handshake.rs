//! Turns this crate's errors into handshake failures, so that every handshake reports them alike.
//!
//! The peer may be sent a failure's text in the clear, so no text here names a key or a time.
//! The log gets the times.

use firstflight_session::{ErrorKind, HandshakeError, PeerIdentity};

use crate::{BadSignature, DelegationError, Id, IdError, NameError, RecordError, SignError};

fn out_of_period(error: &dyn std::error::Error, detail: &'static str) -> HandshakeError {
    tracing::info!(%error, "refused the peer's credential");
    HandshakeError::new(ErrorKind::Expired, detail)
}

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
            E::Expired { .. } => {
                let detail = "the delegation has expired, by the clock of the side that checked it: renew it or set that clock";
                return out_of_period(&error, detail);
            }
            E::NotYetValid { .. } => {
                let detail = "the delegation is not valid yet, by the clock of the side that checked it: check that clock";
                return out_of_period(&error, detail);
            }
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
            E::Expired { .. } => {
                let detail =
                    "the certificate has expired, by the clock of the side that checked it";
                return out_of_period(&error, detail);
            }
            E::NotYetValid { .. } => {
                let detail =
                    "the certificate is not valid yet, by the clock of the side that checked it";
                return out_of_period(&error, detail);
            }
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

#[cfg(test)]
mod tests {
    use firstflight_session::UnixTime;

    use super::*;

    #[test]
    fn a_failure_names_the_clock_and_not_what_it_reads() {
        let (not_before, not_after, now) = <(UnixTime, UnixTime, UnixTime)>::default();
        for error in [
            RecordError::from(DelegationError::Expired { not_after, now }),
            DelegationError::NotYetValid { not_before, now }.into(),
            NameError::Expired { not_after, now }.into(),
            NameError::NotYetValid { not_before, now }.into(),
        ] {
            assert!(error.to_string().contains("1970"));
            let sent = HandshakeError::from(error);
            assert_eq!(sent.kind(), ErrorKind::Expired);
            assert!(sent.detail().contains("clock"), "{sent}");
            assert!(!sent.detail().contains(char::is_numeric), "{sent}");
        }
    }
}
