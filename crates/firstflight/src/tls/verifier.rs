//! Checks a TLS peer by its id. A server takes any client here, and authorises it afterwards.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use firstflight_record::{Id, Signature};
use firstflight_session::{Clock, Env};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::chain_of;

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verdict {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Verdict {
            verify_signature(message, leaf, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

#[derive(Debug)]
pub(super) struct Verifier {
    servers: Vec<Id>,
    clock: Arc<dyn Clock>,
}

impl Verifier {
    pub(super) fn new(servers: &[Id], env: &Env) -> Self {
        Self {
            servers: servers.to_vec(),
            clock: env.clock.clone(),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let chain = chain_of(leaf, rest)?;
        if !self.servers.contains(&chain.id()) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let now = self.clock.wall();
        let Some(delegation) = chain
            .delegation()
            .filter(|delegation| delegation.check(now).is_err())
        else {
            return Ok(ServerCertVerified::assertion());
        };
        let [time, not_before, not_after] = [now, delegation.not_before(), delegation.not_after()]
            .map(|time| UnixTime::since_unix_epoch(Duration::from_secs(time.as_secs())));
        Err(Error::from(match time < not_before {
            true => CertificateError::NotValidYetContext { time, not_before },
            false => CertificateError::ExpiredContext { time, not_after },
        }))
    }

    signature_methods!();
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    pub(super) asks: Arc<AtomicBool>,
}

impl ClientCertVerifier for ClientVerifier {
    fn offer_client_auth(&self) -> bool {
        self.asks.load(Ordering::Relaxed)
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        // Clients do not delegate.
        match rest {
            [] => chain_of(leaf, rest).map(|_| ClientCertVerified::assertion()),
            _ => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    signature_methods!();
}

type Verdict = Result<HandshakeSignatureValid, Error>;

fn verify_signature(
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Verdict {
    let key = chain_of(leaf, &[])?.signing_key();
    let signature = signed
        .signature()
        .try_into()
        .ok()
        .filter(|_| signed.scheme == SignatureScheme::ED25519);
    match signature.map(|signature| key.verify_raw(message, &Signature::from_bytes(signature))) {
        Some(Ok(())) => Ok(HandshakeSignatureValid::assertion()),
        _ => Err(CertificateError::BadSignature.into()),
    }
}
