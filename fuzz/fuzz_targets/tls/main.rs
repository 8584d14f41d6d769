//! What the project adds to rustls: OPTLS's plug-in and certificates, and firstflight's pinned keys.
//!
//! rustls and the plug-in draw their ephemeral keys from the system, so those differ on a replay.

#![no_main]

/// The crate keeps these two private. They need nothing of it but each other.
#[path = "../../../crates/firstflight/src/tls/certificate.rs"]
mod certificate;
mod der;
mod pinned;
mod plugin;
#[path = "../../../crates/firstflight/src/tls/verifier.rs"]
mod verifier;
mod x509;

use std::sync::Arc;

use firstflight_fuzz::{
    Input,
    handshake::{End, Wire},
    world,
};
use firstflight_testkit::Setup;
use quinn_proto::{Side, crypto};
use rustls::crypto::CryptoProvider;

use self::certificate::chain_of;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    input.pick(&[plugin::run, x509::run, pinned::run])(input);
});

#[allow(deprecated, reason = "it lacks post-quantum groups")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        kx_groups: vec![rustls::crypto::ring::kx_group::X25519],
        ..rustls::crypto::ring::default_provider()
    })
}

/// Runs a handshake, and checks that two sides that finish saw the same one.
fn connect(
    client: Arc<dyn crypto::ClientConfig>,
    server: Arc<dyn crypto::ServerConfig>,
    input: &mut Input<'_>,
) -> ([End; 2], Wire) {
    let parameters = world::parameters();
    let session = client.start_session(1, Setup::SERVER_NAME, &parameters);
    let mut ends = [
        End::new(Side::Client, session.unwrap()),
        End::new(Side::Server, server.start_session(1, &parameters)),
    ];
    let wire = Wire::run(&mut ends, input);
    if let [Some(ours), Some(theirs)] = ends.each_ref().map(End::exporter) {
        assert_eq!(ours, theirs);
        assert!(wire.is_intact());
    }
    (ends, wire)
}
