//! Several host names on one endpoint, in the clear and sealed.

use noise_quic::{ClientConfig, ErrorKind, Keyring, ServerConfig, Slot};

use crate::{connect_to, key, negotiated, pair};

fn server() -> ServerConfig {
    let keyring = Keyring::new();
    keyring.set(Slot::Name("one.test".into()), key(1));
    keyring.set(Slot::Name("Two.Test.".into()), key(2));
    keyring.set(Slot::Front, key(9));
    ServerConfig::from_keyring(keyring)
}

fn client(seed: u64, front: Option<u64>) -> ClientConfig {
    let client = ClientConfig::for_keys([key(seed).public_key()]);
    front.into_iter().fold(client, |client, front| {
        client.with_front_key(key(front).public_key())
    })
}

#[test]
fn each_name_has_its_own_key() {
    for front in [None, Some(9)] {
        let server = server();
        let reach = |name, seed| {
            let result = connect_to(name, &client(seed, front), &server);
            result
                .map(|mut pair| negotiated(&mut pair.server).server_name.unwrap())
                .map_err(|error| error.kind())
        };
        assert_eq!(reach("ONE.test.", 1), Ok("one.test".into()));
        assert_eq!(reach("two.test", 2), Ok("two.test".into()));
        assert_eq!(reach("two.test", 1), Err(ErrorKind::WrongServer));
        assert_eq!(reach("three.test", 9), Err(ErrorKind::UnknownName));

        server.keyring().set(Slot::AnyName, key(3));
        assert_eq!(reach("three.test", 3), Ok("three.test".into()));
        assert_eq!(reach("one.test", 3), Err(ErrorKind::WrongServer));
        server.keyring().remove(Slot::Name("one.test".into()));
        assert_eq!(reach("one.test", 1), Err(ErrorKind::WrongServer));
    }
}

#[test]
fn the_front_key_changes_like_any_other() {
    let server = server();
    let reached = || {
        [9, 10].map(|front| {
            connect_to("one.test", &client(1, Some(front)), &server)
                .map(drop)
                .map_err(|error| error.kind())
        })
    };
    assert_eq!(reached(), [Ok(()), Err(ErrorKind::WrongServer)]);
    server.keyring().set(Slot::Front, key(10));
    assert_eq!(reached(), [Ok(()), Ok(())]);
    server.keyring().forget_previous(Slot::Front);
    assert_eq!(reached(), [Err(ErrorKind::WrongServer), Ok(())]);
}

#[test]
fn the_longest_name_works_and_an_impossible_one_is_named() {
    let server = server();
    server.keyring().set(Slot::AnyName, key(1));
    assert!(connect_to(&"x".repeat(255), &client(1, Some(9)), &server).is_ok());
    for name in [&"x".repeat(256), "two words", "bücher.test"] {
        let error = pair(&client(1, None), &server, name).start().unwrap_err();
        assert!(
            error.to_string().contains("255 characters of ASCII"),
            "{error}"
        );
    }
}
