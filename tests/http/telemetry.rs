//! Metrics, spans, key logs and qlog.

use std::{sync::Arc, time::Duration};

use firstflight::{Admission, AllowList, Handshake, Identity, Request, Server};
use tokio::time::sleep;

use crate::{
    recorders::{Keys, Metrics, log, start_log},
    world::{ROUND_TRIP, World},
};

/// Echoes a request, or fails with it if it starts with `!`.
fn echo(server: &Server) {
    let server = server.clone();
    let handler = |request: Request| async move {
        tracing::info!("handling");
        match request.body.starts_with(b"!") {
            true => Err(String::from_utf8_lossy(&request.body).into()),
            false => Ok(request.body),
        }
    };
    tokio::spawn(async move { server.serve(handler).await });
}

#[tokio::test(start_paused = true)]
async fn handshakes_offers_and_requests_are_counted() {
    let metrics = Metrics::default();
    let _guard = metrics::set_default_local_recorder(&metrics);
    firstflight::telemetry::describe();
    let world = World::new();
    let server = world.server(|server| server.max_message_size(100)).await;
    let (target, record) = (server.target(), server.record().await);
    echo(&server);

    let client = world.client().record(record.clone()).build().unwrap();
    client.call(&target, "a").await.unwrap();
    client.call(&target, "!").await.unwrap_err();
    client.call(&target, [0; 101]).await.unwrap_err();
    assert_eq!(metrics.level("connections"), 1.0);

    let wrong_clock = firstflight_testkit::TestClock::new();
    wrong_clock.set_wall(firstflight_testkit::TestClock::START + Duration::from_secs(600));
    let late = world.client().record(record).env(wrong_clock.env(99));
    late.build().unwrap().call(&target, "a").await.unwrap();
    let tls = world.client().handshake(Handshake::Tls).build().unwrap();
    tls.call(&target, "a").await.unwrap();

    for (series, expected) in [
        (
            "handshakes_total side=client handshake=bloom result=ok early=accepted",
            1,
        ),
        (
            "handshakes_total side=client handshake=bloom result=ok early=resent",
            1,
        ),
        (
            "handshakes_total side=client handshake=tls result=ok early=none",
            1,
        ),
        (
            "handshakes_total side=server handshake=bloom result=ok early=accepted",
            1,
        ),
        (
            "handshakes_total side=server handshake=bloom result=ok early=none",
            1,
        ),
        (
            "handshakes_total side=server handshake=tls result=ok early=none",
            1,
        ),
        ("offers_total kind=first_contact verdict=accepted", 1),
        ("offers_total kind=first_contact verdict=declined", 1),
        ("requests_total side=server outcome=done", 3),
        ("requests_total side=server outcome=failed", 1),
        ("requests_total side=server outcome=too_large", 1),
        ("requests_total side=client outcome=done", 3),
        ("requests_total side=client outcome=failed", 1),
        ("requests_total side=client outcome=not_delivered", 1),
    ] {
        assert_eq!(metrics.count(series), expected, "{series}");
    }

    sleep(Duration::from_secs(60)).await;
    assert_eq!(metrics.level("connections"), 0.0);
    assert_eq!(metrics.level("pool_depth"), 0.0);
    assert_eq!(metrics.level("keys"), 1.0);
    assert!((58.0..62.0).contains(&metrics.level("key_age_seconds")));
    assert!((1e-6..0.1).contains(&metrics.level("filter_fill_ratio")));
    let described = metrics.described.lock().unwrap();
    for series in metrics.series() {
        assert!(
            described.iter().any(|name| series.starts_with(name)),
            "{series}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn retries_refusals_and_ratchet_steps_are_counted() {
    let metrics = Metrics::default();
    let _guard = metrics::set_default_local_recorder(&metrics);
    let (world, friend) = (World::new(), Identity::generate());
    let mut admission = Admission::default();
    admission.unvalidated_rate = 0;
    let allowed = AllowList::from_iter([friend.id()]);
    let server = world
        .server(|server| server.admission(admission).allow(allowed))
        .await;
    let (target, record) = (server.target(), server.record().await);
    echo(&server);

    let stranger = world.client().build().unwrap();
    stranger.call(&target, "a").await.unwrap_err();
    assert_eq!(metrics.count("refusals_total reason=unauthorized"), 1);

    let client = world
        .client()
        .identity(friend)
        .record(record)
        .build()
        .unwrap();
    let connection = client.connect(&target).await.unwrap();
    connection.established().await.unwrap();
    assert_eq!(metrics.count("retries_total reason=first_contacts"), 1);

    connection.ratchet().unwrap().step();
    for _ in 0..4 {
        connection.send_datagram("a".into()).unwrap();
        sleep(ROUND_TRIP).await;
    }
    assert_eq!(connection.ratchet().unwrap().epoch(), 1);
    assert_eq!(metrics.count("ratchet_steps_total"), 2, "one for each side");

    client.call(&target, "a").await.unwrap();
    tokio::spawn(async move { server.shutdown().await });
    let call = client.request(&target, "a").idempotent();
    call.send().await.unwrap_err();
    assert!(metrics.count("call_retries_total cause=shutting_down") >= 1);
}

#[tokio::test(start_paused = true)]
async fn a_handler_logs_inside_a_span_that_names_the_client() {
    start_log();
    let (world, identity) = (World::new(), Identity::generate());
    let server = world.server(|server| server).await;
    echo(&server);
    let client = world.client().identity(identity.clone()).build().unwrap();
    client.call(&server.target(), "a").await.unwrap();

    let (id, target, remote) = (identity.id(), server.target(), client.local_addr().unwrap());
    for start in [
        format!("request remote={remote} peer={id} handshake=\"bloom\" stream=0: message=handling"),
        format!("accept remote={remote}: message=connected"),
        format!("call target={target}/connect target={target}: message=connected"),
    ] {
        assert!(
            log().iter().any(|line| line.starts_with(&start)),
            "{start} in {:#?}",
            log()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn text_from_a_peer_is_escaped_in_logs_and_is_never_a_label() {
    const NASTY: &str = "!NASTY\n\u{1b}[2J\u{202e}\u{2028}";
    start_log();
    let metrics = Metrics::default();
    let _guard = metrics::set_default_local_recorder(&metrics);
    let world = World::new();
    let server = world.server(|server| server).await;
    let target = server.target();

    // As a reason for closing, as an application protocol, and as a handler's error.
    let client = world.client().build().unwrap();
    let (call, ()) = tokio::join!(client.call(&target, "a"), async {
        let connection = server.accept().await.unwrap();
        let _request = connection.accept_bi().await.unwrap();
        connection.close(7, NASTY.as_bytes());
    });
    call.unwrap_err();
    echo(&server);
    for &handshake in Handshake::ALL {
        let client = world.client().handshake(handshake).alpns([NASTY]);
        client
            .build()
            .unwrap()
            .call(&target, "a")
            .await
            .unwrap_err();
    }
    client.call(&target, NASTY).await.unwrap_err();
    sleep(ROUND_TRIP).await;

    let log = log();
    assert!(
        log.iter().filter(|line| line.contains("NASTY")).count() >= 2,
        "{log:#?}"
    );
    for line in log {
        assert!(line.chars().all(|c| matches!(c, ' '..='~')), "{line:?}");
    }
    assert_eq!(
        metrics
            .count("handshakes_total side=client handshake=bloom result=unknown_alpn early=none"),
        1
    );
    for series in metrics.series() {
        assert!(
            series
                .chars()
                .all(|c| matches!(c, 'a'..='z' | '_' | ' ' | '=')),
            "{series:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn both_sides_log_the_same_keys_for_every_handshake() {
    let (world, theirs) = (World::new(), Arc::new(Keys::default()));
    let server = world.server(|server| server.key_log(theirs.clone())).await;
    echo(&server);
    for &handshake in Handshake::ALL {
        let ours = Arc::new(Keys::default());
        let client = world
            .client()
            .handshake(handshake)
            .record(server.record().await);
        let client = client.key_log(ours.clone()).build().unwrap();
        client.call(&server.target(), "a").await.unwrap();

        let ours = ours.0.lock().unwrap();
        let has = |label| ours.keys().any(|(logged, _)| logged == label);
        assert!(
            has("CLIENT_TRAFFIC_SECRET_0") && has("SERVER_TRAFFIC_SECRET_0"),
            "{handshake}"
        );
        assert_eq!(
            has("CLIENT_EARLY_TRAFFIC_SECRET"),
            handshake == Handshake::Bloom
        );
        assert_eq!(
            *ours,
            std::mem::take(&mut *theirs.0.lock().unwrap()),
            "{handshake}"
        );
    }
}

#[cfg(feature = "qlog")]
#[tokio::test(start_paused = true)]
async fn qlog_traces_the_packets_of_both_sides() {
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let world = World::new();
    let server = world
        .server(|server| server.qlog(files[0].reopen().unwrap()))
        .await;
    echo(&server);
    let client = world
        .client()
        .qlog(files[1].reopen().unwrap())
        .transport(|transport| *transport = Default::default());
    client
        .build()
        .unwrap()
        .call(&server.target(), "a")
        .await
        .unwrap();
    for file in files {
        let trace = std::fs::read_to_string(file).unwrap();
        assert!(
            trace.contains("packet_sent") && trace.contains("packet_received"),
            "{trace}"
        );
    }
}
