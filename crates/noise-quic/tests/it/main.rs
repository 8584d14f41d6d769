//! noise-quic through its public API, under real quinn connections in virtual time.

mod auth;
mod conformance;
mod ids;
mod keys;
mod names;
mod ratchet;
mod secrecy;

use std::time::Duration;

use firstflight_testkit::{Link, Pair, PairError, Peer, SeededRandom, Setup};
use noise_quic::{
    ClientConfig, HandshakeError, Negotiated, PeerIdentity, PrivateKey, ServerConfig,
};
use quinn::Side;

const DELAY: Duration = Duration::from_millis(10);

fn key(seed: u64) -> PrivateKey {
    PrivateKey::generate_with(&SeededRandom::new(seed))
}

fn pair(client: &ClientConfig, server: &ServerConfig, name: &str) -> Pair {
    let mut setup = Setup::new(client.clone(), server.clone());
    setup.server_name = name.into();
    Pair::new(1, Link::new(DELAY), setup)
}

/// A connection that has carried a request, or the error that the client had within a round trip.
fn connect_to(
    name: &str,
    client: &ClientConfig,
    server: &ServerConfig,
) -> Result<Pair, HandshakeError> {
    let mut pair = pair(client, server, name);
    let mut result = pair.request(b"ping", b"pong").map(drop);
    if matches!(result, Err(PairError::Lost(Side::Server, _))) {
        result = pair.run_until(|_| false);
    }
    match result {
        Ok(()) => Ok(pair),
        Err(PairError::Lost(Side::Client, error)) => {
            assert_eq!(pair.elapsed(), 2 * DELAY, "{error}");
            Err(HandshakeError::from_quinn(&error).expect("the error has no name"))
        }
        Err(error) => panic!("{error}"),
    }
}

fn connect(client: &ClientConfig, server: &ServerConfig) -> Result<Pair, HandshakeError> {
    connect_to(Setup::SERVER_NAME, client, server)
}

/// Who this side takes the other for.
fn identity_seen_by(side: &mut Peer) -> Option<PeerIdentity> {
    side.connection()
        .crypto_session()
        .peer_identity()
        .map(|peer| *peer.downcast().unwrap())
}

fn negotiated(side: &mut Peer) -> Negotiated {
    *side
        .connection()
        .crypto_session()
        .handshake_data()
        .unwrap()
        .downcast()
        .unwrap()
}
