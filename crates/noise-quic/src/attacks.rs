//! Attacks that need a client which breaks the rules from the inside.

use std::{sync::Arc, time::Duration};

use firstflight_record::Identity;
use firstflight_session::{
    Action, ClientHandshake, Env, ErrorKind, HandshakeError, Output, Secret, ServerHandshake, Side,
    Step, aead::Cipher, x25519,
};
use firstflight_testkit::{Link, Pair, PairError, Setup};
use quinn::Dir;

use crate::{
    ClientAuth, ClientConfig, PrivateKey, ServerConfig, Slot,
    key::{DUMMY, is_canonical},
    noise::{Noise, Prologue},
    resolver::Static,
    wire::{Hello, Offer},
};

fn pair(client: ClientConfig, server: ServerConfig) -> Pair {
    Pair::new(
        1,
        Link::new(Duration::from_millis(10)),
        Setup::new(client, server),
    )
}

fn refusal(client: ClientConfig, server: ServerConfig) -> ErrorKind {
    match pair(client, server).connect() {
        Err(PairError::Lost(Side::Server, error)) => {
            HandshakeError::from_quinn(&error).unwrap().kind()
        }
        other => panic!("the server did not refuse: {other:?}"),
    }
}

fn sent(out: Output) -> Vec<Vec<u8>> {
    let message = |action| match action {
        Action::Send(message) => Some(message),
        _ => None,
    };
    out.into_iter().filter_map(message).collect()
}

/// A client that has stolen the server's key, and with it writes message 1 in the victim's name.
fn impersonator(server_key: &PrivateKey, victim: &PrivateKey) -> ClientConfig {
    let mut client = ClientConfig::for_keys([server_key.public_key()]);
    client.servers[0].local = Arc::new(Static {
        key: PrivateKey {
            public: victim.public,
            ..PrivateKey::generate()
        },
        usual_peer: server_key.public,
        shared: server_key.secret.agree(&victim.public).into(),
    });
    client
}

#[test]
fn the_servers_key_does_not_let_a_thief_pass_for_a_client() {
    let (key, victim) = (PrivateKey::generate(), PrivateKey::generate());
    let client = impersonator(&key, &victim);
    let server = ServerConfig::from_key(key)
        .with_allowed_clients(move |peer| *peer == victim.public_key().into());
    let mut pair = pair(client, server);
    pair.start().unwrap();
    pair.step().unwrap();

    // The server has taken message 1 for the victim's, and its application tries to speak first.
    let server = pair.server.connection();
    let stream = server.streams().open(Dir::Uni).unwrap();
    server
        .send_stream(stream)
        .write(b"for the victim alone")
        .unwrap();
    assert!(matches!(
        pair.run_until(|_| false),
        Err(PairError::Lost(Side::Client, _))
    ));
    assert!(matches!(
        pair.run_until(|_| false),
        Err(PairError::Lost(Side::Server, _))
    ));

    assert!(!pair.server.is_connected());
    let server = pair.server.connection();
    assert!(server.crypto_session().peer_identity().is_none());
    assert_eq!(
        (
            server.stats().frame_tx.stream,
            server.stats().frame_rx.stream
        ),
        (0, 0)
    );
}

#[test]
fn a_thief_cannot_confirm_by_guessing_or_by_reflecting() {
    let (key, victim) = (PrivateKey::generate(), PrivateKey::generate());
    for reflects in [false, true] {
        let (mut hello, mut flight, mut last) = <(Output, Output, Output)>::default();
        Arc::new(impersonator(&key, &victim))
            .start("", &[], &mut hello)
            .unwrap();
        let server = Arc::new(ServerConfig::from_key(key.clone())).start(Vec::new());
        let Ok(Step::Expect(server)) = server.receive(&sent(hello)[0], &mut flight) else {
            panic!("message 1 should have passed");
        };
        let confirmation = if reflects {
            sent(flight).remove(1)
        } else {
            vec![0; 32]
        };
        assert_eq!(
            server.receive(&confirmation, &mut last).unwrap_err().kind(),
            ErrorKind::Forged
        );
        assert_eq!(last.into_iter().count(), 0);
    }
}

#[test]
fn a_client_cannot_claim_an_id_that_is_not_its_key() {
    let key = PrivateKey::generate();
    let mut client = ClientConfig::for_keys([key.public_key()]).with_key(PrivateKey::generate());
    client.id = Some(Identity::generate().id());
    assert_eq!(
        refusal(client, ServerConfig::from_key(key)),
        ErrorKind::BadCredential
    );
}

#[test]
fn the_dummy_key_is_never_an_identity() {
    let key = PrivateKey::generate();
    let mut client = ClientConfig::for_keys([key.public_key()]).with_key(DUMMY.clone());
    let server = ServerConfig::from_key(key).with_client_auth(ClientAuth::Required);
    assert_eq!(
        refusal(client.clone(), server.clone()),
        ErrorKind::ClientRefused
    );
    client.id = Some(Identity::generate().id());
    assert_eq!(refusal(client, server), ErrorKind::ClientRefused);
}

#[test]
fn a_low_order_static_key_is_refused() {
    let key = PrivateKey::generate();
    let mut client = ClientConfig::for_keys([key.public_key()]);
    client.servers[0].local = Arc::new(Static {
        key: PrivateKey {
            public: x25519::PublicKey([0; 32]),
            ..DUMMY.clone()
        },
        usual_peer: key.public,
        shared: Ok(Secret::new([0; 32])).into(),
    });
    assert_eq!(
        refusal(client, ServerConfig::from_key(key)),
        ErrorKind::WeakKey
    );
}

#[test]
fn a_static_key_has_one_spelling() {
    let key = PrivateKey::generate();
    for mut alias in [DUMMY.clone(), PrivateKey::generate()] {
        alias.public.0[31] |= 0x80;
        let client = ClientConfig::for_keys([key.public_key()]).with_key(alias);
        let server = ServerConfig::from_key(key.clone()).with_client_auth(ClientAuth::Required);
        assert_eq!(refusal(client, server), ErrorKind::WeakKey);
    }

    let near_the_modulus = [0xec, 0xed, 0xf6].map(|low| {
        let mut bytes = [0xff; 32];
        (bytes[0], bytes[31]) = (low, 0x7f);
        is_canonical(&x25519::PublicKey(bytes))
    });
    assert_eq!(near_the_modulus, [true, false, false]);
}

#[test]
fn a_sealed_route_is_of_no_use_under_another_first_message() {
    let (key, front) = (PrivateKey::generate(), PrivateKey::generate());
    let victim = ClientConfig::for_keys([key.public_key()]).with_front_key(front.public_key());
    let mut out = Output::default();
    Arc::new(victim)
        .start("hidden.test", &[], &mut out)
        .unwrap();
    let seen = sent(out).remove(0);

    // The observer has guessed the right server, and asks for the proof.
    let (observer, random) = (
        Static::new(DUMMY.clone(), key.public),
        Env::default().random,
    );
    let server = Arc::new(ServerConfig::from_key(key));
    server.keyring().set(Slot::Front, front);
    let answer = |hello: &[u8]| {
        let session = server.clone().start(Vec::new());
        session.receive(hello, &mut Output::default()).map(drop)
    };
    assert_eq!(answer(&seen), Ok(()));
    for tie in [None, Some(&[0; 32])] {
        let mut hello = Hello::decode(&seen).unwrap();
        let offer = Offer {
            parameters: &[],
            alpns: Vec::new(),
            cipher: Cipher::preferred(),
            id: None,
        };
        let prologue = Prologue::new(hello.route, tie, None);
        let mut noise = Noise::initiator(&observer, &prologue, &random).unwrap();
        let message = noise.write(&offer.encode()).unwrap();
        hello.messages = vec![&message];
        assert_eq!(
            answer(&hello.encode()).unwrap_err().kind(),
            ErrorKind::Forged
        );
    }
}

#[test]
fn both_static_keys_do_not_open_a_recorded_connection() {
    use firstflight_session::{codec::Put, kdf};
    use firstflight_testkit::env;
    use sha2::{Digest, Sha256};

    let [key, user] = [1, 2].map(|seed| PrivateKey::generate_with(&*env(seed).random));
    let client = ClientConfig::for_keys([key.public_key()]).with_key(user.clone());
    let (mut first, mut flight, mut last) = <(Output, Output, Output)>::default();
    let mut client = Arc::new(client.with_env(env(3)))
        .start("", &[], &mut first)
        .unwrap();
    let first = sent(first).remove(0);
    let server = Arc::new(ServerConfig::from_key(key.clone()).with_env(env(4))).start(Vec::new());
    let _waiting = server.receive(&first, &mut flight).unwrap();
    let flight = sent(flight);
    for message in &flight {
        match client.receive(message, &mut last).unwrap() {
            Step::Expect(next) => client = next,
            Step::Finished => break,
        }
    }
    let traffic = last.into_iter().find_map(|action| match action {
        Action::TrafficSecrets { secrets, .. } => Some(secrets.client),
        _ => None,
    });

    // Noise IK, as far as the recording and the two static keys take it.
    let hello = Hello::decode(&first).unwrap();
    let (one, two) = (hello.messages[0], &flight[0][1..]);
    let [x, y] = [one, two].map(|message| x25519::PublicKey(message[..32].try_into().unwrap()));
    let mut prologue = Vec::new();
    prologue.put_vector(b"noise-quic");
    prologue.put_u32(crate::VERSION.0);
    prologue.put_vector(hello.route);
    prologue.put(&[0, 0]);
    let name = *b"Noise_IK_25519_AESGCM_SHA256\0\0\0\0";
    let hashed: [&[u8]; 7] = [
        &prologue,
        key.public.as_bytes(),
        &one[..32],
        &one[32..80],
        &one[80..],
        &two[..32],
        &two[32..],
    ];
    let hash = hashed.iter().fold(name, |hash, part| -> [u8; 32] {
        Sha256::digest([&hash[..], *part].concat()).into()
    });
    let es = key.secret.agree(&x).unwrap();
    let ss = key.secret.agree(&user.public).unwrap();
    let se = user.secret.agree(&y).unwrap();
    let opens = |ee: &Secret| {
        let chain = [&es, &ss, ee, &se].iter().fold(name, |chain, shared| {
            kdf::extract(&chain, &[shared.expose()]).mac(&[1])
        });
        let split = kdf::extract(&chain, &[]);
        let k1 = split.mac(&[1]);
        let k2 = split.mac(&[&k1[..], &[2]].concat());
        Some(kdf::extract(&hash, &[&k1, &k2]).expand("client traffic", &[])) == traffic
    };
    for guess in [&es, &ss, &se, &Secret::new([0; 32])] {
        assert!(!opens(guess));
    }
    // The same steps do work for someone who also has an ephemeral key.
    let ephemeral = x25519::SecretKey::generate(&*env(3).random);
    assert!(opens(&ephemeral.agree(&y).unwrap()));
}
