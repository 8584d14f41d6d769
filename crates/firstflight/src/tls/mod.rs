//! TLS 1.3 through rustls, with ids in place of a certificate authority.
//!
//! A side presents a self-signed certificate for its signing key. Only the key in it counts. A
//! delegated node adds its delegation as a second entry of the chain. Stock clients get an
//! ordinary certificate instead, if the server has one: see [`public`].

mod certificate;
mod public;
mod verifier;

use std::sync::{Arc, atomic::AtomicBool};

pub(crate) use certificate::chain_of;
use firstflight_record::{Credential, Id, Identity};
use firstflight_session::Env;
pub use public::Certificate;
use quinn::crypto::{
    self,
    rustls::{QuicClientConfig, QuicServerConfig},
};
use rustls::{
    KeyLog,
    client::Resumption,
    crypto::{CryptoProvider, ring},
    server::{NoServerSessionStorage, ResolvesServerCert},
};

use self::{
    certificate::Presenter,
    public::Both,
    verifier::{ClientVerifier, Verifier},
};
use crate::BoxError;

fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "for its lack of post-quantum groups, which the bloom handshake has"
    )]
    let provider = ring::default_provider();
    // Left alone, rustls on ring prefers P-384, which is three times slower.
    Arc::new(CryptoProvider {
        kx_groups: vec![ring::kx_group::X25519, ring::kx_group::SECP256R1],
        ..provider
    })
}

pub(crate) fn server(
    credential: &Credential,
    alpns: &[Vec<u8>],
    key_log: Arc<dyn KeyLog>,
    certificate: Option<Certificate>,
) -> Result<Arc<dyn crypto::ServerConfig>, BoxError> {
    let settings = Settings {
        provider: provider(),
        presenter: Arc::new(Presenter::new(credential.clone())?),
        alpns: alpns.to_vec(),
        key_log,
    };
    let pinned = settings.config(settings.presenter.clone(), Arc::new(true.into()))?;
    Ok(match certificate {
        Some(certificate) => Arc::new(Both {
            settings,
            pinned,
            certificate,
        }),
        None => pinned,
    })
}

/// A server's side of TLS.
struct Settings {
    provider: Arc<CryptoProvider>,
    presenter: Arc<Presenter>,
    alpns: Vec<Vec<u8>>,
    key_log: Arc<dyn KeyLog>,
}

impl Settings {
    /// It asks the client for its id if `asks` is true once `resolver` has seen the hello.
    fn config(
        &self,
        resolver: Arc<dyn ResolvesServerCert>,
        asks: Arc<AtomicBool>,
    ) -> Result<Arc<QuicServerConfig>, BoxError> {
        let mut config = rustls::ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(ClientVerifier { asks }))
            .with_cert_resolver(resolver);
        config.alpn_protocols = self.alpns.clone();
        config.key_log = self.key_log.clone();
        // Our clients do not resume, and resuming would save a stock client no round trip.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config.try_into()?))
    }
}

pub(crate) fn client(
    server: &[Id],
    identity: Option<&Identity>,
    alpns: &[Vec<u8>],
    env: &Env,
    key_log: Arc<dyn KeyLog>,
) -> Result<quinn::ClientConfig, BoxError> {
    let builder = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(server, env)));
    let mut config = match identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(Presenter::new(identity.into())?))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = alpns.to_vec();
    config.key_log = key_log;
    // A resumed session would skip the check of a delegation that may have expired since.
    config.resumption = Resumption::disabled();
    Ok(quinn::ClientConfig::new(Arc::new(
        QuicClientConfig::try_from(config)?,
    )))
}
