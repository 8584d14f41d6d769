//! Peers that claim an id whose key they do not hold.

use std::{sync::Arc, time::Duration};

use firstflight_record::{Credential, Id, Identity, SignError, Signature, Signer};
use firstflight_session::{ErrorKind, HandshakeError};
use firstflight_testkit::{Link, Pair, PairError, Setup};
use quinn::Side;

use crate::{ClientConfig, KeyPolicy, ServerConfig};

/// Claims the first id, and signs with the second key.
#[derive(Debug)]
struct Liar(Id, Identity);

impl Signer for Liar {
    fn id(&self) -> Id {
        self.0
    }

    fn sign(&self, message: &[u8]) -> Result<Signature, SignError> {
        self.1.sign(message)
    }
}

fn posing_as(victim: &Identity) -> Credential {
    Credential::new(Arc::new(Liar(victim.id(), Identity::from_seed(&[9; 32]))))
}

/// Runs a handshake that `refuser` must end as forged, having authenticated nobody.
fn assert_forged(client: ClientConfig, server: ServerConfig, refuser: Side) {
    let mut pair = Pair::new(
        1,
        Link::new(Duration::from_millis(10)),
        Setup::new(client, server),
    );
    let Err(PairError::Lost(side, error)) = pair.connect() else {
        panic!("the handshake did not fail")
    };
    assert_eq!(
        (side, HandshakeError::from_quinn(&error).unwrap().kind()),
        (refuser, ErrorKind::Forged)
    );
    assert!(
        pair.peer(refuser)
            .connection()
            .crypto_session()
            .peer_identity()
            .is_none()
    );
}

#[test]
fn a_server_must_hold_the_key_of_its_id() {
    let (server, env) = (Identity::from_seed(&[1; 32]), firstflight_testkit::env(1));
    let client = ClientConfig::new([server.id()]).with_env(env.clone());
    assert_forged(
        client,
        ServerConfig::new(posing_as(&server)).with_env(env),
        Side::Client,
    );
}

#[test]
fn a_client_must_hold_the_key_of_its_id_with_or_without_an_offer() {
    let ([identity, victim], env) = (
        [1, 2].map(|seed| Identity::from_seed(&[seed; 32])),
        firstflight_testkit::env(1),
    );
    for has_record in [false, true] {
        let server = ServerConfig::new(&identity)
            .with_env(env.clone())
            .with_keys(KeyPolicy::fixed(10, 0.01).unwrap());
        server.maintain_now();
        let mut client = ClientConfig::new([identity.id()]).with_env(env.clone());
        client.identity = Some(posing_as(&victim));
        if has_record {
            client.learn(server.records().borrow().clone().unwrap());
        }
        assert_forged(client, server, Side::Server);
    }
}
