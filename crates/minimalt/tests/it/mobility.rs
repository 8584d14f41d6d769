//! Rekeys and changes of address, as an eavesdropper sees them.

use std::collections::{BTreeSet, HashSet};

use firstflight_testkit::{Datagram, Verdict};
use minimalt::{Cause, Error};
use tokio::time::sleep;

use crate::world::*;

const CAFE: &str = "10.0.7.7:6000";

fn tid(datagram: &Datagram) -> u64 {
    u64::from_be_bytes(datagram.payload[..8].try_into().unwrap()) << 2 >> 2
}

fn nonce(datagram: &Datagram) -> u64 {
    u64::from_be_bytes(datagram.payload[8..16].try_into().unwrap())
}

fn share(datagram: &Datagram) -> Option<&[u8]> {
    (datagram.payload[0] & 0x80 != 0).then(|| &datagram.payload[16..48])
}

/// All that the clear fields and the length say, apart from random values.
fn look(datagram: &Datagram) -> (usize, u8, u64) {
    (
        datagram.payload.len(),
        datagram.payload[0] >> 6,
        nonce(datagram) % 2,
    )
}

/// Whether `share` is some key's public half. Random bytes are one time in 32.
fn is_real_share(share: &[u8]) -> bool {
    let point = curve25519_dalek::MontgomeryPoint(share.try_into().unwrap()).to_edwards(0);
    share[31] < 0x80 && point.is_some_and(|point| point.is_torsion_free())
}

#[tokio::test(start_paused = true)]
async fn a_rekey_looks_like_a_new_tunnel() {
    for first_packet_len in [1200, 700] {
        let world = World::new();
        let server = world.server_with(world.settings().with_first_packet_size(first_packet_len));
        let (client, capture) = (world.client(), world.net.capture());
        let tunnel = client.tunnel(server.record());
        tunnel.call("echo", "hello").await.unwrap();
        for _ in 0..8 {
            tunnel.rekey().await.unwrap();
        }
        client.rebind_to(world.net.bind(address(CAFE)));
        sleep(SECOND).await;

        let datagrams = capture.take();
        let mut seen = HashSet::new();
        let firsts: Vec<_> = datagrams
            .iter()
            .filter(|sent| seen.insert((tid(sent), nonce(sent) % 2)))
            .collect();
        assert_eq!(firsts.len(), 2 * 10);
        for pair in firsts.chunks(2) {
            assert_eq!(
                [look(pair[0]), look(pair[1])],
                [(first_packet_len, 0b10, 1), (128, 0b10, 0)]
            );
            assert!(is_real_share(share(pair[0]).unwrap()));
        }
        let distinct = |field: fn(&Datagram) -> Vec<u8>| {
            firsts
                .iter()
                .map(|first| field(first))
                .collect::<HashSet<_>>()
                .len()
        };
        assert_eq!(distinct(|first| share(first).unwrap().to_vec()), 20);
        assert_eq!(
            distinct(|first| first.payload[8..12].to_vec()),
            20,
            "a nonce went on counting"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_share_draws_the_same_answer_for_a_rekey_as_for_a_new_tunnel() {
    let world = World::new();
    let (server, client) = (world.server(), world.client());
    let open = client.tunnel(server.record());
    open.rekey().await.unwrap();
    sleep(SECOND).await;

    world.drop_from(CLIENT);
    let (capture, new) = (world.net.capture(), client.tunnel(server.record()));
    _ = tokio::time::timeout(RTT, async {
        tokio::join!(open.rekey(), new.call("echo", ""))
    })
    .await;
    let mut changed = capture.take();
    assert_eq!(changed.len(), 2);
    for datagram in &mut changed {
        datagram.source = address(CAFE);
        datagram.payload[47] ^= 0x80;
    }
    world.replay(&changed).await;
    let answers = capture
        .take()
        .into_iter()
        .filter(|answer| answer.destination == address(CAFE));
    assert_eq!(
        answers.map(|answer| look(&answer)).collect::<Vec<_>>(),
        [(17, 0b01, 0); 2]
    );
}

#[tokio::test(start_paused = true)]
async fn no_clear_field_links_the_addresses_of_a_moving_client() {
    let world = World::new();
    let (server, client, capture) = (world.server(), world.client(), world.net.capture());
    let tunnel = client.tunnel(server.record());
    let moves = async {
        // Before the first reply, in mid-transfer, and twice more before that rekey is answered.
        for (host, wait) in (1..).zip([10, 700, 20, 20, 600]) {
            sleep(wait * SECOND / 1000).await;
            client.rebind_to(world.net.bind(address(&format!("10.1.0.{host}:6000"))));
        }
    };
    let (reply, ()) = tokio::join!(tunnel.call("echo", pattern(600_000)), moves);
    assert_eq!(reply, Ok(pattern(600_000).into()));
    assert_eq!(world.requests().len(), 1);

    let datagrams = capture.take();
    let place = |sent: &Datagram| {
        if sent.source == address(SERVER) {
            sent.destination
        } else {
            sent.source
        }
    };
    let places: BTreeSet<_> = datagrams.iter().map(place).collect();
    assert_eq!(places.len(), 6);
    let mut all = HashSet::new();
    for here in places {
        let fields = datagrams
            .iter()
            .filter(|sent| place(sent) == here)
            .flat_map(|sent| {
                [
                    Some(tid(sent).to_be_bytes().to_vec()),
                    Some(sent.payload[8..12].to_vec()),
                    share(sent).map(<[u8]>::to_vec),
                ]
            });
        for field in fields.flatten().collect::<HashSet<_>>() {
            assert!(all.insert(field), "a field is seen at {here} and elsewhere");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_with_no_unlinkable_id_left_ends_the_tunnel() {
    let world = World::new();
    let (server, client) = (world.server(), world.client());
    let tunnel = client.tunnel(server.record());
    let mut connection = tunnel.open("echo");
    connection.accepted().await.unwrap();
    world.net.set_filter(|_| Verdict::Drop);
    for host in 1..=5 {
        client.rebind_to(world.net.bind(address(&format!("10.1.0.{host}:6000"))));
        sleep(RTT).await;
    }
    assert_eq!(
        connection.recv().await,
        Err(Error::OutcomeUnknown(Cause::MovedTooOften))
    );
    world.net.clear_filter();
    assert_eq!(tunnel.call("echo", "anew").await, Ok("anew".into()));
}

#[tokio::test(start_paused = true)]
async fn a_transfer_survives_nat_rebinding_in_either_direction() {
    let world = World::new();
    let tunnel = world.client().tunnel(world.server().record());
    let rebind = async {
        for port in 1..=6 {
            sleep(4 * RTT).await;
            world.net.rebind(
                address(CLIENT),
                address(&format!("10.2.0.{}:{port}", port / 2)),
            );
        }
    };
    let (reply, ()) = tokio::join!(tunnel.call("echo", pattern(1 << 20)), rebind);
    assert_eq!(reply, Ok(pattern(1 << 20).into()));
}

#[tokio::test(start_paused = true)]
async fn an_address_that_only_sends_gets_no_more_than_it_sent() {
    let world = World::new();
    let server = world.server();
    let large = |_| async { Ok(pattern(1 << 20)) };
    tokio::spawn(
        server
            .listen("large", minimalt::Policy::anonymous())
            .unwrap()
            .serve(large),
    );
    let client = world.client();
    // A new tunnel, and then one that was proven at another address.
    for (proven, victim) in [(false, "10.6.6.1:1"), (true, "10.6.6.2:1")] {
        let tunnel = client.tunnel(server.record());
        if proven {
            tunnel.call("echo", "").await.unwrap();
        }
        let call = async { assert!(tunnel.call("large", "").await.is_err()) };
        assert!(world.reflected_share(victim, call).await > 0.25);
    }
}
