//! The pair and the TLS baseline, together.

use std::time::Duration;

use firstflight_testkit::tls::{self, Mode};
use firstflight_testkit::{Link, Pair, SeededRandom};

fn link() -> Link {
    Link::new(Duration::from_millis(50))
}

fn round_trips(pair: &mut Pair) -> u128 {
    pair.request(b"ping", b"pong").unwrap().as_millis() / link().round_trip().as_millis()
}

#[test]
fn full_tls_takes_two_round_trips_and_resumed_tls_one() {
    for (mode, expected) in [
        (Mode::ServerOnly, 2),
        (Mode::Mutual, 2),
        (Mode::Ticketing, 2),
        (Mode::Resumed, 1),
    ] {
        let mut pair = Pair::new(1, link(), tls::setup(mode));
        assert_eq!(round_trips(&mut pair), 2);
        for _ in 0..3 {
            pair.run_for(link().round_trip()).unwrap();
            assert_eq!(round_trips(&mut pair), expected, "{mode:?}");
        }
    }
}

#[test]
fn a_retry_adds_a_round_trip() {
    let mut pair = Pair::new(1, link(), tls::setup(Mode::ServerOnly));
    pair.server.require_retry(true);
    assert_eq!(round_trips(&mut pair), 3);
}

#[test]
fn a_transfer_survives_loss_and_every_byte_is_charged_to_its_sender() {
    let mut pair = Pair::new(
        1,
        link().with_loss(0.05).with_reordering(0.05),
        tls::setup(Mode::ServerOnly),
    );
    let capture = pair.capture();
    pair.connect().unwrap();
    pair.transfer(&SeededRandom::new(1).bytes(2_000_000).into())
        .unwrap();
    let (client, server) = (pair.client.take_cost(), pair.server.take_cost());
    let captured: usize = capture
        .take()
        .iter()
        .map(|datagram| datagram.payload.len())
        .sum();
    assert_eq!(client.bytes + server.bytes, captured as u64);
    assert!(client.bytes > 2_000_000 && server.bytes < 200_000);
    assert_eq!(pair.client.take_cost().cpu, Duration::ZERO);
}
