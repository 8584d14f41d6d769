//! firstflight's TLS with pinned keys, against a peer that shows any chain and signs with its key.
//!
//! A side that finishes must have learned the id that the peer's key really stands for.

use std::sync::{Arc, LazyLock};

use firstflight_fuzz::{
    Input,
    handshake::End,
    tally,
    world::{self, DAY, SERVER, USER},
};
use firstflight_record::{Chain, Credential};
use firstflight_testkit::TestClock;
use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::{
    client::ResolvesClientCert,
    pki_types::CertificateDer,
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};

use crate::{
    certificate::Presenter,
    chain_of, der,
    verifier::{ClientVerifier, Verifier},
};

/// What the identity, its delegated node and a stranger each show.
static HONEST: LazyLock<[(Arc<CertifiedKey>, Chain); 3]> = LazyLock::new(|| {
    let stranger = Credential::from(&*USER);
    [world::credential(false), world::credential(true), stranger].map(|credential| {
        let presenter = Presenter::new(credential.clone()).unwrap();
        (presenter.resolve(&[], &[]).unwrap(), credential.chain())
    })
});

pub(crate) fn run(input: &mut Input<'_>) {
    let [(server_key, server_is), (client_key, client_is)] = [(); 2].map(|()| present(input));
    let (clock, age) = (TestClock::new(), input.duration());
    clock.suspend(age);
    let client = rustls::ClientConfig::builder_with_provider(crate::provider())
        .with_protocol_versions(&[&TLS13])
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(&[SERVER.id()], &clock.env(1))))
        .with_client_cert_resolver(client_key);
    let asks = Arc::new(true.into());
    let mut server = rustls::ServerConfig::builder_with_provider(crate::provider())
        .with_protocol_versions(&[&TLS13])
        .unwrap()
        .with_client_cert_verifier(Arc::new(ClientVerifier { asks }))
        .with_cert_resolver(server_key);
    server.send_tls13_tickets = 0;
    let client = Arc::new(QuicClientConfig::try_from(client).unwrap());
    let server = Arc::new(QuicServerConfig::try_from(server).unwrap());
    let ([client, server], _) = crate::connect(client, server, input);

    if let Some(chain) = learned(&client) {
        assert_eq!(chain.id(), SERVER.id());
        assert_eq!(chain.signing_key(), server_is.signing_key());
        assert_eq!(chain.delegation(), server_is.delegation());
        assert!(chain.delegation().is_none() || age < 8 * DAY);
    }
    if let Some(chain) = learned(&server) {
        assert_eq!(chain.id(), client_is.signing_key());
    }
}

/// One's key with another's leaf and a third's delegation, edited, and whose key it is.
fn present(input: &mut Input<'_>) -> (Arc<SingleCertAndKey>, &'static Chain) {
    let [(own, chain), (leaf, _), (rest, _)] = [(); 3].map(|()| input.pick(&*HONEST));
    let mut entries = vec![der::edited(&leaf.cert[0], input).into()];
    for entry in &rest.cert[1..] {
        entries.extend(vec![input.edited(entry).into(); 1 + input.below(2)]);
    }
    let key = CertifiedKey::new(entries, own.key.clone());
    (Arc::new(key.into()), chain)
}

fn learned(end: &End) -> Option<Chain> {
    if let Some(failure) = &end.failure {
        tally::count(&format!("pinned {:?}", failure.code));
    }
    end.exporter()?;
    let entries = end.session.peer_identity()?;
    let entries = entries.downcast::<Vec<CertificateDer<'_>>>().unwrap();
    let is_honest = HONEST.iter().any(|(key, _)| key.cert == *entries);
    let after = if is_honest { "" } else { " after a lie" };
    tally::count(&format!("pinned {:?} finished{after}", end.side));
    Some(chain_of(&entries[0], &entries[1..]).unwrap())
}
