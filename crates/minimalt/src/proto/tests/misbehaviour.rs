//! Peers that hold a tunnel's keys and do not follow the protocol, and packets from those that do not.

use firstflight_session::delivery::Verdict;

use super::*;
use crate::{
    Cause,
    directory::Names,
    exchange::UserKeys,
    tunnel::{Control, Tid, authenticator_context},
};

#[test]
fn an_authenticator_copied_to_another_tunnel_or_connection_is_refused() {
    let (mut sim, alice) = (Sim::new(), Identity::from_seed(&[2; 32]));
    sim.server
        .listen("known", Policy::known([alice.id()]))
        .unwrap();
    let (own, other) = (sim.establish().0.tunnel, sim.establish().0.tunnel);
    let key = UserKeys::default()
        .at_client(&alice, &sim.server.record().unwrap().chain().into())
        .unwrap();
    let user = Some(key.authenticate(
        &epoch(&mut sim.client, own).binding(),
        &authenticator_context(5, "known"),
    ));

    for (tunnel, connection, admitted) in [
        (other, 5, false),
        (own, 4, false),
        (own, 5, true),
        (own, 6, false),
    ] {
        channel(&mut sim.client, tunnel).send(Control::Create {
            connection,
            user,
            service: "known",
        });
        sim.run_for(2 * RTT);
        assert_eq!(
            sim.server
                .accept("known")
                .and_then(|id| sim.server.user(id)),
            admitted.then(|| alice.id())
        );
    }
}

#[test]
fn each_violation_ends_its_tunnel_and_no_other() {
    let create = |connection| {
        Control::Create {
            connection,
            user: None,
            service: "any",
        }
        .to_bytes()
    };
    let withdraw = Control::Withdraw {
        tid: Tid::from(1),
        offer: None,
    };
    let mut sim = Sim::new();
    let bystander = sim.establish();
    for (bytes, complaint) in [
        (create(1), "connection id twice"),
        (create(0), "connection id twice"),
        (rpc(1, 0, &[0; 16_000]).repeat(5), "more than its window"),
        (rpc(1, 0, &[]).repeat(1025), "more than its window"),
        (rpc(1, 0, &[0; 16_385]), "too long"),
        (
            [rpc(1, 2, &[]), rpc(1, 1, b"late")].concat(),
            "after it had finished",
        ),
        (rpc(1, 3, &[]), "unknown function"),
        (rpc(0, 99, &[]), "malformed"),
        (rpc(0, 1, &[0, 0]), "malformed"),
        (rpc(0, 13, &[0; 25]), "not posed"),
        (
            Control::Verdict(Verdict::Accepted).to_bytes(),
            "out of place",
        ),
        (withdraw.to_bytes(), "out of place"),
    ] {
        let (ours, theirs) = sim.establish();
        channel(&mut sim.client, ours.tunnel)
            .transport
            .outgoing
            .push(&bytes);
        sim.run_for(SECOND);
        let cause = sim.server.cause(theirs.tunnel).expect(complaint);
        assert!(cause.to_string().contains(complaint), "{cause}");
        assert_eq!(sim.client.cause(ours.tunnel), Some(Cause::Accused));
        assert_eq!(sim.server.tunnel_count(), 1);
    }
    sim.assert_carries(bystander);
}

#[test]
fn the_long_term_key_opens_no_connection() {
    // Otherwise a record that passes it off as ephemeral would make requests replayable.
    let mut sim = Sim::new();
    let tunnel = connect_to_long_term_key(&mut sim);
    sim.client.open(sim.now(), tunnel, "any", None).unwrap();
    sim.run_for(SECOND);
    assert_eq!(sim.client.cause(tunnel), Some(Cause::Accused));
    assert_eq!(sim.server.accept("any"), None);
}

#[test]
fn a_client_that_acknowledges_without_listening_is_caught() {
    let mut sim = Sim::new();
    let (ours, theirs) = sim.establish();
    let first = channel(&mut sim.server, theirs.tunnel)
        .transport
        .next_number();
    let (mut sent, mut datagram) = (0u16, Vec::new());
    // It knows exactly how many packets leave, but not which numbers are skipped.
    for round in 1..40 {
        sim.elapsed += RTT;
        while sim
            .server
            .write(sim.now(), theirs, &[0; 1000], true)
            .is_ready()
        {}
        sent += std::iter::from_fn(|| sim.server.poll_transmit(sim.now(), 1, &mut datagram)).count()
            as u16;
        let ack = [&[1, 0, 0][..], &sent.to_be_bytes(), &[0]].concat();
        let plaintext = plaintext(
            &mut sim,
            ours.tunnel,
            round,
            first.wrapping_add(u32::from(sent) - 1),
            &ack,
        );
        deliver(&mut sim, ours.tunnel, &plaintext);
    }
    assert_eq!(
        sim.server.cause(theirs.tunnel),
        Some(Cause::Violation(
            "it acknowledged a packet that was never sent"
        ))
    );
}

#[test]
fn bytes_out_of_order_are_held_only_up_to_the_buffer() {
    let mut sim = Sim::with(1, Link::new(RTT / 2), |settings| {
        settings.with_tunnel_buffer(20_000)
    });
    let (ours, _) = sim.establish();
    for n in 1..2000u32 {
        let data = [&[32][..], &(2 * n).to_be_bytes(), &[0, 1, 7]].concat();
        let plaintext = plaintext(&mut sim, ours.tunnel, n, 0, &data);
        deliver(&mut sim, ours.tunnel, &plaintext);
    }
    assert!((19_900..=20_000).contains(&sim.server.shared.reordered));
}

#[test]
fn a_directory_holds_a_bounded_amount_for_a_client_that_only_asks() {
    let tune = |settings: Settings| {
        crate::directory::Directory::settings()
            .with_env(settings.env)
            .with_advertised([host(0)])
    };
    let mut sim = Sim::with(1, Link::new(RTT / 2), tune);
    let (record, now) = (sim.server.record().unwrap().clone(), sim.now());
    sim.server
        .registry()
        .set_names(&Names::parse(&format!("a {}", record.id())).unwrap());
    sim.server
        .registry()
        .register(
            firstflight_testkit::TestClock::START,
            "a",
            record.as_bytes(),
        )
        .unwrap();
    let tunnel = sim.connect();
    sim.run_for(2 * RTT);
    let theirs = sim.server.table.ids()[0];

    // Packets full of requests, for a known name and for new ones, and never an acknowledgment.
    let (mut offset, mut most) = (
        channel(&mut sim.client, tunnel).transport.outgoing.end() as u32,
        0,
    );
    for n in 1..400 {
        let ask = |name: &str| Control::RequestCert { request: n, name }.to_bytes();
        let requests = [ask("a"), ask(&format!("unknown-{n}"))].concat().repeat(30);
        let data = [
            &[32][..],
            &offset.to_be_bytes(),
            &(requests.len() as u16).to_be_bytes(),
            &requests,
        ]
        .concat();
        offset = offset.wrapping_add(requests.len() as u32);
        let plaintext = plaintext(&mut sim, tunnel, n, 0, &data);
        deliver(&mut sim, tunnel, &plaintext);
        most = most.max(channel(&mut sim.server, theirs).transport.outgoing.held());
    }
    assert!((32 << 10..65 << 10).contains(&most), "{most}");
    assert!(matches!(
        sim.server.check(now, theirs),
        Err(Cause::Violation(_))
    ));
    assert_eq!(sim.server.registry().entries(), 1);
}

#[test]
fn forged_and_damaged_packets_change_nothing() {
    let (mut sim, dice) = (Sim::new(), Dice::new(1));
    let (ours, theirs) = sim.establish();
    let genuine = [
        epoch(&mut sim.client, ours.tunnel),
        epoch(&mut sim.server, theirs.tunnel),
    ]
    .map(|epoch| epoch.seal_plaintext(&[7; 80]));
    let before = (
        sim.client.stats(ours.tunnel),
        sim.server.stats(theirs.tunnel),
    );
    for _ in 0..3000 {
        let mut packet = genuine[dice.below(2)].clone();
        let at = dice.below(packet.len());
        packet[at] ^= 1 << dice.below(8);
        packet[0] ^= (dice.below(4) as u8) << 6;
        packet.resize([packet.len(), dice.below(130), 1200][dice.below(3)], 0);
        sim.server
            .receive(sim.now(), host(9).into(), &mut packet.clone());
        sim.client.receive(sim.now(), host(9).into(), &mut packet);
    }
    assert_eq!(
        (
            sim.client.stats(ours.tunnel),
            sim.server.stats(theirs.tunnel)
        ),
        before
    );
    sim.assert_carries((ours, theirs));
}

#[test]
fn no_plaintext_or_rpc_from_either_side_causes_a_panic_or_a_leak() {
    let (mut sim, dice) = (
        Sim::with(1, Link::new(RTT / 2), |settings| {
            settings.with_max_puzzle_bits(8)
        }),
        Dice::new(2),
    );
    // Mostly small numbers, so that ids, flags and lengths often make sense.
    let noise = |len| {
        dice.bytes(len)
            .into_iter()
            .map(|byte| [0, 0, 0, 1, byte, 255][dice.below(6)])
            .collect::<Vec<u8>>()
    };
    let mut ended = 0;
    for round in 0..400 {
        let (ours, theirs) = sim.establish();
        let now = sim.now();
        let ((sender, id), receiver) = match round % 2 {
            0 => ((&mut sim.client, ours.tunnel), &mut sim.server),
            _ => ((&mut sim.server, theirs.tunnel), &mut sim.client),
        };
        if round % 4 < 2 {
            let arguments = noise([0, 1, 4, 5, 6, 9, 12, 25, 32, 57, 69][dice.below(11)]);
            channel(sender, id).transport.outgoing.push(&rpc(
                dice.below(5) as u32 / 4,
                dice.below(18) as u8,
                &arguments,
            ));
        } else {
            for _ in 0..20 {
                let plaintext = [
                    dice.bytes(8),
                    vec![dice.below(64) as u8],
                    noise(dice.below(120)),
                ]
                .concat();
                receiver.receive(
                    now,
                    host(1).into(),
                    &mut epoch(sender, id).seal_plaintext(&plaintext),
                );
            }
        }
        sim.run_for(3 * RTT);
        ended += usize::from(
            sim.client
                .cause(ours.tunnel)
                .or(sim.server.cause(theirs.tunnel))
                .is_some(),
        );
        for id in std::iter::from_fn(|| sim.server.accept("any"))
            .chain([theirs])
            .collect::<Vec<_>>()
        {
            sim.server.close(id, crate::proto::CloseReason::Done);
        }
        sim.client.close(ours, crate::proto::CloseReason::Done);
        sim.client.close_tunnel(ours.tunnel);
    }
    assert!((100..400).contains(&ended), "{ended}");
    sim.run_for(200 * SECOND);
    for endpoint in [&sim.client, &sim.server] {
        assert_eq!(
            (
                endpoint.table.len(),
                endpoint.shared.routes.len(),
                endpoint.shared.reordered
            ),
            (0, 0, 0)
        );
    }
}
