//! Carries one handshake's secrets between the hooks that rustls calls.
//!
//! Key exchange groups and HKDF providers are `&'static` and learn nothing of the connection that
//! they serve. So the wrapper around a connection lends its [`Scope`] to the thread for the length
//! of each call into rustls, and takes it back afterwards, even on a panic. A hook that finds no
//! scope fails the handshake.

use std::cell::RefCell;

use firstflight_session::{PeerIdentity, Secret};
use rustls::{CertificateError, PeerMisbehaved};

use super::{Authentication, Scheme};
use crate::{Curve, Error, PrivateKey, PublicKey};

thread_local! {
    static CURRENT: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// What the hooks of one handshake share.
#[derive(Default)]
pub(super) struct Scope {
    /// The curve of the credential that the server chose. No other group may win.
    pub(super) curve: Option<Curve>,
    /// Our ephemeral key, until the peer's MAC is checked or the handshake ends.
    pub(super) ephemeral: Option<PrivateKey>,
    /// The peer's ephemeral share.
    pub(super) peer_share: Option<PublicKey>,
    /// The key in the peer's credential and whom it stands for, once the credential is verified.
    pub(super) credential: Option<(PublicKey, PeerIdentity)>,
    /// The static secret of a mixed scheme, until the master secret takes it.
    pub(super) master_input: Option<Secret>,
    pub(super) authentication: Authentication,
    /// Why we failed the handshake. rustls keeps only the alert.
    pub(super) failure: Option<Error>,
}

impl Scope {
    /// Runs `call` with this scope lent to the thread.
    pub(super) fn enter<T>(&mut self, call: impl FnOnce() -> T) -> T {
        struct Lent<'a> {
            home: &'a mut Scope,
            outer: Option<Scope>,
        }
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                *self.home = CURRENT.replace(self.outer.take()).unwrap_or_default();
            }
        }

        let outer = CURRENT.replace(Some(std::mem::take(self)));
        let _lent = Lent { home: self, outer };
        call()
    }

    /// Erases every secret and keeps the outcome.
    pub(super) fn finish(&mut self) {
        self.ephemeral = None;
        self.master_input = None;
    }

    /// Keeps the server's static secret for the master secret, if the scheme asks for that.
    pub(super) fn server_used(&mut self, scheme: Scheme, static_secret: Secret) {
        self.authentication.server = Some(scheme);
        self.master_input = scheme.is_mixed().then_some(static_secret);
    }
}

/// Runs a hook on the scope that is lent to this thread, and remembers why it failed.
///
/// `hook` must not call back into rustls or into the application.
pub(super) fn with<T>(
    hook: impl FnOnce(&mut Scope) -> Result<T, Error>,
) -> Result<T, rustls::Error> {
    CURRENT.with_borrow_mut(|scope| {
        let scope = scope.as_mut().ok_or_else(|| {
            rustls::Error::General("this configuration works only through optls::tls".into())
        })?;
        hook(scope).map_err(|error| {
            let alert = alert_for(&error);
            scope.failure = Some(error);
            alert
        })
    })
}

/// The rustls error that makes it send the fitting alert.
fn alert_for(error: &Error) -> rustls::Error {
    match error {
        Error::LowOrder | Error::BadPoint(_) => PeerMisbehaved::InvalidKeyShare.into(),
        Error::Expired { .. } | Error::NotYetValid { .. } => CertificateError::Expired.into(),
        Error::WrongName { .. } => CertificateError::NotValidForName.into(),
        Error::UnknownIssuer | Error::WrongIdentity(_) => CertificateError::UnknownIssuer.into(),
        Error::KeyUsage(_) | Error::WrongRole(_) => CertificateError::InvalidPurpose.into(),
        Error::BadSignature | Error::WrongKey => CertificateError::BadSignature.into(),
        _ => CertificateError::BadEncoding.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    fn curve() -> Option<Option<Curve>> {
        with(|scope| Ok(scope.curve)).ok()
    }

    #[test]
    fn scopes_nest_and_leave_nothing_on_the_thread() {
        let (mut outer, mut inner) = (Scope::default(), Scope::default());
        (outer.curve, inner.curve) = (Some(Curve::X25519), Some(Curve::P256));
        outer.enter(|| {
            assert_eq!(inner.enter(curve), Some(Some(Curve::P256)));
            assert_eq!(curve(), Some(Some(Curve::X25519)));
        });
        assert_eq!(curve(), None);

        assert!(catch_unwind(AssertUnwindSafe(|| outer.enter(|| panic!()))).is_err());
        assert_eq!(curve(), None);
        assert_eq!(outer.curve, Some(Curve::X25519));
    }
}
