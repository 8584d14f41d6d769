//! The in-memory network, as its sockets see it.

use std::net::SocketAddr;
use std::time::Duration;

use firstflight_testkit::{Link, Network, Verdict, recv_from, send_to};
use quinn::AsyncUdpSocket;
use tokio::time::timeout;

const DELAY: Duration = Duration::from_millis(10);

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

async fn next(socket: &dyn AsyncUdpSocket) -> Option<(Vec<u8>, SocketAddr)> {
    timeout(Duration::from_secs(1), recv_from(socket))
        .await
        .ok()
        .map(Result::unwrap)
}

#[tokio::test(start_paused = true)]
async fn an_address_is_free_once_its_socket_is_dropped() {
    let net = Network::new(1, Link::new(DELAY));
    let (server, client) = (net.bind(at("10.0.0.1:1")), net.bind(at("10.0.0.2:0")));
    assert!(net.try_bind(at("10.0.0.1:1")).is_err());
    drop(server);
    send_to(&*client, b"lost", at("10.0.0.1:1")).unwrap();
    assert_eq!(next(&*client).await, None);
    send_to(&*client, b"under way", at("10.0.0.1:1")).unwrap();
    assert_eq!(
        next(&*net.bind(at("10.0.0.1:1"))).await.unwrap().0,
        b"under way"
    );
}

#[tokio::test(start_paused = true)]
async fn a_dual_stack_socket_reaches_both_families_and_others_reach_one() {
    let net = Network::new(1, Link::new(DELAY));
    let (v4, v6) = (net.bind(at("0.0.0.0:1")), net.bind(at("[::1]:2")));
    let both = net.bind(at("[::]:3"));
    for (peer, address) in [(&v4, at("[::ffff:10.0.0.1]:1")), (&v6, at("[::1]:2"))] {
        send_to(&*both, b"ping", address).unwrap();
        let (_, source) = next(&**peer).await.unwrap();
        send_to(&**peer, b"pong", source).unwrap();
        assert_eq!(next(&*both).await.unwrap(), (b"pong".to_vec(), address));
    }
    send_to(&*v4, b"no route", at("[::1]:2")).unwrap();
    assert_eq!(next(&*v6).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_filter_drops_delays_and_redirects_and_a_capture_replays() {
    let net = Network::new(1, Link::new(DELAY));
    let [a, b, c] = ["10.0.0.1:1", "10.0.0.2:1", "10.0.0.3:1"].map(|address| net.bind(at(address)));
    let capture = net.capture();
    net.set_filter(|datagram| match datagram.payload[0] {
        0 => Verdict::Drop,
        1 => Verdict::Delay(DELAY),
        2 => Verdict::Redirect(at("10.0.0.3:1")),
        _ => Verdict::Pass,
    });
    (0..4).for_each(|n| send_to(&*a, &[n], at("10.0.0.2:1")).unwrap());
    assert_eq!(
        (next(&*b).await.unwrap().0, net.elapsed()),
        (vec![3], DELAY)
    );
    assert_eq!(
        (next(&*b).await.unwrap().0, net.elapsed()),
        (vec![1], 2 * DELAY)
    );
    assert_eq!(next(&*c).await.unwrap().0, [2]);
    assert_eq!(next(&*b).await, None);

    net.inject(capture.datagrams().remove(0));
    assert_eq!(next(&*b).await.unwrap(), (vec![0], at("10.0.0.1:1")));
    assert_eq!(capture.take().len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_rebound_socket_is_reached_at_its_new_address_alone() {
    let net = Network::new(1, Link::new(DELAY));
    let (server, client) = (net.bind(at("10.0.0.1:1")), net.bind(at("10.0.0.2:1")));
    net.rebind(at("10.0.0.2:1"), at("10.9.9.9:9"));
    send_to(&*client, b"ping", at("10.0.0.1:1")).unwrap();
    assert_eq!(next(&*server).await.unwrap().1, at("10.9.9.9:9"));
    send_to(&*server, b"old", at("10.0.0.2:1")).unwrap();
    send_to(&*server, b"new", at("10.9.9.9:9")).unwrap();
    assert_eq!(next(&*client).await.unwrap().0, b"new");
}

#[tokio::test(start_paused = true)]
async fn the_delivery_task_ends_with_the_network() {
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let net = Network::new(1, Link::default());
    tokio::time::sleep(DELAY).await;
    assert_eq!(tasks(), 1);
    drop(net);
    tokio::time::sleep(DELAY).await;
    assert_eq!(tasks(), 0);
}
