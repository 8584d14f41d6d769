//! Tests that play a dishonest peer or an eavesdropper, and so need the crate's insides.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use firstflight_record::{Identity, Record};
use firstflight_session::aead::Cipher;
use firstflight_session::codec::{Put, Reader};
use firstflight_session::delivery::NodeId;
use firstflight_session::x25519::{self, SecretKey};
use firstflight_session::{
    Action, ClientHandshake, Env, ErrorKind, HandshakeError, Output, PeerIdentity, Random, Secret,
    ServerHandshake, Session, Step,
};
use firstflight_testkit::{SeededRandom, TestClock, env};

use super::message::{self, ClientHello, ServerFlight, ServerHello, ServerTerms};
use super::tree::{EphemeralBranch, Proof, StaticBranch};
use super::{ClientConfig, Mode, Psk, ServerConfig, ServerKey, lock};
use crate::credential::{Bound, Owner};
use crate::{CertifiedKey, Credential, Curve, Error, Issuer, Period, PrivateKey, Role};

const DAY: Duration = Duration::from_secs(86_400);

fn identity() -> Identity {
    Identity::from_seed(&[1; 32])
}

fn owner() -> Owner {
    Owner::identity(identity().id())
}

fn key(seed: u64) -> PrivateKey {
    PrivateKey::generate_with(Curve::X25519, &SeededRandom::new(seed))
}

/// A delegation to `key`, with none of the checks that an honest issuer makes.
fn signed(key: crate::PublicKey, bound: Bound) -> Credential {
    Credential::from_bytes(
        &Issuer::from(identity())
            .sign(key, Role::Server, bound)
            .unwrap(),
    )
    .unwrap()
}

fn for_days(days: u32) -> Bound {
    Bound::Period(Period::starting(TestClock::START, days * DAY))
}

fn server(credential: Credential, key: PrivateKey) -> ServerConfig {
    ServerConfig::new(CertifiedKey::mismatched(credential, key)).with_env(env(20))
}

fn honest_server() -> ServerConfig {
    server(signed(key(1).public_key(), for_days(1)), key(1))
}

fn client() -> ClientConfig {
    ClientConfig::new([identity().id()]).with_env(env(10))
}

/// One side of a handshake, and everything that it has put out.
#[derive(Default)]
struct End {
    state: Option<Box<dyn Session>>,
    sent: Vec<Vec<u8>>,
    early: Option<Secret>,
    handshake: Option<Secret>,
    traffic: Option<Secret>,
    peer: Option<PeerIdentity>,
}

impl End {
    fn client(config: &ClientConfig) -> Self {
        let mut out = Output::default();
        let state = Arc::new(config.clone())
            .start("server.test", &[], &mut out)
            .unwrap();
        let mut end = Self {
            state: Some(state),
            ..Self::default()
        };
        end.note(out);
        end
    }

    fn server(config: &ServerConfig) -> Self {
        Self {
            state: Some(Arc::new(config.clone()).start(Vec::new())),
            ..Self::default()
        }
    }

    fn receive(&mut self, message: &[u8]) -> Result<(), HandshakeError> {
        let mut out = Output::default();
        if let Step::Expect(next) = self.state.take().unwrap().receive(message, &mut out)? {
            self.state = Some(next);
        }
        self.note(out);
        Ok(())
    }

    fn note(&mut self, out: Output) {
        for action in out {
            match action {
                Action::Send(message) => self.sent.push(message),
                Action::OfferEarly { secret, .. } | Action::AcceptEarly { secret, .. } => {
                    self.early = Some(secret)
                }
                Action::HandshakeSecrets(secrets) => self.handshake = Some(secrets.server),
                Action::TrafficSecrets { secrets, .. } => self.traffic = Some(secrets.client),
                Action::Peer(peer) => self.peer = Some(peer),
                _ => {}
            }
        }
    }

    fn hello(&self) -> ClientHello<'_> {
        ClientHello::decode(&mut Reader::new(&self.sent[0])).unwrap()
    }
}

fn handshake(client: &ClientConfig, server: &ServerConfig) -> Result<(End, End), HandshakeError> {
    let (mut client, mut server) = (End::client(client), End::server(server));
    server.receive(&client.sent[0])?;
    server
        .sent
        .iter()
        .try_for_each(|message| client.receive(message))?;
    server.receive(&client.sent[1])?;
    Ok((client, server))
}

fn failure(client: &ClientConfig, server: &ServerConfig) -> HandshakeError {
    handshake(client, server)
        .err()
        .expect("the handshake succeeded")
}

/// Randomness that remembers each 32-byte string that it gave: the nonces and the ephemeral keys.
#[derive(Debug)]
struct Tap(SeededRandom, Mutex<Vec<Secret>>);

impl Random for Tap {
    fn fill(&self, bytes: &mut [u8]) {
        self.0.fill(bytes);
        lock(&self.1).extend(<[u8; 32]>::try_from(&*bytes).map(Secret::new));
    }
}

impl Tap {
    fn new(seed: u64) -> (Arc<Self>, Env) {
        let tap = Arc::new(Self(SeededRandom::new(seed), Mutex::default()));
        (tap.clone(), Env::new(Arc::new(TestClock::new()), tap))
    }

    fn key_of(&self, share: x25519::PublicKey) -> SecretKey {
        let mut keys = lock(&self.1)
            .clone()
            .into_iter()
            .map(SecretKey::from_secret);
        keys.find(|key| key.public_key() == share).unwrap()
    }
}

#[test]
fn a_wrong_semi_static_key_is_named() {
    let impostor = server(signed(key(1).public_key(), for_days(1)), key(2));
    assert_eq!(failure(&client(), &impostor), Error::WrongKey.into());
}

#[test]
fn a_failed_handshake_leaves_nothing_in_the_cache() {
    let client = client();
    failure(
        &client,
        &server(signed(key(1).public_key(), for_days(1)), key(2)),
    );
    let next = End::client(&client);
    assert_eq!((next.hello().known_key, next.hello().psk), (None, None));
}

#[test]
fn an_over_long_delegation_is_named() {
    assert!(
        handshake(
            &client(),
            &server(signed(key(1).public_key(), for_days(7)), key(1))
        )
        .is_ok()
    );
    let error = failure(
        &client(),
        &server(signed(key(1).public_key(), for_days(8)), key(1)),
    );
    assert_eq!(
        error,
        Error::TooLong {
            seconds: 8 * 86_400
        }
        .into()
    );
}

#[test]
fn a_delegation_for_another_nonce_is_named() {
    let nonce = End::client(&client()).hello().nonce;
    let thief = server(signed(key(1).public_key(), Bound::Nonce(nonce)), key(1));
    assert!(handshake(&client(), &thief).is_ok());
    assert_eq!(
        failure(&client().with_env(env(11)), &thief),
        Error::WrongNonce.into()
    );
}

#[test]
fn a_low_order_share_or_key_is_named() {
    let low = x25519::PublicKey([0; 32]);
    let expected = HandshakeError::from(x25519::LowOrder);
    assert_eq!(expected.kind(), ErrorKind::WeakKey);

    let mut started = End::client(&client());
    let hello = ClientHello {
        share: Some(low),
        ..started.hello()
    }
    .encode();
    assert_eq!(
        End::server(&honest_server()).receive(&hello).as_ref(),
        Err(&expected)
    );

    let reply = ServerHello {
        nonce: [0; 32],
        mode: Mode::SemiStatic,
        share: Some(low),
    };
    assert_eq!(started.receive(&reply.encode()).as_ref(), Err(&expected));

    assert_eq!(
        failure(&client(), &server(signed(low.into(), for_days(1)), key(1))),
        expected
    );
}

#[test]
fn a_server_cannot_choose_a_mode_that_was_not_offered() {
    let refuses = |client: &ClientConfig, mode| {
        let share = (mode != Mode::Psk).then(|| key(3).public_key().x25519().unwrap());
        End::client(client)
            .receive(
                &ServerHello {
                    nonce: [0; 32],
                    mode,
                    share,
                }
                .encode(),
            )
            .is_err()
    };
    let external = ClientConfig::pre_shared(Psk::new("label", Secret::new([5; 32])).unwrap());
    let modes = [Mode::SemiStatic, Mode::Psk, Mode::PskDhe];
    assert_eq!(
        modes.map(|mode| refuses(&client(), mode)),
        [false, true, true]
    );
    assert_eq!(
        modes.map(|mode| refuses(&external, mode)),
        [true, true, false]
    );
    let external = external.with_mode(Mode::Psk);
    assert_eq!(
        modes.map(|mode| refuses(&external, mode)),
        [true, false, true]
    );
}

#[test]
fn a_replayed_hello_does_not_pass_for_the_holder_of_a_psk() {
    let psk = Psk::new("label", Secret::new([5; 32])).unwrap();
    let server = ServerConfig::pre_shared(psk.clone());
    let (client, first) = handshake(&ClientConfig::pre_shared(psk), &server).unwrap();
    assert_eq!(first.peer, Some(PeerIdentity::PreShared(b"label".to_vec())));

    let mut second = End::server(&server);
    second.receive(&client.sent[0]).unwrap();
    assert_eq!(
        second.receive(&client.sent[1]).unwrap_err().kind(),
        ErrorKind::Forged
    );
    assert_eq!(second.peer, None);
}

/// The thief is even given the server's encrypted flight in the clear.
#[test]
fn a_stolen_semi_static_key_opens_early_data_and_nothing_else() {
    let (tap, tapped) = Tap::new(21);
    let server = honest_server()
        .with_env(tapped)
        .with_early_data_replayable();
    let client = client()
        .with_mode(Mode::SemiStatic)
        .with_early_data_replayable();
    handshake(&client, &server).unwrap();
    let (client, server) = handshake(&client, &server).unwrap();

    let x = client.hello().share.unwrap();
    let y = ServerHello::decode(&mut Reader::new(&server.sent[0]))
        .unwrap()
        .share
        .unwrap();
    let static_secret = key(1).agree(&x.into()).unwrap();
    let branch = StaticBranch::new(&static_secret);
    let mut transcript = message::transcript();
    transcript.add(&client.sent[0]);
    let early = message::early_hash(transcript.clone(), Some(owner()));
    assert_eq!(Some(branch.early_secret(&early)), server.early);

    transcript.add(&server.sent[0]);
    let hellos = transcript.hash();
    transcript.add(
        ServerFlight::decode(&mut Reader::new(&server.sent[1]))
            .unwrap()
            .terms_bytes,
    );
    transcript.add(&owner().0);
    let opens = |guess: &Secret| {
        let ephemeral = EphemeralBranch::new(guess);
        let handshake = ephemeral
            .handshake_secrets(Cipher::preferred(), &hellos)
            .server;
        let (traffic, _) = ephemeral
            .join(&branch, transcript.hash())
            .into_traffic(Cipher::preferred());
        [
            Some(handshake) == client.handshake,
            Some(traffic.client) == client.traffic,
        ]
    };
    let public = [x.0, y.0, [0; 32]].map(Secret::new);
    for guess in public
        .iter()
        .chain([&static_secret, &key(1).agree(&y.into()).unwrap()])
    {
        assert_eq!(opens(guess), [false, false]);
    }
    // The same steps do work for someone who also has an ephemeral key.
    assert_eq!(opens(&tap.key_of(y).agree(&x).unwrap()), [true, true]);
}

#[test]
fn a_client_can_make_up_a_whole_transcript_from_the_public_credential() {
    let credential = signed(key(1).public_key(), for_days(1));
    let (tap, tapped) = Tap::new(12);
    let mut client = End::client(&client().with_env(tapped).with_mode(Mode::SemiStatic));
    let (share, client_hello) = (client.hello().share.unwrap(), client.sent[0].clone());

    // The forger has its own `x`, the credential, and random coins for the server's part.
    let (x, coins) = (tap.key_of(share), env(20));
    let y = SecretKey::generate(&*coins.random);
    let hello = ServerHello {
        nonce: coins.random_bytes(),
        mode: Mode::SemiStatic,
        share: Some(y.public_key()),
    };
    let terms = ServerTerms {
        alpn: &[],
        parameters: &[],
        early_accepted: false,
        credential: credential.as_bytes(),
    };
    let (hello, mut flight) = (hello.encode(), terms.encode());
    let mut transcript = message::transcript();
    for part in [&client_hello[..], &hello, &flight, &owner().0, &[]] {
        transcript.add(part);
    }
    let branch = StaticBranch::new(&x.agree(&credential.public_key().x25519().unwrap()).unwrap());
    flight.put_vector(&[]);
    flight.put(&branch.prove(Proof::ServerFinished, &transcript.hash()));

    client.receive(&hello).unwrap();
    client.receive(&flight).unwrap();
    assert_eq!(client.peer, Some(identity().id().into()));

    // With the same coins the real server sends the same bytes, so no judge can tell the two apart.
    let mut server = End::server(&honest_server());
    server.receive(&client.sent[0]).unwrap();
    assert_eq!(server.sent, [hello, flight]);
    server.receive(&client.sent[1]).unwrap();
    assert_eq!(server.traffic, client.traffic);
}

/// The expected values come from the documented formulas, computed with Python's `hmac`.
#[test]
fn the_key_tree_is_as_documented() {
    let (branch, ephemeral) = (
        StaticBranch::new(&Secret::new([1; 32])),
        EphemeralBranch::new(&Secret::new([2; 32])),
    );
    let hash = [3; 32];
    let handshake = ephemeral.handshake_secrets(Cipher::preferred(), &hash);
    let master = ephemeral.join(&branch, hash);
    let resumption = master.resumption_secret();
    let (traffic, exporter) = master.into_traffic(Cipher::preferred());
    let proofs = [
        Proof::TicketBinder,
        Proof::ExternalBinder,
        Proof::ServerFinished,
        Proof::ClientFinished,
    ];
    let secrets = [
        branch.early_secret(&hash),
        handshake.client,
        handshake.server,
        traffic.client,
        traffic.server,
        exporter,
        resumption,
    ];
    let all = secrets
        .iter()
        .map(|secret| *secret.expose())
        .chain(proofs.map(|proof| branch.prove(proof, &hash)));
    let starts: Vec<_> = all.map(|value| hex::encode(&value[..4])).collect();
    assert_eq!(
        starts.join(" "),
        "9f2eafa1 9b6025be 17c7f379 f1747931 1904c8ac d29c5038 a41ec933 626d9730 3dd9b0cc c0d96959 7b414555"
    );
}

#[test]
fn no_two_hellos_share_a_ticket() {
    let client = client();
    handshake(&client, &honest_server()).unwrap();
    let offers_ticket = [(); 2].map(|()| End::client(&client).hello().psk.is_some());
    assert_eq!(offers_ticket, [true, false]);
}

#[test]
fn a_record_cannot_delegate_for_over_seven_days() {
    let trust = crate::Trust::new([identity().id()]);
    let accepted = [7, 8].map(|days| {
        let period = Period::starting(TestClock::START, days * DAY);
        let section = crate::trust::record_section(key(1).public_key().x25519().unwrap(), period);
        let record = Record::builder(NodeId([7; 16]), 1, period.not_before(), period.not_after());
        let record = record
            .section(super::VERSION, section)
            .sign(&identity().into())
            .unwrap();
        trust.check_record(&record, TestClock::START).is_some()
    });
    assert_eq!(accepted, [true, false]);
}

#[test]
fn no_stored_key_answers_for_a_delegation_to_a_nonce() {
    // The second server signs a nonce because the hello's time is outside its key's period.
    let clock = TestClock::new();
    clock.suspend(30 * DAY);
    for source in [ServerKey::PerNonce, ServerKey::Renewing] {
        let (tap, tapped) = Tap::new(22);
        let real = ServerConfig::new(source(identity().into())).with_env(tapped);
        let victim = client().with_env(clock.env(10));
        real.record_section().unwrap();
        let stolen = lock(&tap.1).pop().unwrap();
        let stolen_public = SecretKey::from_secret(stolen).public_key();
        assert_eq!(real.record_section().unwrap()[1..33], stolen_public.0);

        // The thief passes the victim's hello on, and reads the credential that comes back.
        let fetch = || {
            let mut server = End::server(&real);
            server
                .receive(&End::client(&victim.clone().with_env(clock.env(10))).sent[0])
                .unwrap();
            let flight = ServerFlight::decode(&mut Reader::new(&server.sent[1])).unwrap();
            Credential::from_bytes(flight.terms.credential).unwrap()
        };
        let (first, second) = (fetch(), fetch());
        assert_eq!(first.period(), None);
        assert_ne!(first.public_key(), second.public_key());
        assert_ne!(first.public_key(), stolen_public.into());
        assert!(handshake(&victim, &real).is_ok());
    }
}

#[test]
fn a_delegation_to_a_nonce_is_not_renewed() {
    let old = signed(key(1).public_key(), Bound::Nonce([0; 32]));
    let renewed = Issuer::from(identity()).renew(&old, Period::starting(TestClock::START, DAY));
    assert!(renewed.unwrap_err().to_string().contains("one handshake"));
}

/// A key's name is short enough to collide, so the keys themselves must depend on the owner.
#[test]
fn the_two_sides_share_no_secret_unless_they_agree_on_the_owner() {
    let (tap, tapped) = Tap::new(13);
    let server = honest_server().with_early_data_replayable();
    let client = client()
        .with_env(tapped)
        .with_mode(Mode::SemiStatic)
        .with_early_data_replayable();
    handshake(&client, &server).unwrap();
    let (client, server) = handshake(&client, &server).unwrap();

    let x = tap.key_of(client.hello().share.unwrap());
    let branch = StaticBranch::new(&x.agree(&key(1).public_key().x25519().unwrap()).unwrap());
    let flight = ServerFlight::decode(&mut Reader::new(&server.sent[1])).unwrap();
    assert!(flight.terms.credential.is_empty());
    let agrees = |owner: Owner| {
        let mut transcript = message::transcript();
        transcript.add(&client.sent[0]);
        let early = branch.early_secret(&message::early_hash(transcript.clone(), Some(owner)));
        for part in [
            &server.sent[0][..],
            flight.terms_bytes,
            &owner.0,
            flight.ticket,
        ] {
            transcript.add(part);
        }
        [
            Some(early) == server.early,
            branch.verify(Proof::ServerFinished, &transcript.hash(), &flight.finished),
        ]
    };
    assert_eq!(agrees(owner()), [true, true]);
    let other = Owner::identity(Identity::from_seed(&[2; 32]).id());
    assert_eq!(agrees(other), [false, false]);
}

#[test]
fn the_ratchet_runs_if_the_client_asks() {
    let has_ratchet = |out: Output, sent: &mut Vec<Vec<u8>>| {
        let mut found = false;
        for action in out {
            match action {
                Action::Send(message) => sent.push(message),
                Action::Ratchet { .. } => found = true,
                _ => {}
            }
        }
        found
    };
    let receive = |end: &mut End, message: &[u8]| {
        let mut out = Output::default();
        let step = end.state.take().unwrap().receive(message, &mut out);
        if let Step::Expect(next) = step.unwrap() {
            end.state = Some(next);
        }
        has_ratchet(out, &mut end.sent)
    };
    let asking = client().with_ratchet(firstflight_session::RatchetPolicy::default());
    for (config, expected) in [(client(), false), (asking, true)] {
        let (mut client, mut server) = (End::client(&config), End::server(&honest_server()));
        let mut runs = [false, receive(&mut server, &client.sent[0])];
        for message in &server.sent {
            runs[0] |= receive(&mut client, message);
        }
        runs[1] |= receive(&mut server, &client.sent[1]);
        assert_eq!(runs, [expected; 2]);
    }
}
