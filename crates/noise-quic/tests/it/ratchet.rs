//! The ratchet under real quinn connections.

use std::time::Duration;

use firstflight_testkit::{Link, Network, Pair, Peer, Setup, TestClock};
use noise_quic::{ClientConfig, Negotiated, RatchetPolicy, ServerConfig};
use quinn::{Dir, Side, StreamId, TransportConfig};

use crate::{DELAY, key, negotiated};

fn setup(policy: RatchetPolicy, clock: &TestClock) -> Setup {
    let client = ClientConfig::for_keys([key(1).public_key()])
        .with_ratchet(policy)
        .with_env(clock.env(1));
    Setup::new(
        client,
        ServerConfig::from_key(key(1))
            .with_ratchet(policy)
            .with_env(clock.env(2)),
    )
}

/// One side's endless stream of 8-byte counters, and its check of the other's.
#[derive(Default)]
struct Counter {
    sending: Option<StreamId>,
    sent: u64,
    received: u64,
}

impl Counter {
    fn turn(&mut self, peer: &mut Peer) {
        let connection = peer.connection();
        let stream = *self
            .sending
            .get_or_insert_with(|| connection.streams().open(Dir::Uni).unwrap());
        assert_eq!(
            connection
                .send_stream(stream)
                .write(&self.sent.to_be_bytes()),
            Ok(8)
        );
        self.sent += 1;

        let mut stream = connection.recv_stream(StreamId::new(!stream.initiator(), Dir::Uni, 0));
        let Ok(mut chunks) = stream.read(true) else {
            return;
        };
        while let Ok(Some(chunk)) = chunks.next(usize::MAX) {
            for &byte in &chunk.bytes {
                assert_eq!(
                    byte,
                    (self.received / 8).to_be_bytes()[self.received as usize % 8]
                );
                self.received += 1;
            }
        }
    }
}

#[test]
fn a_hundred_thousand_steps_under_loss_reordering_and_forced_key_updates_change_no_byte() {
    let setup = setup(RatchetPolicy::default().with_packets(0), &TestClock::new());
    let link = Link::new(DELAY)
        .with_loss(0.05)
        .with_reordering(0.05)
        .with_duplication(0.01)
        .with_corruption(0.01);
    let mut pair = Pair::new(1, link, setup);
    pair.connect().unwrap();
    let ratchets =
        [Side::Client, Side::Server].map(|side| negotiated(pair.peer(side)).ratchet.unwrap());

    let mut counters = <[Counter; 2]>::default();
    while ratchets[0].epoch() < 100_000 {
        for (side, counter) in [Side::Client, Side::Server].into_iter().zip(&mut counters) {
            counter.turn(pair.peer(side));
            pair.peer(side).connection().force_key_update();
        }
        pair.run_for(DELAY).unwrap();
        assert!(ratchets[0].epoch().abs_diff(ratchets[1].epoch()) <= 1);
    }
    for (ours, theirs) in [(0, 1), (1, 0)] {
        assert!(
            counters[ours].received / 8 + 100 > counters[theirs].sent,
            "a stream has fallen behind"
        );
    }
}

#[test]
fn volume_alone_steps_a_transfer() {
    let policy = RatchetPolicy::default().with_packets(100);
    let mut pair = Pair::new(
        1,
        Link::new(DELAY).with_rate(10_000_000, 20_000),
        setup(policy, &TestClock::new()),
    );
    pair.connect().unwrap();
    pair.transfer(&vec![1; 1_400_000].into()).unwrap();
    let epoch = negotiated(&mut pair.server).ratchet.unwrap().epoch();
    assert!(
        (5..=10).contains(&epoch),
        "{epoch} steps in a thousand packets"
    );
}

#[tokio::test(start_paused = true)]
async fn keep_alives_carry_a_step_every_two_minutes_on_demand_and_after_a_sleep() {
    let (clock, mut transport) = (TestClock::new(), TransportConfig::default());
    transport.keep_alive_interval(Some(Duration::from_secs(1)));
    let setup = setup(RatchetPolicy::default(), &clock).with_transport(transport);
    let net = Network::new(1, Link::new(DELAY));
    let address = "10.0.0.1:4433".parse().unwrap();
    let server = net.endpoint(address, setup.endpoint.clone(), Some(setup.server));
    let client = net.endpoint("10.0.0.2:0".parse().unwrap(), setup.endpoint, None);
    let connecting = client.connect_with(setup.client, address, "").unwrap();
    let (outgoing, incoming) =
        tokio::join!(connecting, async { server.accept().await.unwrap().await });
    let ends = [outgoing.unwrap(), incoming.unwrap()];
    let ratchets = ends
        .each_ref()
        .map(|end| Negotiated::of(end).unwrap().ratchet.unwrap());
    let epochs_after = async |seconds| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        ratchets.each_ref().map(|ratchet| ratchet.epoch())
    };

    assert_eq!(epochs_after(115).await, [0, 0]);
    assert_eq!(epochs_after(10).await, [1, 1]);
    assert_eq!(epochs_after(250).await, [3, 3]);
    assert_eq!(ratchets[1].step(), 4);
    assert_eq!(epochs_after(5).await, [4, 4]);
    clock.suspend(Duration::from_secs(3600));
    assert_eq!(epochs_after(5).await, [5, 5]);
}
