//! Times a first contact across an emulated 100 ms link, beside quinn with rustls. Then replays the
//! first flight, and counts what reaches the application.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use firstflight::{Client, Identity, Server, Target};
use firstflight_testkit::{
    Datagram, Link, Relay,
    tls::{self, Mode},
};
use quinn::Endpoint;

const ROUND_TRIP: Duration = Duration::from_millis(100);
const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
const REQUEST: &[u8] = b"pay 10 coins to account 1234";
const CLIENTS: usize = 5;
const REPLAYS: u16 = 20;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Server::builder(Identity::generate()).bind(LOOPBACK).await?;
    let deliveries = Arc::new(AtomicUsize::new(0));
    tokio::spawn(count_and_echo(server.clone(), deliveries.clone()));
    let relay = Relay::new(1, Link::new(ROUND_TRIP / 2), server.local_addr())?;
    let capture = relay.capture();
    let target = Target::new(server.id(), relay.address());

    let tls = tls::setup(Mode::ServerOnly);
    let tls_server = Endpoint::server(tls.server.clone(), LOOPBACK)?;
    let tls_relay = Relay::new(2, Link::new(ROUND_TRIP / 2), tls_server.local_addr()?)?;
    tokio::spawn(tls_echo(tls_server));

    println!(
        "Time to the reply for a new client, across a {ROUND_TRIP:?} round trip (median of {CLIENTS}):\n"
    );
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..CLIENTS {
        // All that this client knows is the server's public record, as DNS would give it.
        let client = Client::builder().record(server.record().await).build()?;
        let start = Instant::now();
        ensure!(client.call(&target, REQUEST).await? == REQUEST);
        ours.push(start.elapsed());
        client.close().await;

        let client = Endpoint::client(LOOPBACK)?;
        let start = Instant::now();
        let connection = client
            .connect_with(tls.client.clone(), tls_relay.address(), &tls.server_name)?
            .await?;
        let (mut send, mut recv) = connection.open_bi().await?;
        send.write_all(REQUEST).await?;
        send.finish()?;
        ensure!(recv.read_to_end(REQUEST.len()).await? == REQUEST);
        theirs.push(start.elapsed());
    }
    report("firstflight", ours);
    report("quinn with rustls", theirs);

    let first = capture
        .datagrams()
        .into_iter()
        .next()
        .context("nothing was captured")?;
    let before = deliveries.load(Ordering::SeqCst);
    println!(
        "\nThe first client's request was in its first packet, of {} bytes.",
        first.payload.len()
    );
    // Until the server has forgotten the connection, QUIC alone would drop the copies.
    tokio::time::sleep(15 * ROUND_TRIP).await;
    capture.take();
    for _ in 0..REPLAYS {
        relay.inject(Datagram::new(
            first.source,
            first.destination,
            first.payload.clone(),
        ));
    }
    tokio::time::sleep(5 * ROUND_TRIP).await;
    ensure!(
        capture
            .take()
            .iter()
            .any(|datagram| datagram.destination == first.source),
        "the replay never arrived"
    );
    let replayed = deliveries.load(Ordering::SeqCst) - before;
    println!("Replaying that packet {REPLAYS} times delivered {replayed} requests.");
    ensure!(
        replayed == 0 && before == CLIENTS,
        "a request was not delivered exactly once"
    );
    Ok(())
}

fn report(name: &str, mut times: Vec<Duration>) {
    times.sort();
    let median = times[times.len() / 2];
    let (milliseconds, round_trips) = (
        median.as_secs_f64() * 1000.0,
        median.div_duration_f64(ROUND_TRIP),
    );
    println!("  {name:<18} {milliseconds:6.1} ms   {round_trips:.2} round trips");
}

async fn count_and_echo(server: Server, deliveries: Arc<AtomicUsize>) {
    let handler = move |request: firstflight::Request| {
        deliveries.fetch_add(1, Ordering::SeqCst);
        async { Ok(request.body) }
    };
    server.serve(handler).await;
}

async fn tls_echo(endpoint: Endpoint) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(async {
            let connection = incoming.await?;
            let (mut send, mut recv) = connection.accept_bi().await?;
            send.write_all(&recv.read_to_end(REQUEST.len()).await?)
                .await?;
            send.finish()?;
            connection.closed().await;
            anyhow::Ok(())
        });
    }
}
