//! How quinn treats early data, on which the delivery rules are built.

use std::sync::Arc;

use firstflight_session::Limits;
use firstflight_testkit::{Link, PairError};
use quinn::{ConnectionError, Side, TransportConfig, TransportErrorCode, WriteError};

use super::spy::Spy;
use super::{DELAY, SERVER, Toy, endpoints, pair, round_trips, setup};

#[test]
fn an_early_request_takes_one_round_trip_unless_it_is_large_or_meets_a_retry() {
    for (len, retry, expected) in [(8000, false, 1), (14_000, false, 2), (10, true, 2)] {
        let mut pair = pair(setup(Toy::early()));
        pair.server.require_retry(retry);
        assert_eq!(round_trips(&mut pair, len), expected, "{len} bytes");
    }
}

#[test]
fn a_server_delivers_early_data_whenever_it_is_given_the_keys() {
    let (setup, _denies_acceptance) = Spy::on_server(setup(Toy::early()));
    assert_eq!(round_trips(&mut pair(setup), 10), 1);
}

#[test]
fn early_packets_are_dropped_while_a_split_hello_is_incomplete() {
    let mut pair = pair(setup(Toy {
        hello_padding: 1500,
        ..Toy::early()
    }));
    let capture = pair.capture();
    pair.set_link(Link::new(DELAY).with_loss(1.0));
    pair.start().unwrap();
    pair.client
        .connection()
        .datagrams()
        .send(vec![1; 1000].into(), true)
        .unwrap();
    pair.run_for(DELAY).unwrap();
    let [hello_start, hello_end, early] = <[_; 3]>::try_from(capture.take()).unwrap();

    for datagram in [hello_start, early.clone(), hello_end] {
        pair.inject(Side::Server, datagram.payload);
    }
    pair.step().unwrap();
    assert!(pair.server.connection().datagrams().recv().is_none());
    pair.inject(Side::Server, early.payload);
    pair.step().unwrap();
    assert!(pair.server.connection().datagrams().recv().is_some());
}

#[test]
fn limits_above_the_servers_real_ones_end_the_connection() {
    let mut generous = TransportConfig::default();
    generous.max_concurrent_bidi_streams(1000u32.into());
    let mut pair = pair(setup(Toy {
        early: Some(Limits::of(Arc::new(generous))),
        ..Toy::default()
    }));
    match pair.request(b"request", b"reply") {
        Err(PairError::Lost(Side::Client, ConnectionError::TransportError(error))) => {
            assert_eq!(error.code, TransportErrorCode::PROTOCOL_VIOLATION);
        }
        other => panic!("{other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_stream_is_not_resent_and_its_handle_can_end_the_stream_that_replaces_it() {
    let (_net, client, server) = endpoints(setup(Toy {
        rejects_early: true,
        ..Toy::early()
    }));
    let (outgoing, accepted) = client.connect(SERVER, "").unwrap().into_0rtt().unwrap();
    let mut stale = outgoing.open_uni().await.unwrap();
    stale.write_all(b"early").await.unwrap();
    let incoming = server.accept().await.unwrap().await.unwrap();
    assert!(!accepted.await);
    assert_eq!(
        stale.write_all(b"more").await,
        Err(WriteError::ZeroRttRejected)
    );

    let mut fresh = outgoing.open_uni().await.unwrap();
    assert_eq!(fresh.id(), stale.id());
    fresh.write_all(b"half").await.unwrap();
    stale.finish().unwrap();
    assert_eq!(
        incoming
            .accept_uni()
            .await
            .unwrap()
            .read_to_end(100)
            .await
            .unwrap(),
        b"half"
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_looks_complete_and_is_0rtt_means_accepted_while_handshaking() {
    let (_net, client, server) = endpoints(setup(Toy::early()));
    let (outgoing, _) = client.connect(SERVER, "").unwrap().into_0rtt().unwrap();
    for _ in 0..2 {
        outgoing
            .open_uni()
            .await
            .unwrap()
            .write_all(b"cancelled")
            .await
            .unwrap();
    }
    let (incoming, established) = server
        .accept()
        .await
        .unwrap()
        .accept()
        .unwrap()
        .into_0rtt()
        .unwrap();
    let mut first = incoming.accept_uni().await.unwrap();
    established.await;
    let second = incoming.accept_uni().await.unwrap();
    assert_eq!((first.is_0rtt(), second.is_0rtt()), (true, false));
    assert_eq!(first.read_to_end(100).await.unwrap(), b"cancelled");
}
