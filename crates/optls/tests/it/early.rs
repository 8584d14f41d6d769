//! Early data: off unless asked for, replayable, and not forward secret.

use std::time::Duration;

use firstflight_session::{Clock, Side};
use firstflight_testkit::{Link, Pair, Setup, TestClock};
use optls::{ClientConfig, Mode, ServerConfig};
use quinn::{Dir, TransportConfig};

use crate::support::*;

const ALL: [Mode; 3] = [Mode::SemiStatic, Mode::Psk, Mode::PskDhe];

#[test]
fn early_data_needs_both_sides_to_ask_for_it() {
    for mode in ALL {
        for (ours, theirs) in [(false, false), (false, true), (true, false), (true, true)] {
            let clock = TestClock::new();
            let (mut client, mut server) = (
                client(&clock).with_mode(mode),
                server(&clock).with_modes(ALL),
            );
            if ours {
                client = client.with_early_data_replayable();
            }
            if theirs {
                server = server.with_early_data_replayable();
            }
            assert_eq!(call(&client, &server).round_trips, 2);
            let second = call(&client, &server);
            assert_eq!(
                (second.mode, second.round_trips),
                (mode, if ours && theirs { 1 } else { 2 })
            );
        }
    }
}

#[test]
fn a_record_gives_early_data_on_first_contact() {
    let clock = TestClock::new();
    let server = server(&clock).with_early_data_replayable();
    let client = client(&clock).with_record(record(&server, &identity(1), period(HOUR)));
    assert_eq!(
        call(&client.with_early_data_replayable(), &server).round_trips,
        1
    );
}

#[test]
fn an_external_psk_gives_early_data_once_the_limits_are_known() {
    let client = ClientConfig::pre_shared(psk("a", 1)).with_early_data_replayable();
    let server = ServerConfig::pre_shared(psk("a", 1)).with_early_data_replayable();
    assert_eq!([(); 2].map(|()| call(&client, &server).round_trips), [2, 1]);
}

#[test]
fn early_data_is_refused_if_its_key_alpn_or_limits_no_longer_hold() {
    let clock = TestClock::new();
    let client = client(&clock)
        .with_alpns(["a", "b"])
        .with_early_data_replayable();
    let start = |key, seed| {
        let server = ServerConfig::new(delegated(key, period(DAY))).with_env(clock.env(seed));
        server.with_alpns(["a"]).with_early_data_replayable()
    };
    let round_trips = |server: &ServerConfig| [(); 2].map(|()| call(&client, server).round_trips);
    assert_eq!(round_trips(&start(1, 1)), [2, 1]);
    assert_eq!(round_trips(&start(1, 2)), [2, 1], "the ticket is lost");
    let server = start(2, 3);
    assert_eq!(round_trips(&server), [2, 1], "the key is new");
    let server = server.with_alpns(["b"]);
    assert_eq!(round_trips(&server), [2, 1], "the ALPN is new");

    let mut narrow = TransportConfig::default();
    narrow.stream_receive_window(100u32.into());
    let setup = Setup::new(client.clone(), server).with_transport(narrow);
    let mut pair = Pair::new(1, Link::new(Duration::from_millis(50)), setup);
    let waits = [(); 2].map(|()| pair.request(b"request", b"reply").unwrap().as_millis() / 100);
    assert_eq!(waits, [2, 1], "the limits are lower");
}

/// The datagrams of a first flight that carries a request to `server`.
fn recorded_flight(clock: &TestClock, server: &ServerConfig) -> Vec<Vec<u8>> {
    let client = client(clock).with_record(record(server, &identity(1), period(DAY)));
    let mut pair = pair(&client.with_early_data_replayable(), server);
    let capture = pair.capture();
    assert_eq!(
        pair.request(b"pay 5", b"done").unwrap().as_millis() / 100,
        1
    );
    let datagrams = capture.take();
    let first = datagrams[0].time;
    datagrams
        .into_iter()
        .take_while(|datagram| datagram.time == first)
        .map(|d| d.payload.to_vec())
        .collect()
}

/// The request that the application at `server` reads from these datagrams, if any.
fn delivered(flight: &[Vec<u8>], server: &ServerConfig) -> Option<Vec<u8>> {
    let mut pair = pair(&client(&TestClock::new()), server);
    flight
        .iter()
        .for_each(|datagram| pair.inject(Side::Server, datagram.clone()));
    pair.run_for(Duration::from_millis(10)).unwrap();
    let connection = pair.server.connection();
    let id = connection.streams().accept(Dir::Bi)?;
    let mut stream = connection.recv_stream(id);
    let mut chunks = stream.read(true).unwrap();
    let request = chunks.next(usize::MAX).unwrap().unwrap().bytes.to_vec();
    let _ = chunks.finalize();
    Some(request)
}

#[test]
fn early_data_can_be_replayed() {
    let clock = TestClock::new();
    let server = server(&clock).with_early_data_replayable();
    let flight = recorded_flight(&clock, &server);
    for _ in 0..2 {
        assert_eq!(delivered(&flight, &server).unwrap(), b"pay 5");
    }
}

#[test]
fn recorded_early_data_can_be_read_with_a_stolen_semi_static_key() {
    let clock = TestClock::new();
    let holder_of =
        |key| ServerConfig::new(delegated(key, period(DAY))).with_early_data_replayable();
    let flight = recorded_flight(&clock, &holder_of(1).with_env(clock.env(1)));
    assert_eq!(delivered(&flight, &holder_of(1)).unwrap(), b"pay 5");
    assert_eq!(delivered(&flight, &holder_of(2)), None);
}

#[test]
fn the_filter_stops_a_replay_at_once_later_and_after_a_restart() {
    let clock = TestClock::new();
    let start = || {
        let server = ServerConfig::new(delegated(1, period(DAY))).with_early_data_replayable();
        server
            .with_replay_filter(16)
            .with_env(clock.env(clock.wall().as_secs()))
    };
    let server = start();
    clock.suspend(Duration::from_secs(12));
    let flight = recorded_flight(&clock, &server);
    assert_eq!(delivered(&flight, &server), None);
    assert_eq!(delivered(&flight, &start()), None);
    clock.suspend(HOUR);
    assert_eq!(delivered(&flight, &server), None);
}
