//! Real sockets on loopback, with batched sends and worker threads, and a socket that is stuck.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use minimalt::{Cause, Client, Destination, Policy, Server, Settings};
use quinn::{AsyncUdpSocket, UdpPoller, udp};

use crate::world::*;

fn echo_server(at: &str) -> Server {
    let server = Server::bind(identity(1), address(at), Settings::default()).unwrap();
    tokio::spawn(
        server
            .listen("echo", Policy::strangers())
            .unwrap()
            .serve(|request| async { Ok(request.body) }),
    );
    server
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tunnels_and_a_large_message_cross_a_move() {
    let (server, client) = (echo_server("127.0.0.1:0"), Client::new().unwrap());
    let mut calls = tokio::task::JoinSet::new();
    for n in 0..40 {
        let tunnel = client.tunnel(server.record()).as_user(&identity(n));
        let request = pattern(if n == 0 { 4 << 20 } else { n.into() });
        calls.spawn(async move { tunnel.call("echo", &request).await == Ok(request.into()) });
    }
    assert!(calls.join_next().await.unwrap().unwrap());
    client.rebind_at(address("127.0.0.1:0")).unwrap();
    assert!(calls.join_all().await.into_iter().all(|intact| intact));

    client.close().await;
    server.shutdown().await;
    Server::bind(identity(1), server.local_addr(), Settings::default())
        .expect("the address is free again");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_wildcard_server_answers_from_the_address_that_was_called() {
    let server = echo_server("0.0.0.0:0");
    assert!(server.record().addresses().is_empty());
    let called = SocketAddr::from(([127, 0, 0, 5], server.local_addr().port()));
    // A connected socket takes datagrams from that address alone.
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(called).unwrap();
    let socket = quinn::Runtime::wrap_udp_socket(&quinn::TokioRuntime, socket).unwrap();
    let tunnel = Client::with_socket(socket, Settings::default())
        .unwrap()
        .tunnel(Destination::new(server.id(), called));
    assert_eq!(
        tunnel.as_user(&identity(2)).call("echo", "hello").await,
        Ok("hello".into())
    );
}

/// A socket that never has room, as on an interface that has hung.
#[derive(Debug)]
struct Stuck;

impl UdpPoller for Stuck {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Pending
    }
}

impl AsyncUdpSocket for Stuck {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Self)
    }

    fn try_send(&self, _: &udp::Transmit<'_>) -> io::Result<()> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn poll_recv(
        &self,
        _: &mut Context<'_>,
        _: &mut [IoSliceMut<'_>],
        _: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        Poll::Pending
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(address(CLIENT))
    }
}

#[tokio::test(start_paused = true)]
async fn a_socket_that_never_has_room_hangs_neither_a_call_nor_a_close() {
    let world = World::new();
    let client = Client::with_socket(Arc::new(Stuck), world.settings()).unwrap();
    let tunnel = client.tunnel(world.server().record());
    let call_and_close = async {
        let outcome = tunnel.call("echo", "hello").await;
        client.close().await;
        outcome
    };
    let outcome = tokio::time::timeout(11 * SECOND, call_and_close).await;
    assert_eq!(
        outcome.unwrap().unwrap_err().cause(),
        Some(&Cause::NoAnswer)
    );
}
