//! A server that has more first contacts than it can open.

use std::sync::{Arc, Mutex};

use firstflight::{Admission, EarlyStatus::*, Job, Priority, Workers};

use crate::world::*;

/// Runs jobs at once until it is stalled, and then keeps them.
#[derive(Clone, Default)]
struct Stalling(Arc<Mutex<Option<Vec<Job>>>>);

impl std::fmt::Debug for Stalling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stalling")
    }
}

impl Workers for Stalling {
    fn spawn(&self, _: Priority, job: Job) {
        match &mut *self.0.lock().unwrap() {
            Some(jobs) => jobs.push(job),
            Option::None => job(),
        }
    }

    fn parallelism(&self) -> usize {
        1
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_behind_declines_and_holds_up_nobody_else() {
    let world = World::new();
    let (pool, mut admission) = (Stalling::default(), Admission::default());
    admission.backlog_per_thread = 4;
    let node = world
        .start(world.server().workers(pool.clone()).admission(admission))
        .await;
    let record = node.server.record().await;
    let clients = [(); 5].map(|()| world.client_with(record.clone()));
    world.call(&clients[0], "established").await.unwrap();

    *pool.0.lock().unwrap() = Some(Vec::new());
    let meanwhile = async {
        tokio::time::sleep(ROUND_TRIP).await;
        assert_eq!(world.call(&clients[0], "ping").await.unwrap(), (1, None));
        assert_eq!(
            world.call(&clients[3], "declined").await.unwrap(),
            (2, Resent)
        );
        let jobs = pool.0.lock().unwrap().take().unwrap();
        assert_eq!(jobs.len(), 2);
        jobs.into_iter().for_each(|job| job());
    };
    let (first, second, ()) = tokio::join!(
        world.call(&clients[1], "a"),
        world.call(&clients[2], "b"),
        meanwhile
    );
    assert_eq!((first.unwrap().1, second.unwrap().1), (Accepted, Accepted));
    assert_eq!(
        world.call(&clients[4], "recovered").await.unwrap(),
        (1, Accepted)
    );
    assert_eq!(world.delivered().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn past_their_rate_unvalidated_offers_get_a_retry_before_anything_is_punctured() {
    let world = World::new();
    let mut admission = Admission::default();
    admission.unvalidated_rate_per_prefix = 2;
    let node = world.start(world.server().admission(admission)).await;
    let record = node.server.record().await;
    let [a, b, c] = [(); 3].map(|()| world.client_with(record.clone()));
    let (a, b, c) = tokio::join!(
        world.call(&a, "a"),
        world.call(&b, "b"),
        world.call(&c, "c")
    );
    let mut results = [a, b, c].map(Result::unwrap);
    results.sort_by_key(|&(round_trips, _)| round_trips);
    // An offer that was punctured before its Retry could not be accepted after it.
    assert_eq!(results, [(1, Accepted), (1, Accepted), (2, Accepted)]);
    assert_eq!(world.delivered().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn many_connections_from_one_socket_keep_their_own_offers_through_retries() {
    let world = World::new();
    let mut admission = Admission::default();
    admission.unvalidated_rate = 0;
    let node = world.start(world.server().admission(admission)).await;
    let client = world.client_with(node.server.record().await);
    let mut connections = Vec::new();
    for _ in 0..8 {
        connections.push(client.connect(&world.target()).await.unwrap());
    }
    for connection in connections {
        assert_eq!(connection.established().await.unwrap(), Accepted);
    }
}
