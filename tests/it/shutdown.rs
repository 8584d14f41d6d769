//! A graceful stop.

use firstflight::{Cause, Error, Request};
use tokio::time::Instant;

use crate::{assert_fails, world::*};

#[tokio::test(start_paused = true)]
async fn requests_in_progress_finish_and_later_ones_are_known_not_to_have_run() {
    let world = World::new();
    let server = world.listen(world.server()).await;
    let [busy, open, new] = [(); 3].map(|()| world.client().build().unwrap());
    new.add_record(server.record().await);
    let slow = |request: Request| async move {
        assert_ne!(request.body, "late");
        pause(3).await;
        Ok(request.body)
    };
    let clients = async {
        world.call(&open, "early").await.unwrap();
        let stop = async {
            pause(1).await;
            let (_, on_open, on_busy, on_new) = tokio::join!(
                server.shutdown(),
                world.call(&open, "late"),
                world.call(&busy, "late"),
                world.call(&new, "late")
            );
            for result in [on_open, on_busy, on_new] {
                assert_fails!(result, Error::NotDelivered(Cause::ShuttingDown));
            }
        };
        let (finished, _) = tokio::join!(world.call(&busy, "in progress"), stop);
        finished.unwrap();
    };
    tokio::join!(server.serve(slow), clients);
}

#[tokio::test(start_paused = true)]
async fn an_idle_server_stops_at_once_and_tells_its_clients() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let connection = world
        .client()
        .build()
        .unwrap()
        .connect(&world.target())
        .await
        .unwrap();
    pause(1).await;
    let start = Instant::now();
    node.server.shutdown().await;
    assert!(matches!(connection.closed().await, Cause::ShuttingDown));
    assert!(round_trips(start) <= 3);
    assert!(node.server.accept().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_crosses_a_shutdown_moves_to_another_node() {
    const OTHER: &str = "192.0.2.2:4433";
    let world = World::new();
    let (leaving, _staying) = (
        world.start(world.server()).await,
        world.start_at(OTHER, world.server()).await,
    );
    let client = world
        .client()
        .resolver(Addresses(vec![(SERVER, None), (OTHER, None)]))
        .build()
        .unwrap();
    let target = world.named_target();
    client.call(&target, "first").await.unwrap();
    pause(1).await;
    let (result, ()) = tokio::join!(client.call(&target, "second"), leaving.server.shutdown());
    assert_eq!(result.unwrap(), "second");
    assert_eq!(world.delivered(), ["first", "second"]);
}
