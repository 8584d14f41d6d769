//! What a tunnel holds after a rekey.

use firstflight_session::Secret;

use super::*;
use crate::Cause;

fn secrets(endpoint: &mut Endpoint, id: TunnelId) -> Vec<Secret> {
    let keys = channel(endpoint, id).keys.as_ref().unwrap();
    keys.epochs().map(|epoch| epoch.secret().clone()).collect()
}

#[test]
fn after_a_rekey_the_old_key_is_gone_and_does_not_lead_to_the_new() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    let old = secrets(&mut sim.client, ours.tunnel);
    assert_eq!(secrets(&mut sim.server, theirs.tunnel), old);
    let old_tid = epoch(&mut sim.client, ours.tunnel).tid();

    // The first rekey comes unasked. Its first packet shows all that a hash alone would need.
    while epoch(&mut sim.client, ours.tunnel).tid() == old_tid {
        sim.step(2 * SECOND);
        assert!(sim.elapsed < 2 * SECOND);
    }
    let first = epoch(&mut sim.client, ours.tunnel).seal_plaintext(&[]);
    let tid = epoch(&mut sim.client, ours.tunnel)
        .tid()
        .bits()
        .to_be_bytes();
    let hashed = old[0].expand("minimalt rekey", &[&tid, &first[16..48]].concat());
    sim.run_for(2 * RTT);

    let new = secrets(&mut sim.client, ours.tunnel);
    assert_eq!(secrets(&mut sim.server, theirs.tunnel), new);
    assert!(new.len() == 1 && new != old && new != [hashed]);
    for (endpoint, routes) in [(&sim.client, 1), (&sim.server, 5)] {
        assert!(
            endpoint.shared.routes.len() == routes
                && !endpoint.shared.routes.contains_key(&old_tid)
        );
    }
    sim.assert_carries((ours, theirs));
}

#[test]
fn a_move_before_any_share_has_come_rekeys_by_the_hash_alone() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    let old = secrets(&mut sim.client, ours.tunnel);
    sim.client.moved(sim.now());
    let first = epoch(&mut sim.client, ours.tunnel).seal_plaintext(&[]);
    let tid = epoch(&mut sim.client, ours.tunnel)
        .tid()
        .bits()
        .to_be_bytes();
    sim.assert_carries((ours, theirs));

    let hashed = old[0].expand("minimalt rekey", &[&tid, &first[16..48]].concat());
    assert_eq!(secrets(&mut sim.server, theirs.tunnel), [hashed]);
    assert_eq!(sim.client.stats(ours.tunnel).unwrap().rekeys, 0);
    sim.run_for(SECOND);
    assert_eq!(sim.client.stats(ours.tunnel).unwrap().rekeys, 1);
}

#[test]
fn a_key_is_replaced_before_it_has_sealed_too_much_and_never_used_past_that() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    sim.run_for(2 * SECOND);
    for (rekeys, on_server) in [(2, false), (3, true)] {
        let (endpoint, id) = if on_server {
            (&mut sim.server, theirs)
        } else {
            (&mut sim.client, ours)
        };
        epoch(endpoint, id.tunnel).set_sealed(1 << 22);
        sim.assert_carries((ours, theirs));
        sim.run_for(SECOND);
        assert_eq!(sim.client.stats(ours.tunnel).unwrap().rekeys, rekeys);
    }
    epoch(&mut sim.client, ours.tunnel).set_sealed(1 << 23);
    _ = sim.client.write(sim.now(), ours, b"one too many", true);
    sim.run_for(SECOND);
    assert!(matches!(
        sim.client.cause(ours.tunnel),
        Some(Cause::Violation(_))
    ));
    assert_eq!(sim.server.read(sim.now(), theirs), Poll::Pending);
}

#[test]
fn an_ephemeral_key_is_erased_on_time_on_an_idle_server() {
    let mut sim = Sim::new();
    let key = std::sync::Arc::downgrade(
        sim.server.responder.as_ref().unwrap().keyring.keys()[0]
            .as_ref()
            .unwrap(),
    );
    sim.run_for(599 * SECOND);
    assert!(key.upgrade().is_some());
    sim.run_for(SECOND);
    assert!(key.upgrade().is_none());
}
