//! Who gets in, and as whom.

use std::sync::Arc;

use firstflight_session::{ClientHandshake, Output};
use firstflight_testkit::{PairError, Setup};
use noise_quic::{ClientAuth, ClientConfig, ErrorKind, PublicKey, ServerConfig, Slot};

use crate::{DELAY, connect, identity_seen_by, key, pair};

#[test]
fn each_mode_treats_named_and_anonymous_clients_as_it_says() {
    let anonymous = ClientConfig::for_keys([key(1).public_key()]);
    let named = anonymous.clone().with_key(key(2));
    let name = Some(key(2).public_key().into());
    for (mode, of_named, of_anonymous) in [
        (
            ClientAuth::Required,
            Ok(name.clone()),
            Err(ErrorKind::ClientRefused),
        ),
        (ClientAuth::Optional, Ok(name), Ok(None)),
        (ClientAuth::Anonymous, Ok(None), Ok(None)),
    ] {
        let server = ServerConfig::from_key(key(1)).with_client_auth(mode);
        let outcome = |client| {
            connect(client, &server)
                .map(|mut pair| identity_seen_by(&mut pair.server))
                .map_err(|error| error.kind())
        };
        assert_eq!(
            (outcome(&named), outcome(&anonymous)),
            (of_named, of_anonymous),
            "{mode:?}"
        );
    }
}

#[test]
fn an_allow_list_holds_in_every_mode() {
    let anonymous = ClientConfig::for_keys([key(1).public_key()]);
    let [listed, unlisted] = [2, 3].map(|seed| anonymous.clone().with_key(key(seed)));
    let list = |server: ServerConfig| {
        server.with_allowed_clients(|peer| *peer == key(2).public_key().into())
    };
    for mode in [
        ClientAuth::Required,
        ClientAuth::Optional,
        ClientAuth::Anonymous,
    ] {
        let base = ServerConfig::from_key(key(1));
        for server in [
            list(base.clone()).with_client_auth(mode),
            list(base.with_client_auth(mode)),
        ] {
            let outcomes = [&listed, &unlisted, &anonymous]
                .map(|client| connect(client, &server).err().map(|error| error.kind()));
            let refused = Some(ErrorKind::ClientRefused);
            assert_eq!(outcomes, [None, refused, refused], "{mode:?}");
        }
    }
}

#[test]
fn a_wrong_server_key_fails_by_name_in_one_round_trip() {
    let error = connect(
        &ClientConfig::for_keys([key(2).public_key()]),
        &ServerConfig::from_key(key(1)),
    )
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongServer);
}

#[test]
fn a_low_order_server_key_fails_before_anything_is_sent() {
    let client = ClientConfig::for_keys([PublicKey::from_bytes([0; 32])]);
    let error = pair(&client, &ServerConfig::from_key(key(1)), "")
        .start()
        .unwrap_err();
    assert!(
        matches!(error, PairError::Start(_)) && error.to_string().contains("low order"),
        "{error}"
    );
}

#[test]
fn a_reply_takes_two_round_trips() {
    let mut pair = pair(
        &ClientConfig::for_keys([key(1).public_key()]),
        &ServerConfig::from_key(key(1)),
        Setup::SERVER_NAME,
    );
    assert_eq!(pair.request(b"ping", b"pong").unwrap(), 4 * DELAY);
}

#[test]
fn a_running_server_changes_its_key_and_keeps_one_previous() {
    let server = ServerConfig::from_key(key(1));
    let reached = || {
        [1, 2, 3]
            .map(|seed| connect(&ClientConfig::for_keys([key(seed).public_key()]), &server).is_ok())
    };
    let mut open = connect(&ClientConfig::for_keys([key(1).public_key()]), &server).unwrap();
    assert_eq!(reached(), [true, false, false]);
    server.keyring().set(Slot::AnyName, key(2));
    server.keyring().set(Slot::AnyName, key(2));
    assert_eq!(
        reached(),
        [true, true, false],
        "setting a key twice keeps the previous one"
    );
    server.keyring().set(Slot::AnyName, key(3));
    assert_eq!(reached(), [false, true, true]);
    server.keyring().forget_previous(Slot::AnyName);
    assert_eq!(reached(), [false, false, true]);

    open.transfer(&vec![1; 10_000].into()).unwrap();
    assert!(
        open.connect().is_err(),
        "the same endpoint no longer has the first key"
    );
}

#[test]
fn a_client_with_eight_keys_learns_which_one_the_server_holds() {
    let keys: Vec<_> = (1..=9).map(|seed| key(seed).public_key()).collect();
    let client = ClientConfig::for_keys(keys[..8].to_vec()).with_key(key(20));
    for seed in [1, 5, 8] {
        let mut pair = connect(&client, &ServerConfig::from_key(key(seed))).unwrap();
        assert_eq!(
            identity_seen_by(&mut pair.client),
            Some(key(seed).public_key().into())
        );
        assert_eq!(
            identity_seen_by(&mut pair.server),
            Some(key(20).public_key().into())
        );
    }
    for keys in [keys, Vec::new()] {
        let client = Arc::new(ClientConfig::for_keys(keys));
        let started = client.start("name", &[], &mut Output::default());
        assert!(started.is_err_and(|error| error.detail().contains("1 to 8")));
    }
}
