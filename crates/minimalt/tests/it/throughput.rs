//! Congestion control, measured in virtual time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use firstflight_testkit::{Link, Network, Setup, tls};
use minimalt::{Policy, Server, Tunnel};
use tokio::{io::AsyncWriteExt, time::sleep};

use crate::world::*;

const ONE_WAY: Duration = Duration::from_millis(25);

/// Counts the bytes that have arrived.
#[derive(Clone, Default)]
struct Meter(Arc<AtomicUsize>);

impl Meter {
    fn take(&self) -> f64 {
        self.0.swap(0, Ordering::Relaxed) as f64
    }
}

/// Sends without end to a new service.
fn upload(server: &Server, tunnel: &Tunnel, service: &str) -> Meter {
    let (mut listener, meter) = (
        server.listen(service, Policy::anonymous()).unwrap(),
        Meter::default(),
    );
    let (mut connection, count) = (tunnel.open(service), meter.clone());
    tokio::spawn(async move { while connection.write_all(&[0; 1 << 14]).await.is_ok() {} });
    tokio::spawn(async move {
        let (_sender, mut receiver) = listener.accept().await.unwrap().into_split();
        while let Ok(Some(piece)) = receiver.recv_piece().await {
            count.0.fetch_add(piece.bytes.len(), Ordering::Relaxed);
        }
    });
    meter
}

/// The same with quinn, whose default controller is CUBIC too.
async fn upload_with_quinn(net: &Network) -> Meter {
    let (setup, meter) = (tls::setup(tls::Mode::ServerOnly), Meter::default());
    let server = net.endpoint(
        address("10.0.0.3:443"),
        setup.endpoint.clone(),
        Some(setup.server),
    );
    let client = net.endpoint(address("10.0.0.4:443"), setup.endpoint, None);
    let count = meter.clone();
    tokio::spawn(async move {
        let mut stream = server
            .accept()
            .await
            .unwrap()
            .await
            .unwrap()
            .accept_uni()
            .await
            .unwrap();
        while let Ok(Some(chunk)) = stream.read_chunk(usize::MAX, true).await {
            count.0.fetch_add(chunk.bytes.len(), Ordering::Relaxed);
        }
    });
    let connecting = client
        .connect_with(setup.client, address("10.0.0.3:443"), Setup::SERVER_NAME)
        .unwrap();
    let mut stream = connecting.await.unwrap().open_uni().await.unwrap();
    tokio::spawn(async move { while stream.write_all(&[0; 1 << 14]).await.is_ok() {} });
    meter
}

#[tokio::test(start_paused = true)]
async fn two_tunnels_share_a_bottleneck_about_evenly() {
    let world = World::on(
        1,
        Link::new(ONE_WAY)
            .with_rate(4_000_000, 30_000)
            .with_jitter(SECOND / 500),
    );
    let (server, client) = (world.server(), world.client());
    let first = upload(&server, &client.tunnel(server.record()), "first");
    sleep(3 * SECOND).await;
    let second = upload(&server, &client.tunnel(server.record()), "second");
    sleep(7 * SECOND).await;
    _ = (first.take(), second.take());
    sleep(30 * SECOND).await;

    let (first, second) = (first.take(), second.take());
    println!("shares: {first} and {second} bytes");
    assert!(
        (0.42..0.58).contains(&(first / (first + second))),
        "{first} against {second}"
    );
    assert!(
        first + second > 0.9 * 30.0 * 500_000.0,
        "the link was not kept full: {}",
        first + second
    );
}

#[tokio::test(start_paused = true)]
async fn at_one_percent_loss_goodput_matches_quinns() {
    let world = World::on(1, Link::new(ONE_WAY).with_loss(0.01));
    let server = world.server();
    let ours = upload(&server, &world.client().tunnel(server.record()), "sink");
    let quinns = upload_with_quinn(&world.net).await;
    // Slow start lasts until the first loss, which is a matter of luck.
    sleep(5 * SECOND).await;
    _ = (ours.take(), quinns.take());
    sleep(90 * SECOND).await;

    let (ours, quinns) = (ours.take(), quinns.take());
    println!("goodput: {:.2} times quinn's", ours / quinns);
    assert!(
        ours >= 0.9 * quinns && quinns > 1e7,
        "{ours} against {quinns}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_wait_for_a_bulk_transfer_in_the_same_tunnel() {
    let world = World::on(1, Link::new(RTT / 2).with_rate(8_000_000, 50_000));
    let server = world.server();
    let tunnel = world.client().tunnel(server.record());
    upload(&server, &tunnel, "sink");
    sleep(3 * SECOND).await;
    for _ in 0..5 {
        let (reply, round_trips) = timed(tunnel.call("echo", "quick")).await;
        assert!(reply.is_ok() && round_trips < 5.0, "{round_trips}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_mtu_is_found_and_given_up_when_the_path_shrinks() {
    let link = Link::new(ONE_WAY).with_rate(4_000_000, 30_000);
    let world = World::on(1, link);
    let server = world.server();
    let tunnel = world.client().tunnel(server.record());
    let meter = upload(&server, &tunnel, "sink");
    for (path, found) in [(1500, 1452), (1400, 1372), (1200, 1200)] {
        world.net.set_link(link.with_mtu(path));
        sleep(4 * SECOND).await;
        meter.take();
        sleep(SECOND).await;
        assert_eq!(tunnel.stats().unwrap().mtu, found);
        assert!(meter.take() > 100_000.0);
    }
}
