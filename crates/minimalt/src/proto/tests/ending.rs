//! A tunnel ends however little its peer does to keep it open, and then stays ended.

use super::*;
use crate::{Cause, Destination, Error, proto::CloseReason, tunnel::Control};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Runs the server alone. Each second it gets a packet with `rest`, which acknowledges its newest number.
fn keep_sending(sim: &mut Sim, ours: TunnelId, theirs: TunnelId, rest: &[u8], seconds: u32) {
    for second in 1..=seconds {
        sim.elapsed += SECOND;
        if sim.server.cause(theirs).is_none() {
            let newest = channel(&mut sim.server, theirs)
                .transport
                .next_number()
                .wrapping_sub(1);
            let plaintext = plaintext(sim, ours, second, newest, rest);
            deliver(sim, ours, &plaintext);
        }
        sim.server.handle_timeout(sim.now());
        while sim
            .server
            .poll_transmit(sim.now(), 1, &mut Vec::new())
            .is_some()
        {}
    }
}

#[test]
fn a_peer_that_acknowledges_around_the_oldest_bytes_times_out() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    assert!(
        sim.server
            .write(sim.now(), theirs, b"never taken", true)
            .is_ready()
    );
    // An empty run, which makes everything in flight count as lost.
    keep_sending(
        &mut sim,
        ours.tunnel,
        theirs.tunnel,
        &[1, 0, 0, 0, 0, 0],
        63,
    );
    assert_eq!(sim.server.cause(theirs.tunnel), Some(Cause::TimedOut));
}

#[test]
fn a_tunnel_to_the_long_term_key_cannot_be_kept_open() {
    let mut sim = Sim::new();
    let ours = connect_to_long_term_key(&mut sim);
    sim.run_for(2 * RTT);
    let theirs = sim.server.table.ids()[0];
    keep_sending(&mut sim, ours, theirs, &[2], 61);
    assert_eq!(sim.server.tunnel_count(), 0);
}

#[test]
fn bytes_behind_a_gap_that_is_never_filled_are_given_back() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    // The packet takes the place of a real one, so the client stays in step and answers everything.
    channel(&mut sim.client, ours.tunnel).transport.ping(1);
    sim.client
        .poll_transmit(sim.now(), 1, &mut Vec::new())
        .unwrap();
    let far_ahead = [&[32][..], &1_000_000u32.to_be_bytes(), &[0, 1, 7]].concat();
    let plaintext = plaintext(&mut sim, ours.tunnel, u32::MAX, 0, &far_ahead);
    deliver(&mut sim, ours.tunnel, &plaintext);

    sim.run_for(59 * SECOND);
    assert!(sim.server.shared.reordered > 0);
    sim.run_for(2 * SECOND);
    assert_eq!(sim.server.shared.reordered, 0);
    assert_eq!(sim.server.cause(theirs.tunnel), Some(Cause::TimedOut));
}

#[test]
fn a_close_waits_for_a_slow_peer_only_until_the_timeout() {
    let mut sim = Sim::with(1, Link::new(RTT / 2), |settings| {
        settings.with_timeout(3 * SECOND)
    });
    let (_, theirs) = sim.establish();
    sim.wire.set_link(Link::new(SECOND));
    assert!(
        sim.server
            .write(sim.now(), theirs, &[0; 60_000], true)
            .is_ready()
    );
    sim.server.close_all();
    sim.run_for(3 * SECOND - RTT);
    assert_eq!(sim.server.tunnel_count(), 1);
    sim.run_for(2 * RTT);
    assert_eq!(sim.server.tunnel_count(), 0);
}

#[test]
fn a_scout_that_reports_as_its_tunnel_gives_up_does_not_revive_it() {
    let mut sim = Sim::with(1, Link::new(RTT / 2), |settings| {
        settings.with_connect_timeout(345 * MILLISECOND)
    });
    // The second address gets its scout after 300 ms, so the record comes after 350.
    let id = sim.server.record().unwrap().id();
    let destination = Destination::new(id, host(9)).with_addresses([host(9), host(0)]);
    let tunnel = sim.client.connect(sim.now(), &destination);
    let connection = sim.client.open(sim.now(), tunnel, "any", None).unwrap();
    sim.run_for(340 * MILLISECOND);

    sim.elapsed += 10 * MILLISECOND;
    sim.client.handle_timeout(sim.now());
    assert_eq!(sim.client.cause(tunnel), Some(Cause::NoAnswer));
    let (mut record, (source, _)) = sim.wire.receive(sim.elapsed).unwrap();
    sim.client.receive(sim.now(), source.into(), &mut record);
    sim.run_for(SECOND);

    assert_eq!(sim.server.accept("any"), None);
    assert_eq!(
        sim.client.poll_accepted(connection),
        Poll::Ready(Err(Error::NotDelivered(Cause::NoAnswer)))
    );
}

#[test]
fn a_close_behind_the_rpc_that_ended_a_tunnel_does_not_revive_it() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    let server = channel(&mut sim.server, theirs.tunnel);
    let puzzle = [&[0; 16][..], &[30], &[0; 40]].concat();
    server.transport.outgoing.push(&rpc(0, 12, &puzzle));
    server.send(Control::Close {
        connection: 0,
        reason: CloseReason::Done,
    });
    let mut packet = Vec::new();
    sim.server.poll_transmit(sim.now(), 1, &mut packet).unwrap();
    sim.client.receive(sim.now(), host(0).into(), &mut packet);
    assert_eq!(sim.client.cause(ours.tunnel), Some(Cause::Puzzle(30)));
    assert!(channel(&mut sim.client, ours.tunnel).has_ended());
}
