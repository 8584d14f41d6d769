//! First flights that also use ML-KEM. What a thief of some keys can read is tested in `bloom-quic`.

use std::time::Duration;

use firstflight::{Admission, Cause, Client, EarlyStatus::*, Error, Record, session::ErrorKind};
use firstflight_testkit::Verdict;

use crate::{assert_fails, tickets::Counting, world::*};

fn client(world: &World, record: Record) -> Client {
    world
        .client()
        .post_quantum(true)
        .record(record)
        .build()
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_reply_takes_one_round_trip_in_every_order_of_the_hello() {
    let world = World::new();
    let node = world.start(world.server().post_quantum(true)).await;
    let record = node.server.record().await;
    let capture = world.net.capture();
    for delays in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        let client = client(&world, record.clone());
        let (from, mut delays) = (client.local_addr().unwrap(), delays.into_iter());
        world.net.set_filter(move |datagram| {
            match (datagram.source == from).then(|| delays.next()).flatten() {
                Some(delay) => Verdict::Delay(Duration::from_millis(2 * delay)),
                Option::None => Verdict::Pass,
            }
        });
        let start = world.net.elapsed();
        assert_eq!(world.call(&client, "hello").await.unwrap(), (1, Accepted));
        let flight = capture
            .take()
            .into_iter()
            .filter(|datagram| datagram.source == from && datagram.time == start);
        assert_eq!(flight.count(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_costs_one_round_trip_and_no_more() {
    let world = World::new();
    let mut admission = Admission::default();
    admission.unvalidated_rate = 0;
    let node = world
        .start(world.server().post_quantum(true).admission(admission))
        .await;
    assert_eq!(
        world
            .call(&client(&world, node.server.record().await), "hello")
            .await
            .unwrap(),
        (2, Accepted)
    );
    assert_eq!(world.delivered(), ["hello"]);
}

#[tokio::test(start_paused = true)]
async fn classical_clients_are_served_as_fast_as_before() {
    let world = World::new();
    let node = world.start(world.server().post_quantum(true)).await;
    assert_eq!(
        world
            .call(&world.client_with(node.server.record().await), "a")
            .await
            .unwrap(),
        (1, Accepted)
    );
    assert_eq!(
        world
            .call(&world.client().build().unwrap(), "b")
            .await
            .unwrap(),
        (2, None)
    );
}

#[tokio::test(start_paused = true)]
async fn an_older_classical_record_is_not_offered_to_and_tickets_follow() {
    let world = World::new();
    let classical = world.start(world.server()).await;
    let old = classical.server.record().await;
    world.kill(classical).await;
    let _node = world.start(world.server().post_quantum(true)).await;
    let jobs = Counting::default();
    let client = world
        .client()
        .post_quantum(true)
        .workers(jobs.clone())
        .record(old)
        .build()
        .unwrap();
    assert_eq!(world.call(&client, "first").await.unwrap(), (2, None));
    idle().await;
    assert_eq!(world.call(&client, "second").await.unwrap(), (1, Accepted));
    assert_eq!(jobs.0.load(std::sync::atomic::Ordering::SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn a_server_without_it_is_an_error_that_says_so() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let result = world
        .call(&client(&world, node.server.record().await), "secret")
        .await;
    assert_fails!(result, Error::NotDelivered(Cause::Handshake(e)) if e.kind() == ErrorKind::Unsupported && e.detail().contains("post-quantum"));
    assert_eq!(world.delivered().len(), 0);
}
