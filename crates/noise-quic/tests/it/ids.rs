//! Ed25519 identities and delegated nodes.

use std::{sync::Arc, time::Duration};

use firstflight_record::{
    Credential, Delegation, Id, Identity, Record, SignError, Signature, Signer,
};
use firstflight_session::{delivery::NodeId, x25519};
use firstflight_testkit::TestClock;
use noise_quic::{ClientConfig, ErrorKind, KeyError, ServerConfig};

use crate::{connect, identity_seen_by};

const DAY: Duration = Duration::from_secs(24 * 3600);

pub(crate) fn identity(seed: u8) -> Identity {
    Identity::from_seed(&[seed; 32])
}

fn delegation(root: u8, node: u8, days: u32) -> Delegation {
    Delegation::issue(
        &identity(root),
        identity(node).id(),
        TestClock::START,
        TestClock::START + days * DAY,
    )
    .unwrap()
}

pub(crate) fn node(root: u8, node: u8) -> Credential {
    Credential::from(identity(node))
        .with_delegation(delegation(root, node, 30))
        .unwrap()
}

pub(crate) fn record(node: &Credential) -> Record {
    Record::builder(NodeId([0; 16]), 1, TestClock::START, TestClock::START + DAY)
        .sign(node)
        .unwrap()
}

fn server(credential: &Credential) -> ServerConfig {
    ServerConfig::new(credential.clone()).unwrap()
}

#[test]
fn a_client_reaches_whichever_trusted_id_the_server_has_with_no_record() {
    let client = ClientConfig::new([identity(1).id(), identity(2).id()]).with_identity(identity(9));
    for seed in [1, 2] {
        let mut pair = connect(&client, &server(&identity(seed).into())).unwrap();
        assert_eq!(
            identity_seen_by(&mut pair.client),
            Some(identity(seed).id().into())
        );
        assert_eq!(
            identity_seen_by(&mut pair.server),
            Some(identity(9).id().into())
        );
    }
    assert_eq!(
        connect(&client, &server(&identity(3).into()))
            .unwrap_err()
            .kind(),
        ErrorKind::WrongServer
    );
}

#[test]
fn the_other_id_of_the_same_x25519_key_is_another_server() {
    let mut twin = *identity(1).id().as_bytes();
    twin[31] ^= 0x80;
    let twin = Id::from_bytes(twin).unwrap();
    assert_eq!(twin.to_x25519(), identity(1).id().to_x25519());
    let client = ClientConfig::new([twin]);
    assert_eq!(
        connect(&client, &server(&identity(1).into()))
            .unwrap_err()
            .kind(),
        ErrorKind::WrongServer
    );
}

#[test]
fn a_delegated_node_says_that_it_needs_a_record() {
    let client = ClientConfig::new([identity(1).id()]);
    let error = connect(&client, &server(&node(1, 2))).unwrap_err();
    assert!(
        error.kind() == ErrorKind::WrongServer && error.detail().contains("record"),
        "{error}"
    );
}

#[test]
fn a_record_from_another_identity_is_ignored() {
    let client = ClientConfig::new([identity(1).id()]).with_record(record(&node(3, 2)));
    let error = connect(&client, &server(&node(3, 2))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongServer);
    assert!(connect(&client, &server(&identity(1).into())).is_ok());
}

#[test]
fn an_expired_delegation_names_the_clock_and_a_renewal_needs_no_restart_and_no_new_record() {
    let (node, clock) = (node(1, 2), TestClock::new());
    let client = ClientConfig::new([node.id()])
        .with_record(record(&node))
        .with_env(clock.env(1));
    let server = server(&node);
    assert!(connect(&client, &server).is_ok());

    clock.suspend(31 * DAY);
    let error = connect(&client, &server).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Expired && error.detail().contains("clock"),
        "{error}"
    );

    node.renew(delegation(1, 2, 60)).unwrap();
    assert_eq!(
        identity_seen_by(&mut connect(&client, &server).unwrap().client),
        Some(node.id().into())
    );
}

/// A signer that says it is `id`, and may give out `key`.
#[derive(Debug)]
struct Custom {
    id: Id,
    key: Option<Identity>,
}

impl Signer for Custom {
    fn id(&self) -> Id {
        self.id
    }

    fn sign(&self, message: &[u8]) -> Result<Signature, SignError> {
        identity(0).sign(message)
    }

    fn x25519(&self) -> Option<x25519::SecretKey> {
        self.key.as_ref().map(Identity::to_x25519)
    }
}

#[test]
fn a_stolen_node_key_cannot_borrow_another_nodes_delegation() {
    let client = ClientConfig::new([identity(1).id()]).with_record(record(&node(1, 2)));
    let thief = Credential::new(Arc::new(Custom {
        id: identity(3).id(),
        key: Some(identity(2)),
    }));
    let thief = server(&thief.with_delegation(delegation(1, 3, 60)).unwrap());
    let error = connect(&client.with_env(firstflight_testkit::env(1)), &thief).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadCredential);
}

#[test]
fn a_signer_that_keeps_its_key_is_refused_by_name() {
    let credential = Credential::new(Arc::new(Custom {
        id: identity(0).id(),
        key: None,
    }));
    assert_eq!(
        ServerConfig::new(credential).unwrap_err(),
        KeyError::HeldBySigner
    );
}
