//! Input past each limit gets a quick refusal that names its cause, and costs little memory.

use std::{future::ready, net::SocketAddr, time::Duration};

use firstflight::{Bytes, Cause, EarlyStatus, Error, Handshake, Target};
use firstflight_testkit::Verdict;
use tokio::{
    io::AsyncWriteExt,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    addresses::Fixed,
    memory::Meter,
    rig::{ROUND_TRIP, Rig, SECOND, is_retry, within},
};

const LIMIT: usize = 20_000;
const MIB: isize = 1 << 20;

fn zeros(len: usize) -> Bytes {
    vec![0; len].into()
}

#[tokio::test(start_paused = true)]
async fn a_request_over_the_clients_limit_is_never_sent() {
    let rig = Rig::new();
    let (client, target) = (rig.client(Handshake::Bloom).build().unwrap(), rig.target());
    let (request, capture) = (zeros((16 << 20) + 1), rig.net.capture());
    let meter = Meter::start();
    let result = within(0, client.call(&target, &request)).await;
    assert!(matches!(result, Err(Error::NotDelivered(Cause::TooLarge(n))) if n == 16 << 20));
    assert!(capture.take().is_empty());
    meter.assert_peak_under(MIB);
}

#[tokio::test(start_paused = true)]
async fn a_request_over_the_servers_limit_is_refused_before_it_is_all_sent() {
    let rig = Rig::new();
    let node = rig.echo(rig.server().max_message_size(LIMIT)).await;
    let (target, huge) = (rig.target(), zeros(16 << 20));
    for &handshake in Handshake::ALL {
        let client = rig.client_of(&node, handshake);
        for request in [huge.clone(), huge.slice(..=LIMIT)] {
            let meter = Meter::start();
            let result = within(4, client.request(&target, request).send()).await;
            assert!(
                matches!(result, Err(Error::NotDelivered(Cause::TooLarge(LIMIT)))),
                "{handshake}: {result:?}"
            );
            meter.assert_peak_under(MIB);
        }
        rig.call_once(&client, LIMIT).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_over_either_sides_limit_is_an_error() {
    let rig = Rig::new();
    let huge = zeros(16 << 20);
    let reply = move |len: Bytes| {
        ready(huge.slice(..str::from_utf8(&len).unwrap().parse::<usize>().unwrap()))
    };
    let _node = rig
        .serve(rig.server().max_message_size(8 << 20), reply)
        .await;
    let client = rig.client(Handshake::Bloom).max_message_size(LIMIT);
    let (client, target) = (client.build().unwrap(), rig.target());
    let ask = async |len: usize| within(4, client.call(&target, len.to_string())).await;

    let meter = Meter::start();
    assert_eq!(ask(LIMIT).await.unwrap().len(), LIMIT);
    for len in [LIMIT + 1, 8 << 20] {
        let result = ask(len).await;
        assert!(matches!(
            result,
            Err(Error::OutcomeUnknown(Cause::TooLarge(LIMIT)))
        ));
    }
    let error = ask((8 << 20) + 1).await.unwrap_err().to_string();
    assert!(error.contains("over the limit of 8388608 bytes"), "{error}");
    meter.assert_peak_under(MIB);
}

#[tokio::test(start_paused = true)]
async fn a_datagram_that_fits_no_packet_is_refused() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    for &handshake in Handshake::ALL {
        let connection = rig.client_of(&node, handshake).connect(&rig.target()).await;
        let connection = connection.unwrap();
        let limit = connection.max_datagram_size().unwrap();
        let result = connection.send_datagram(zeros(limit + 1));
        assert!(matches!(result, Err(Error::NotDelivered(Cause::TooLarge(n))) if n == limit));
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_past_the_limit_is_told_that_the_server_is_busy() {
    let rig = Rig::new();
    let node = rig.echo(rig.server().max_connections(1)).await;
    let first = rig.client_of(&node, Handshake::Bloom);
    rig.call_once(&first, 10).await;
    for &handshake in Handshake::ALL {
        let (client, meter) = (rig.client(handshake).build().unwrap(), Meter::start());
        let result = within(1, client.call(&rig.target(), "more")).await;
        assert!(
            matches!(result, Err(Error::NotDelivered(Cause::Busy))),
            "{handshake}: {result:?}"
        );
        meter.assert_peak_under(MIB);
    }
    first.close().await;
    sleep(ROUND_TRIP).await;
    rig.call_once(&rig.client_of(&node, Handshake::Bloom), 10)
        .await;
}

#[tokio::test(start_paused = true)]
async fn requests_past_the_limit_wait_their_turn_until_their_time_is_up() {
    let rig = Rig::new();
    let server = rig.server().max_requests(2).timeout(SECOND);
    let node = rig.serve(server, |_| std::future::pending()).await;
    let (client, meter) = (rig.client_of(&node, Handshake::Bloom), Meter::start());
    let mut calls = JoinSet::new();
    for _ in 0..20 {
        let (client, target) = (client.clone(), rig.target());
        calls.spawn(async move { client.call(&target, "").await.unwrap_err() });
    }
    let errors = within(12, calls.join_all()).await;
    let count = |text| errors.iter().filter(|e| e.to_string() == text).count();
    assert_eq!(count("the service failed: the handler timed out"), 2);
    assert_eq!(count("not delivered: the server is too busy"), 18);
    assert_eq!(rig.delivered().len(), 2);
    meter.assert_peak_under(MIB);
}

#[tokio::test(start_paused = true)]
async fn a_handlers_long_error_is_cut() {
    let rig = Rig::new();
    let mut node = rig.listen(rig.server()).await;
    let server = node.server.clone();
    let handler = async |_| Err::<Bytes, _>("x".repeat(100_000).into());
    node.tasks.spawn(async move { server.serve(handler).await });
    let client = rig.client_of(&node, Handshake::Bloom);
    let result = within(1, client.call(&rig.target(), "")).await;
    assert!(matches!(result, Err(Error::Failed(text)) if text.len() == 1024));
}

#[tokio::test(start_paused = true)]
async fn streams_and_bytes_past_the_early_limits_wait_for_the_verdict() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    let client = rig.client_of(&node, Handshake::Bloom);
    let connection = client.connect(&rig.target()).await.unwrap();
    let (huge, mut streams) = (zeros(16 << 20), Vec::new());
    let meter = Meter::start();
    while let Ok(send) = timeout(Duration::ZERO, connection.open_uni()).await {
        streams.push(send.unwrap());
    }
    assert_eq!(streams.len(), 64);
    assert_eq!(streams[0].write(&huge).await.unwrap(), 64 << 10);
    assert!(
        timeout(Duration::ZERO, streams[1].write(&huge))
            .await
            .is_err()
    );
    meter.assert_peak_under(MIB);

    within(1, connection.open_uni()).await.unwrap();
    assert!(within(0, streams[1].write(&huge)).await.unwrap() > 0);
}

#[tokio::test(start_paused = true)]
async fn too_many_alpn_protocols_are_refused_by_name() {
    let rig = Rig::new();
    let _node = rig.echo(rig.server()).await;
    let many = (0..33).map(|n| n.to_string()).collect::<Vec<_>>();
    for alpns in [many, vec!["x".repeat(256)], vec![String::new()]] {
        for &handshake in Handshake::ALL {
            let error = rig.client(handshake).alpns(&alpns).build().unwrap_err();
            assert!(error.to_string().contains("ALPN"), "{handshake}: {error}");
        }
        let socket = rig.net.bind(([10, 0, 0, 2], 0).into());
        let server = firstflight::Server::builder(rig.identity.clone()).alpns(&alpns);
        let error = within(0, server.listen(socket)).await.unwrap_err();
        assert!(error.to_string().contains("ALPN"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn more_addresses_than_a_record_holds_stop_the_server_from_starting() {
    let rig = Rig::new();
    let advertise =
        |server: firstflight::ServerBuilder, host| server.advertise(([10, 0, 0, host], 1).into());
    let server = (0..17).fold(rig.server(), advertise);
    let result = within(0, server.listen(rig.net.bind(rig.address))).await;
    let error = result.unwrap_err().to_string();
    assert!(error.contains("addresses"), "{error}");
    rig.listen((0..16).fold(rig.server(), advertise)).await;
}

#[tokio::test(start_paused = true)]
async fn a_name_with_endless_dead_addresses_costs_sixteen_tries_and_the_time_limit() {
    let rig = Rig::new();
    let addresses = (1..=1000).map(|port| SocketAddr::from(([10, 0, 0, 9], port)));
    let client = rig
        .client(Handshake::Bloom)
        .resolver(Fixed(addresses.collect(), None));
    let client = client.build().unwrap();
    let target: Target = format!("{}@dead.test:1", rig.identity.id())
        .parse()
        .unwrap();
    let (capture, meter) = (rig.net.capture(), Meter::start());
    let result = within(100, client.call(&target, "")).await;
    assert!(matches!(result, Err(Error::NotDelivered(Cause::TimedOut))));
    let ports = capture.take().into_iter().map(|d| d.destination.port());
    assert_eq!(ports.max(), Some(16));
    meter.assert_peak_under(2 * MIB);
}

/// The hellos are long, so this also sends a hello of two datagrams through a Retry.
#[tokio::test(start_paused = true)]
async fn half_open_handshakes_are_bounded_and_keep_nobody_out() {
    let rig = Rig::new();
    let alpns: Vec<_> = (b'a'..b'g').map(|letter| vec![letter; 250]).collect();
    let node = rig.echo(rig.server().alpns(&alpns[..1])).await;

    rig.net.set_filter(|_| Verdict::Drop);
    let (capture, mut attempts) = (rig.net.capture(), JoinSet::new());
    let silent = rig
        .client(Handshake::Bloom)
        .alpns(&alpns[..1])
        .build()
        .unwrap();
    for _ in 0..700 {
        let (client, target) = (silent.clone(), rig.target());
        attempts.spawn(async move { client.connect(&target).await });
    }
    sleep(ROUND_TRIP).await;
    let hellos = capture.take();
    drop((attempts, silent));
    sleep(40 * SECOND).await;
    rig.net.clear_filter();
    capture.take();

    let meter = Meter::start();
    hellos
        .iter()
        .for_each(|hello| rig.net.inject(hello.clone()));
    sleep(ROUND_TRIP).await;
    let retries = || capture.take().iter().filter(|d| is_retry(d)).count();
    assert_eq!(retries(), 700 - 512);
    for &handshake in Handshake::ALL {
        let client = rig
            .client(handshake)
            .alpns(&alpns)
            .record(node.record.clone());
        let early = within(3, rig.call_once(&client.build().unwrap(), 10)).await;
        assert_eq!(
            early == EarlyStatus::Accepted,
            handshake == Handshake::Bloom
        );
        assert!(retries() > 0, "{handshake}");
    }
    drop(capture);
    meter.assert_peak_under(32 * MIB);
    sleep(20 * SECOND).await;
    meter.assert_now_under(3 * MIB);
}
