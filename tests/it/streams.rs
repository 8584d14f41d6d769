//! Streams and datagrams that start before the verdict.

use firstflight::{Client, EarlyStatus, EarlyStatus::*, Handshake, Server};
use firstflight_testkit::Link;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::*;

/// A server, and a client whose early data it will treat this way.
async fn pair(world: &World, status: EarlyStatus) -> (Server, Client) {
    let server = world.listen(world.server()).await;
    let clock = firstflight_testkit::TestClock::new();
    if status == Resent {
        clock.set_wall(firstflight_testkit::TestClock::START + std::time::Duration::from_secs(600));
    }
    let client = world
        .client()
        .env(clock.env(99))
        .record(server.record().await)
        .build()
        .unwrap();
    (server, client)
}

fn pattern(stream: usize) -> Vec<u8> {
    (0..[0, 10, 5000, 200_000][stream % 4])
        .map(|index| ((index + stream) % 251) as u8)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn early_streams_arrive_once_whole_and_in_order_whatever_the_verdict() {
    const STREAMS: usize = 80;
    for status in [Accepted, Resent] {
        let world = World::new();
        let (server, client) = pair(&world, status).await;
        world.net.set_link(
            Link::new(ROUND_TRIP / 2)
                .with_loss(0.02)
                .with_reordering(0.1)
                .with_duplication(0.05),
        );
        let connection = client.connect(&world.target()).await.unwrap();
        let sending = async {
            let mut writers = tokio::task::JoinSet::new();
            for index in 0..STREAMS {
                let (mut send, mut recv) = connection.open_bi().await.unwrap();
                assert_eq!(send.id().index(), index as u64);
                writers.spawn(async move {
                    send.write_all(&pattern(index)).await.unwrap();
                    send.shutdown().await.unwrap();
                    assert_eq!(recv.read_u8().await.unwrap(), index as u8);
                });
                // Some are opened before the first packet, some around the verdict, and some after it.
                tokio::time::sleep(ROUND_TRIP / 40).await;
            }
            writers.join_all().await;
        };
        let receiving = async {
            let connection = server.accept().await.unwrap();
            for index in 0..STREAMS {
                let (mut send, mut recv) = connection.accept_bi().await.unwrap();
                assert_eq!(
                    recv.read_all(1 << 20).await.unwrap(),
                    pattern(index),
                    "stream {index}"
                );
                send.write_u8(index as u8).await.unwrap();
                send.finish();
            }
            tokio::time::timeout(10 * ROUND_TRIP, connection.accept_bi())
                .await
                .unwrap_err();
        };
        tokio::join!(sending, receiving);
        assert_eq!(connection.established().await.unwrap(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_finished_stream_outlives_its_handles_and_an_unfinished_one_is_reset() {
    for status in [Accepted, Resent] {
        let world = World::new();
        let (server, client) = pair(&world, status).await;
        let connection = client.connect(&world.target()).await.unwrap();
        for is_finished in [false, true] {
            let mut send = connection.open_uni().await.unwrap();
            send.write_all(&[7; 30_000]).await.unwrap();
            if is_finished {
                send.finish();
            }
        }
        drop((connection, client));
        let connection = server.accept().await.unwrap();
        let mut abandoned = connection.accept_uni().await.unwrap();
        for _ in 0..2 {
            abandoned.read_all(1 << 20).await.unwrap_err();
        }
        assert_eq!(
            connection
                .accept_uni()
                .await
                .unwrap()
                .read_all(1 << 20)
                .await
                .unwrap()
                .len(),
            30_000
        );
    }
}

#[tokio::test(start_paused = true)]
async fn early_datagrams_are_never_resent() {
    for (status, first) in [(Accepted, "early"), (Resent, "late")] {
        let world = World::new();
        let (server, client) = pair(&world, status).await;
        let connection = client.connect(&world.target()).await.unwrap();
        connection.send_datagram("early".into()).unwrap();
        connection.established().await.unwrap();
        connection.send_datagram("late".into()).unwrap();
        assert_eq!(
            server
                .accept()
                .await
                .unwrap()
                .read_datagram()
                .await
                .unwrap(),
            first
        );
    }
}

#[tokio::test(start_paused = true)]
async fn both_sides_agree_on_the_connection_for_every_handshake() {
    let world = World::new();
    let server = world.listen(world.server().alpns(["b", "a"])).await;
    for &handshake in Handshake::ALL {
        let client = world
            .client()
            .handshake(handshake)
            .alpns(["a", "b"])
            .record(server.record().await)
            .build()
            .unwrap();
        let dialled = client.connect(&world.target()).await.unwrap();
        // The server speaks first.
        let accepted = server.accept().await.unwrap();
        accepted.send_datagram("hello".into()).unwrap();
        assert_eq!(dialled.read_datagram().await.unwrap(), "hello");

        let mut keys = [[0; 32]; 2];
        for (connection, key) in [&dialled, &accepted].into_iter().zip(&mut keys) {
            assert_eq!(
                (connection.handshake(), connection.alpn().unwrap()),
                (handshake, b"b".to_vec())
            );
            assert_eq!(
                connection.ratchet().is_some(),
                matches!(handshake, Handshake::Bloom | Handshake::Noise)
            );
            connection
                .export_keying_material(key, b"label", b"")
                .await
                .unwrap();
        }
        assert!(keys[0] == keys[1] && keys[0] != [0; 32]);
        assert_eq!(
            (dialled.peer(), accepted.peer()),
            (Some(server.id()), Option::None)
        );
        assert_eq!(accepted.remote_address(), client.local_addr().ok());
    }
}
