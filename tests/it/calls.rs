//! `call` and `serve`.

use std::time::Duration;

use firstflight::{Cause, EarlyStatus::*, Error, Request};
use tokio::runtime::Handle;

use crate::{assert_fails, world::*};

#[tokio::test(start_paused = true)]
async fn a_handlers_failure_reaches_its_caller_alone() {
    let world = World::new();
    let server = world
        .listen(world.server().timeout(Duration::from_secs(2)))
        .await;
    let handler = |request: Request| async move {
        match &request.body[..] {
            b"error" => return Err("no\nsuch key".into()),
            b"panic" => panic!("on purpose"),
            b"hang" => std::future::pending().await,
            _ => pause(1).await,
        }
        Ok(request.body)
    };
    tokio::spawn(async move { server.serve(handler).await });
    let (client, target) = (world.client().build().unwrap(), world.target());
    let call = |body| client.request(&target, body).idempotent().send();
    let (error, panic, hang, fine) =
        tokio::join!(call("error"), call("panic"), call("hang"), call("fine"));
    assert_fails!(error, Error::Failed(text) if text == "no\\nsuch key");
    assert_fails!(panic, Error::Failed(text) if text == "the handler panicked");
    assert_fails!(hang, Error::Failed(text) if text == "the handler timed out");
    assert_eq!(fine.unwrap().body, "fine");
}

#[tokio::test(start_paused = true)]
async fn calls_share_a_first_flight_and_then_the_connection() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let client = world.client_with(node.server.record().await);
    let (a, b) = tokio::join!(world.call(&client, "a"), world.call(&client, ""));
    assert_eq!([a.unwrap(), b.unwrap()], [(1, Accepted); 2]);
    assert_eq!(world.call(&client, "c").await.unwrap(), (1, None));
    assert!(!world.last().0);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_does_not_look_complete() {
    let world = World::new();
    let node = world.start(world.server()).await;
    for wait in [10, 150, 350] {
        let client = world.client_with(node.server.record().await);
        let call = world.call(&client, vec![1; 4 << 20]);
        tokio::time::timeout(Duration::from_millis(wait), call)
            .await
            .unwrap_err();
        pause(12).await;
    }
    assert_eq!(world.delivered().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_restart_resets_open_connections_at_once() {
    let world = World::new();
    let state = tempfile::tempdir().unwrap();
    let node = world.start(world.server().state_dir(state.path())).await;
    let [strict, lax] = [(); 2].map(|()| world.client().build().unwrap());
    for client in [&strict, &lax] {
        world.call(client, "before").await.unwrap();
    }
    pause(1).await;
    world.kill(node).await;
    let _node = world.start(world.server().state_dir(state.path())).await;
    pause(1).await;

    let start = tokio::time::Instant::now();
    assert_fails!(
        world.call(&strict, "in doubt").await,
        Error::OutcomeUnknown(Cause::Restarted)
    );
    assert_eq!(round_trips(start), 1);
    lax.request(&world.target(), "idempotent")
        .idempotent()
        .send()
        .await
        .unwrap();
    world.call(&strict, "after").await.unwrap();
    assert_eq!(world.delivered()[2..], ["idempotent", "after"]);
}

#[tokio::test(start_paused = true)]
async fn a_transfer_survives_a_rebind() {
    let world = World::new();
    let _node = world.start(world.server()).await;
    let client = world.client().build().unwrap();
    let rebind = async {
        tokio::time::sleep(4 * ROUND_TRIP).await;
        client
            .rebind_to(world.net.bind(address("203.0.113.7:0")))
            .unwrap();
    };
    let body: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251) as u8).collect();
    let (result, ()) = tokio::join!(world.call(&client, body), rebind);
    assert!(result.unwrap().0 > 4);
}

#[tokio::test(start_paused = true)]
async fn dropping_futures_and_handles_leaks_no_task() {
    let world = World::new();
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    let node = world.start(world.server()).await;
    let record = node.server.record().await;
    for wait in [0, 10, 60, 120, 500] {
        let (client, target) = (world.client_with(record.clone()), world.target());
        drop(
            tokio::time::timeout(Duration::from_millis(wait), client.call(&target, "hello")).await,
        );
        let connection = client.connect(&target).await.unwrap();
        let (mut send, _recv) = connection.open_bi().await.unwrap();
        send.finish();
    }
    assert!(tasks() > before);
    world.kill(node).await;
    pause(60).await;
    assert_eq!(tasks(), before);
}
