//! The relay, between real loopback sockets.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use firstflight_testkit::{Link, Relay};

fn socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(20)))
        .unwrap();
    socket
}

#[test]
fn each_client_gets_its_own_replies_and_never_early() {
    let link = Link::new(Duration::from_millis(2));
    let server = socket();
    let relay = Relay::new(1, link, server.local_addr().unwrap()).unwrap();
    let clients = [socket(), socket(), socket()];
    let start = Instant::now();
    let mut buf = [0];
    for (n, client) in (0..).zip(&clients) {
        client.send_to(&[n], relay.address()).unwrap();
    }
    for _ in &clients {
        let (_, source) = server.recv_from(&mut buf).unwrap();
        server.send_to(&buf, source).unwrap();
    }
    for (n, client) in (0..).zip(&clients) {
        assert_eq!(client.recv_from(&mut buf).unwrap(), (1, relay.address()));
        assert_eq!(buf, [n]);
        assert!(start.elapsed() >= link.round_trip());
    }
}

#[test]
fn a_captured_datagram_is_replayed_from_the_same_port_past_a_dead_link() {
    let (server, client) = (socket(), socket());
    let relay = Relay::new(1, Link::default(), server.local_addr().unwrap()).unwrap();
    let capture = relay.capture();
    client.send_to(b"once", relay.address()).unwrap();
    let first = server.recv_from(&mut [0; 8]).unwrap();

    let datagram = capture.take().remove(0);
    assert_eq!(datagram.source, client.local_addr().unwrap());
    relay.set_link(Link::default().with_loss(1.0));
    client.send_to(b"is lost", relay.address()).unwrap();
    relay.inject(datagram);
    assert_eq!(server.recv_from(&mut [0; 8]).unwrap(), first);
}
