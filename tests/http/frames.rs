//! Odd and bad frames, written by hand on a plain connection.

use std::time::Duration;

use firstflight::{Bytes, Cause, Connection, Error, Server};
use tokio::{io::AsyncWriteExt, time::sleep};

use crate::{
    requests::{Calls, serve},
    world::World,
};

/// A HEADERS frame for `POST https://a/collect`, in QPACK's static table and literals.
const HEADERS: &[u8] = b"\x01\x11\x00\x00\xd4\xd7\x50\x01a\x51\x08/collect";

async fn connect() -> (World, Server, Calls, Connection) {
    let world = World::new();
    let server = world.server(|server| server.http3()).await;
    let client = world.client().http3().build().unwrap();
    let (calls, connection) = (
        serve(&server),
        client.connect(&server.target()).await.unwrap(),
    );
    (world, server, calls, connection)
}

async fn exchange(connection: &Connection, frames: &[&[u8]]) -> Result<Bytes, Error> {
    let (mut send, mut recv) = connection.open_bi().await?;
    send.write_all(&frames.concat()).await.unwrap();
    send.finish();
    recv.read_all(1000).await
}

#[tokio::test(start_paused = true)]
async fn empty_and_unknown_frames_do_not_end_a_body() {
    let (_world, _server, _calls, connection) = connect().await;
    let response = exchange(
        &connection,
        &[
            b"\x21\x01?",
            HEADERS,
            b"\x00\x02ab\x00\x00\x21\x00\x00\x01c",
        ],
    )
    .await;
    assert!(response.unwrap().ends_with(b"\x00\x03abc"));
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_frame_is_a_connection_error() {
    let (_world, _server, _calls, connection) = connect().await;
    let error = exchange(&connection, &[HEADERS, b"\x00\x05ab"])
        .await
        .unwrap_err();
    assert!(error.to_string().contains("middle of a frame"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn endless_headers_are_stopped_at_once() {
    let (_world, _server, calls, connection) = connect().await;
    let (mut send, _recv) = connection.open_bi().await.unwrap();
    send.write_all(b"\x01\xbf\xff\xff\xff").await.unwrap();
    let error = send.write_all(&vec![0; 4 << 20]).await.unwrap_err();
    assert!(matches!(
        error.downcast(),
        Ok(Error::OutcomeUnknown(Cause::Stopped(0x107)))
    ));
    assert_eq!(calls.started(), 0);
    exchange(&connection, &[HEADERS]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn headers_that_never_end_time_out() {
    let (_world, _server, _calls, connection) = connect().await;
    let (mut send, mut recv) = connection.open_bi().await.unwrap();
    send.write_all(&HEADERS[..5]).await.unwrap();
    let response = tokio::time::timeout(Duration::from_secs(11), recv.read_all(1000)).await;
    assert!(matches!(
        response,
        Ok(Err(Error::OutcomeUnknown(Cause::Reset(_))))
    ));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_abandoned_requests_ends_the_connection() {
    let (_world, _server, _calls, connection) = connect().await;
    for _ in 0..5000 {
        drop(connection.open_bi().await);
    }
    sleep(Duration::from_secs(1)).await;
    assert!(matches!(
        connection.open_bi().await,
        Err(Error::NotDelivered(Cause::ShuttingDown))
    ));
}

#[tokio::test(start_paused = true)]
async fn a_connection_without_requests_is_closed() {
    let (_world, _server, _calls, connection) = connect().await;
    exchange(&connection, &[HEADERS]).await.unwrap();
    let closed = tokio::time::timeout(Duration::from_secs(61), connection.closed());
    assert!(matches!(closed.await, Ok(Cause::Idle)));
}
