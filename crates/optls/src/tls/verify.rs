//! Checks the peer's credential and the MAC in its CertificateVerify.
//!
//! A chain is either a Diffie-Hellman credential or a signing certificate, never both. The first
//! kind passes only with a MAC, and the second only with a signature and only if the application
//! gave a verifier for it.

use std::sync::Arc;

use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, PeerIncompatible, SignatureScheme};

use super::scheme::{Scheme, mac_key};
use super::scope;
use crate::trust::Subject;
use crate::{Credential, Error, Role, Trust, x509};

/// `V` is the stock verifier for peers that sign.
#[derive(Debug)]
pub(super) struct Verifier<V: ?Sized> {
    pub(super) trust: Trust,
    pub(super) schemes: Vec<Scheme>,
    pub(super) signed: Option<Arc<V>>,
    pub(super) allows_anonymous: bool,
}

impl<V: ?Sized> Verifier<V> {
    /// The stock verifier, if there is one and `leaf` is for it to judge.
    fn stock_for(&self, leaf: &CertificateDer<'_>) -> Option<&V> {
        self.signed
            .as_deref()
            .filter(|_| x509::Parsed::new(leaf).is_ok_and(|leaf| leaf.is_for_signing()))
    }

    fn verify_credential(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        subject: Subject<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        let now = firstflight_session::UnixTime::from_secs(now.as_secs());
        let verified = Credential::from_tls_chain(leaf, rest)
            .and_then(|credential| self.trust.check(&credential, subject, now, None));
        scope::with(|scope| {
            let verified = verified?;
            scope.credential = Some((verified.key, verified.standing.peer));
            Ok(())
        })
    }

    fn verify_mac(
        &self,
        message: &[u8],
        mac: &DigitallySignedStruct,
        role: Role,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        scope::with(|scope| {
            let (Some(ephemeral), Some((key, peer))) =
                (scope.ephemeral.take(), scope.credential.take())
            else {
                return Err(Error::NoCommonScheme);
            };
            let scheme = Scheme::from_code(mac.scheme)
                .filter(|scheme| self.schemes.contains(scheme) && scheme.curve() == key.curve())
                .ok_or(Error::NoCommonScheme)?;
            let static_secret = ephemeral.agree(&key)?;
            hmac::verify(&mac_key(&static_secret), message, mac.signature())
                .map_err(|_| Error::WrongKey)?;
            match role {
                Role::Server => scope.server_used(scheme, static_secret),
                Role::Client => scope.authentication.client = Some(scheme),
            }
            scope.authentication.peer = Some(peer);
            Ok(HandshakeSignatureValid::assertion())
        })
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_methods {
    ($peer:expr) => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            match self.stock_for(leaf) {
                Some(stock) => stock.verify_tls13_signature(message, leaf, signature),
                None => self.verify_mac(message, signature, $peer),
            }
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            let ours = self.schemes.iter().map(|scheme| scheme.code());
            let stock = self
                .signed
                .iter()
                .flat_map(|stock| stock.supported_verify_schemes());
            ours.chain(stock).collect()
        }
    };
}

impl ServerCertVerifier for Verifier<dyn ServerCertVerifier> {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(stock) = self.stock_for(leaf) {
            return stock.verify_server_cert(leaf, rest, name, ocsp, now);
        }
        self.verify_credential(leaf, rest, Subject::Server(&name.to_str()), now)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!(Role::Server);
}

impl ClientCertVerifier for Verifier<dyn ClientCertVerifier> {
    fn client_auth_mandatory(&self) -> bool {
        !self.allows_anonymous
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.signed
            .as_ref()
            .map_or(&[], |stock| stock.root_hint_subjects())
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        if let Some(stock) = self.stock_for(leaf) {
            return stock.verify_client_cert(leaf, rest, now);
        }
        self.verify_credential(leaf, rest, Subject::Client, now)?;
        Ok(ClientCertVerified::assertion())
    }

    signature_methods!(Role::Client);
}
