//! The three modes, tickets, external PSKs, records and the client's cache.

use firstflight_session::adapter::{client_endpoint, server_endpoint};
use firstflight_session::aead::Cipher;
use firstflight_session::{ErrorKind, PeerIdentity};
use firstflight_testkit::TestClock;
use optls::{Cache, ClientConfig, Error, Mode, ServerConfig, ServerKey};

use crate::support::*;

const ALL: [Mode; 3] = [Mode::SemiStatic, Mode::Psk, Mode::PskDhe];

#[test]
fn a_returning_client_gets_the_mode_that_it_asks_for() {
    for (mode, cipher) in ALL.into_iter().zip(
        [Cipher::ChaCha20Poly1305, Cipher::Aes128Gcm]
            .into_iter()
            .cycle(),
    ) {
        let clock = TestClock::new();
        let (client, server) = (
            client(&clock).with_mode(mode).with_cipher(cipher),
            server(&clock).with_modes(ALL),
        );
        for expected in [WITH_CREDENTIAL, (mode, false), (mode, false)] {
            let call = call(&client, &server);
            assert_eq!((call.how(), call.round_trips), (expected, 2));
            assert_eq!(
                (call.server, call.client),
                (Some(identity(1).id().into()), None)
            );
        }
    }
}

#[test]
fn a_server_keeps_forward_secrecy_unless_told_otherwise() {
    let clock = TestClock::new();
    let (client, server) = (client(&clock).with_mode(Mode::Psk), server(&clock));
    call(&client, &server);
    assert_eq!(call(&client, &server).how(), RESUMED);
    assert_eq!(
        call(&client, &server.with_modes([Mode::SemiStatic])).how(),
        KNOWN_KEY
    );

    let external = ClientConfig::pre_shared(psk("a", 1)).with_mode(Mode::Psk);
    assert_eq!(
        refusal(&external, &ServerConfig::pre_shared(psk("a", 1))).kind(),
        ErrorKind::Unsupported
    );
}

#[test]
fn a_restarted_server_costs_a_ticket_holder_no_round_trip() {
    for mode in [Mode::Psk, Mode::PskDhe] {
        let clock = TestClock::new();
        let client = client(&clock).with_mode(mode);
        let start = |seed| {
            ServerConfig::new(delegated(1, period(DAY)))
                .with_modes(ALL)
                .with_env(clock.env(seed))
        };
        call(&client, &start(1));
        let call = call(&client, &start(2));
        assert_eq!((call.how(), call.round_trips), (KNOWN_KEY, 2));
    }
}

#[test]
fn a_client_that_sleeps_past_its_ticket_and_then_its_credential_connects() {
    let clock = TestClock::new();
    let (client, server) = (client(&clock), server(&clock));
    call(&client, &server);
    for (hours, expected) in [
        (5, RESUMED),
        (5, RESUMED),
        (7, KNOWN_KEY),
        (7, WITH_CREDENTIAL),
    ] {
        clock.suspend(hours * HOUR);
        assert_eq!(call(&client, &server).how(), expected);
    }
}

#[test]
fn a_server_forgets_its_ticket_keys() {
    let (ours, theirs) = (TestClock::new(), TestClock::new());
    let (client, server) = (client(&ours), server(&theirs));
    call(&client, &server);
    theirs.suspend(12 * HOUR);
    assert_eq!(call(&client, &server).how(), KNOWN_KEY);
}

#[test]
fn resuming_does_not_outlast_the_delegation() {
    let clock = TestClock::new();
    let server = ServerConfig::new(delegated(1, period(3 * HOUR))).with_env(clock.env(1));
    let client = client(&clock);
    call(&client, &server);
    clock.suspend(2 * HOUR);
    assert_eq!(call(&client, &server).how(), RESUMED);
    clock.suspend(HOUR);
    assert_eq!(refusal(&client, &server).kind(), ErrorKind::Expired);
}

#[test]
fn a_delegation_for_a_nonce_is_never_cached() {
    let clock = TestClock::new();
    let server = ServerConfig::new(ServerKey::PerNonce(identity(1).into())).with_env(clock.env(1));
    let client = client(&clock).with_mode(Mode::SemiStatic);
    assert_eq!(
        [(); 2].map(|()| call(&client, &server).how()),
        [WITH_CREDENTIAL; 2]
    );
}

#[test]
fn external_psks_name_both_sides_and_wrong_ones_fail_alike() {
    let clock = TestClock::new();
    let server = server(&clock).with_psk(psk("a", 1)).with_psk(psk("b", 2));
    let call_b = call(&ClientConfig::pre_shared(psk("b", 2)), &server);
    let label = Some(PeerIdentity::PreShared(b"b".to_vec()));
    assert_eq!(
        (call_b.how(), &call_b.server, &call_b.client),
        (RESUMED, &label, &label)
    );
    assert_eq!(call(&client(&clock), &server).client, None);

    let [wrong, unknown] =
        [psk("a", 2), psk("c", 2)].map(|psk| refusal(&ClientConfig::pre_shared(psk), &server));
    assert!(
        wrong
            .detail()
            .contains("pre-shared key is unknown or wrong"),
        "{wrong}"
    );
    assert_eq!(wrong, unknown);

    let closed = ServerConfig::pre_shared(psk("a", 1));
    assert_eq!(
        refusal(&client(&clock), &closed).kind(),
        ErrorKind::ClientRefused
    );
}

#[test]
fn a_record_counts_as_a_delegation_only_if_it_is_trusted_and_valid() {
    let clock = TestClock::new();
    let server = server(&clock);
    let with = |record| {
        client(&clock)
            .with_mode(Mode::SemiStatic)
            .with_record(record)
    };
    let good = record(&server, &identity(1), period(HOUR));
    let first = call(&with(good.clone()), &server);
    assert_eq!(
        (first.how(), first.server),
        (KNOWN_KEY, Some(identity(1).id().into()))
    );

    let impostor = ServerConfig::new(identity(2)).with_env(clock.env(2));
    let forged = record(&impostor, &identity(2), period(HOUR));
    assert_eq!(
        refusal(&with(forged), &impostor),
        Error::WrongIdentity(identity(2).id()).into()
    );
    let sent = refusal(&client(&clock), &impostor).to_string();
    assert!(!sent.contains(&identity(2).id().to_string()), "{sent}");

    let lasting = record(&server, &identity(1), period(30 * DAY));
    clock.suspend(HOUR);
    assert_eq!(call(&with(good), &server).how(), WITH_CREDENTIAL);
    assert_eq!(call(&with(lasting.clone()), &server).how(), KNOWN_KEY);

    // A thief with the key and a server whose clock stands still.
    let thief = crate::support::server(&TestClock::new());
    clock.suspend(DAY);
    assert_eq!(call(&with(lasting), &thief).how(), WITH_CREDENTIAL);
}

#[test]
fn a_shared_cache_keeps_clients_with_different_trust_apart() {
    let (clock, cache) = (TestClock::new(), Cache::default());
    let server = server(&clock);
    call(&client(&clock).with_cache(cache.clone()), &server);
    let other = ClientConfig::new([identity(2).id()])
        .with_env(clock.env(1))
        .with_cache(cache.clone());
    assert_eq!(refusal(&other, &server).kind(), ErrorKind::WrongServer);
    assert_eq!(
        call(&client(&clock).with_cache(cache.clone()), &server).how(),
        RESUMED
    );
    cache.clear();
    assert_eq!(
        call(&client(&clock).with_cache(cache), &server).how(),
        WITH_CREDENTIAL
    );
}

#[test]
fn a_full_cache_forgets_the_least_recently_used_server() {
    let (clock, cache) = (TestClock::new(), Cache::new(2));
    let ends = [1, 2, 3].map(|seed| {
        let client = ClientConfig::new([identity(seed).id()]).with_env(clock.env(seed.into()));
        (
            client.with_cache(cache.clone()),
            ServerConfig::new(identity(seed)).with_env(clock.env(9)),
        )
    });
    let resumed = [0, 1, 0, 2, 0, 1].map(|i| call(&ends[i].0, &ends[i].1).how() == RESUMED);
    assert_eq!(resumed, [false, false, true, false, true, false]);
}

#[tokio::test]
async fn it_works_with_plain_quinn_endpoints() {
    let loopback = "127.0.0.1:0".parse().unwrap();
    let server = server_endpoint(loopback, ServerConfig::new(identity(1))).unwrap();
    let client = client_endpoint(loopback, ClientConfig::new([identity(1).id()])).unwrap();
    let connecting = client.connect(server.local_addr().unwrap(), NAME).unwrap();
    let (near, far) =
        tokio::try_join!(connecting, async { server.accept().await.unwrap().await }).unwrap();
    let mut stream = near.open_uni().await.unwrap();
    stream.write_all(b"hello").await.unwrap();
    stream.finish().unwrap();
    assert_eq!(
        far.accept_uni()
            .await
            .unwrap()
            .read_to_end(5)
            .await
            .unwrap(),
        b"hello"
    );
}

#[test]
fn a_record_that_lists_anothers_key_does_not_rename_its_server() {
    let clock = TestClock::new();
    let server = server(&clock);
    let borrowed = record(&server, &identity(2), period(HOUR));
    let trusting = |ids: &[u8]| {
        let ids: Vec<_> = ids.iter().map(|&seed| identity(seed).id()).collect();
        ClientConfig::new(ids)
            .with_env(clock.env(1))
            .with_record(borrowed.clone())
    };
    assert_eq!(
        refusal(&trusting(&[2]), &server).kind(),
        ErrorKind::WrongServer
    );
    let call = call(&trusting(&[1, 2]), &server);
    assert_eq!(
        (call.how(), call.server),
        (WITH_CREDENTIAL, Some(identity(1).id().into()))
    );
}

#[test]
fn a_clone_for_psk_holders_takes_no_ticket_from_its_base() {
    let clock = TestClock::new();
    let (client, base) = (client(&clock), server(&clock));
    let closed = base
        .clone()
        .with_psk(psk("member", 5))
        .with_modes([Mode::PskDhe]);
    call(&client, &base);
    assert_eq!(call(&client, &base.clone()).how(), RESUMED);
    assert_eq!(refusal(&client, &closed).kind(), ErrorKind::Unsupported);
    let member = ClientConfig::pre_shared(psk("member", 5)).with_env(clock.env(1));
    assert!(call(&member, &closed).client.is_some());
}
