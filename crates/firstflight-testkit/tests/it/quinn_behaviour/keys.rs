//! How quinn uses 1-RTT keys, on which the ratchet is built.

use firstflight_testkit::{Link, Pair, PairError};
use quinn::{ConnectionError, Side, TransportErrorCode};

use super::spy::{Call, Spy};
use super::{DELAY, ROUND_TRIP, Toy, pair, setup};

/// A connection on which nothing is happening, and which has had quinn's routine first key update.
fn quiet(toy: Toy) -> (Pair, Spy) {
    let (setup, spy) = Spy::on_server(setup(toy));
    let mut pair = pair(setup);
    pair.connect().unwrap();
    pair.client.connection().force_key_update();
    pair.transfer(&vec![0; 10].into()).unwrap();
    pair.run_for(100 * ROUND_TRIP).unwrap();
    spy.take();
    (pair, spy)
}

/// Delivers one packet from the client, and returns it.
fn ping(pair: &mut Pair) -> Vec<u8> {
    let capture = pair.capture();
    pair.client.connection().ping();
    pair.run_for(DELAY).unwrap();
    capture.take().remove(0).payload
}

#[test]
fn a_duplicate_is_decrypted_before_it_is_discarded() {
    let (mut pair, spy) = quiet(Toy::default());
    let packet = ping(&mut pair);
    let pings = pair.server.connection().stats().frame_rx.ping;
    pair.inject(Side::Server, packet);
    pair.step().unwrap();
    assert_eq!(spy.take(), [Call::Decrypt(1), Call::Decrypt(1)]);
    assert_eq!(pair.server.connection().stats().frame_rx.ping, pings);
}

#[test]
fn the_newest_keys_are_held_in_reserve_for_a_packet_of_the_other_phase() {
    let (mut pair, spy) = quiet(Toy::default());
    pair.client.connection().force_key_update();
    ping(&mut pair);
    assert_eq!(spy.take(), [Call::Decrypt(2), Call::NextKeys]);
}

#[test]
fn a_key_update_under_the_ratchet_never_reaches_the_peer() {
    let (mut pair, spy) = quiet(Toy {
        ratchet: true,
        ..Toy::default()
    });
    ping(&mut pair);
    assert_eq!(spy.take(), [Call::Decrypt(0)]);
}

#[test]
fn the_integrity_limit_is_asked_for_at_each_failure() {
    let (mut pair, spy) = quiet(Toy::default());
    let mut forged = ping(&mut pair);
    *forged.last_mut().unwrap() ^= 1;
    pair.inject(Side::Server, forged.clone());
    pair.step().unwrap();
    spy.set_integrity_limit(0);
    pair.inject(Side::Server, forged);
    match pair.step() {
        Err(PairError::Lost(Side::Server, ConnectionError::TransportError(error))) => {
            assert_eq!(error.code, TransportErrorCode::AEAD_LIMIT_REACHED);
        }
        other => panic!("{other:?}"),
    }
}

/// The timer that discards a server's early keys discards those of its last key phase too. The
/// client's packets then look like a key update, and an old one like an illegal key update.
#[test]
fn an_old_packet_meets_the_reserve_key_after_early_data_and_the_ratchet_survives_it() {
    let (setup, spy) = Spy::on_server(setup(Toy {
        ratchet: true,
        ..Toy::early()
    }));
    let mut pair = pair(setup);
    pair.request(b"request", b"reply").unwrap();
    let old = ping(&mut pair);
    pair.server.connection().force_key_update();
    pair.set_link(Link::new(DELAY).with_loss(1.0));
    pair.run_for(20 * ROUND_TRIP).unwrap();
    spy.take();

    pair.inject(Side::Server, old);
    pair.step().unwrap();
    assert_eq!(spy.take(), [Call::Decrypt(2)]);
    pair.set_link(Link::new(DELAY));
    pair.transfer(&vec![1; 100_000].into()).unwrap();
}
