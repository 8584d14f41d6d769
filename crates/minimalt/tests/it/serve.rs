//! What slow callers can hold of a service, and for how long.

use std::sync::Arc;

use minimalt::{Cause, Connection, Error, Policy, Refusal, Server};
use tokio::{io::AsyncWriteExt, sync::Semaphore, task::JoinSet, time::sleep};

use crate::world::*;

const BUSY: Error = Error::NotDelivered(Cause::Refused(Refusal::Busy));
/// Within this many round trips, a slow caller has made way and another has been served.
const SOON: f64 = 70.0;

fn server(world: &World, handlers: usize) -> Server {
    world.server_with(world.settings().with_max_requests(handlers))
}

/// Sends `len` bytes of a request, and then one each second for as long as it can.
async fn drip(mut connection: Connection, len: usize) -> Error {
    connection.write_all(&pattern(len)).await.unwrap();
    while connection.write_all(&[0]).await.is_ok() {
        sleep(SECOND).await;
    }
    connection.recv().await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn callers_that_never_finish_their_requests_do_not_hold_up_others() {
    let world = World::new();
    let server = world.server_with(world.settings().with_max_connections(2000));
    let tunnel = world.client().tunnel(server.record());
    let mut stalled: Vec<_> = (0..1100).map(|_| tunnel.open("echo")).collect();
    for connection in &mut stalled {
        connection.write_all(b"unfinished").await.unwrap();
    }
    sleep(SECOND / 2).await;
    assert_eq!(
        timed(tunnel.call("echo", "quick")).await,
        (Ok("quick".into()), 1.0)
    );
    sleep(61 * SECOND).await;
    assert_eq!(timed(stalled[0].recv()).await, (Err(BUSY), 0.0));
    assert_eq!(world.requests(), ["quick"]);
}

#[tokio::test(start_paused = true)]
async fn callers_that_never_read_their_replies_make_way() {
    let world = World::new();
    let server = server(&world, 2);
    let large = server.listen("large", Policy::anonymous()).unwrap();
    tokio::spawn(large.serve(|_| async { Ok(pattern(100_000)) }));
    let tunnel = world.client().tunnel(server.record());
    let mut unread = [tunnel.open("large"), tunnel.open("large")];
    for connection in &mut unread {
        connection.send("").await.unwrap();
    }
    sleep(SECOND).await;

    let (reply, round_trips) = timed(tunnel.call("large", "")).await;
    assert!(reply.is_ok() && round_trips < SOON, "{round_trips}");
    let [first, second] = &mut unread;
    let cut_short = Err(Error::OutcomeUnknown(Cause::Closed));
    assert!([first.recv().await, second.recv().await].contains(&cut_short));
}

#[tokio::test(start_paused = true)]
async fn callers_that_drip_their_requests_make_way_but_only_when_another_waits() {
    // With one handler there is one place for a large call, and 64 for calls of any size.
    for (callers, len) in [(1, 40_000), (64, 1)] {
        let world = World::new();
        let (server, client) = (server(&world, 1), world.client());
        let (tunnel, mut dripping) = (client.tunnel(server.record()), JoinSet::new());
        for _ in 0..callers {
            dripping.spawn(drip(tunnel.open("echo"), len));
        }
        sleep(100 * SECOND).await;
        assert!(dripping.try_join_next().is_none());

        let call = client.tunnel(server.record());
        let call = tokio::time::timeout(100 * SECOND, call.call("echo", pattern(2 * len)));
        let (reply, round_trips) = timed(call).await;
        assert!(
            matches!(reply, Ok(Ok(_))) && round_trips < 15.0,
            "{round_trips}"
        );
        assert_eq!(dripping.join_next().await.unwrap().unwrap(), BUSY);
    }
}

#[tokio::test(start_paused = true)]
async fn one_tunnel_cannot_take_every_place_for_a_large_call() {
    let world = World::new();
    let (server, client) = (server(&world, 4), world.client());
    let (tunnel, mut dripping) = (client.tunnel(server.record()), JoinSet::new());
    for _ in 0..12 {
        dripping.spawn(drip(tunnel.open("echo"), 40_000));
    }
    sleep(2 * SECOND).await;
    let other = client.tunnel(server.record());
    let (reply, round_trips) = timed(other.call("echo", pattern(60_000))).await;
    assert!(reply.is_ok() && round_trips < 15.0, "{round_trips}");
}

#[tokio::test(start_paused = true)]
async fn a_window_widens_only_for_a_call_that_has_a_place() {
    let world = World::new();
    let (server, client) = (server(&world, 1), world.client());
    let (gate, mut callers) = (Arc::new(Semaphore::new(0)), JoinSet::new());
    let (listener, held) = (server.listen("held", Policy::anonymous()), gate.clone());
    tokio::spawn(listener.unwrap().serve(move |_| {
        let held = held.clone();
        async move { Ok(held.acquire().await.map(|_| "done")?) }
    }));
    let open = || client.tunnel(server.record()).open("held");
    let mut first = open();
    first.send(pattern(200_000)).await.unwrap();

    // Whole pieces, tiny ones, and the most that stays under half a window before a whole one.
    for start in [vec![], vec![1; 1000], vec![16_320, 16_319]] {
        let mut connection = open();
        callers.spawn(async move {
            for len in start {
                connection.write_all(&pattern(len)).await.unwrap();
            }
            connection.send(pattern(100_000)).await
        });
    }
    sleep(20 * SECOND).await;
    assert!(callers.try_join_next().is_none());
    gate.add_permits(1);
    assert_eq!(callers.join_all().await, [Ok(()), Ok(()), Ok(())]);
}
