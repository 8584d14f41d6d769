//! Real sockets and real threads.

use std::time::Duration;

use firstflight::{Client, Identity, KeyPolicy, Request, Server, Target};
use tokio::{io::AsyncWriteExt, net::UdpSocket, runtime::Builder, sync::mpsc, time::timeout};

const PATIENCE: Duration = Duration::from_secs(60);

async fn server() -> (Server, mpsc::UnboundedReceiver<Vec<u8>>) {
    let builder =
        Server::builder(Identity::from_seed(&[1; 32])).keys(KeyPolicy::fixed(200, 1e-7).unwrap());
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let (serving, (log, delivered)) = (server.clone(), mpsc::unbounded_channel());
    let handler = move |request: Request| {
        log.send(request.body.to_vec()).unwrap();
        async { Ok(request.body) }
    };
    tokio::spawn(async move { serving.serve(handler).await });
    (server, delivered)
}

/// The first datagram that a new client sends for `body`.
async fn first_datagram(server: &Server, body: &[u8]) -> Vec<u8> {
    let tap = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let target = Target::new(server.id(), tap.local_addr().unwrap());
    let client = Client::builder()
        .record(server.record().await)
        .timeout(PATIENCE)
        .build()
        .unwrap();
    let mut datagram = vec![0; 2000];
    let len = tokio::select! {
        result = client.call(&target, body) => panic!("nobody answered, yet {result:?}"),
        len = tap.recv(&mut datagram) => len.unwrap(),
    };
    datagram.truncate(len);
    datagram
}

async fn every_first_datagram_carries_its_request() {
    let (server, mut delivered) = server().await;
    let courier = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    for index in 0..100 {
        courier
            .send_to(
                &first_datagram(&server, &[index]).await,
                server.local_addr(),
            )
            .await
            .unwrap();
        assert_eq!(
            timeout(PATIENCE, delivered.recv()).await.unwrap().unwrap(),
            [index]
        );
    }
}

#[test]
fn the_request_is_in_the_first_datagram_on_one_thread() {
    Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(every_first_datagram_carries_its_request());
}

#[tokio::main]
#[test]
async fn the_request_is_in_the_first_datagram_from_tokio_main() {
    every_first_datagram_carries_its_request().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_request_is_in_the_first_datagram_from_a_spawned_task() {
    tokio::spawn(every_first_datagram_carries_its_request())
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_sent_from_many_threads_together_deliver_once() {
    let (server, mut delivered) = server().await;
    for index in 0..10 {
        let (datagram, barrier) = (
            first_datagram(&server, &[index]).await,
            std::sync::Barrier::new(8),
        );
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
                    barrier.wait();
                    socket.send_to(&datagram, server.local_addr()).unwrap();
                });
            }
        });
        assert_eq!(
            timeout(PATIENCE, delivered.recv()).await.unwrap().unwrap(),
            [index]
        );
    }
    Client::new()
        .unwrap()
        .call(&server.target(), "last")
        .await
        .unwrap();
    assert_eq!(delivered.recv().await.unwrap(), b"last");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_with_both_loopback_addresses_reaches_the_one_that_listens() {
    struct Both(u16);
    impl firstflight::Resolve for Both {
        fn resolve<'a>(&'a self, _: &'a Target) -> firstflight::Resolving<'a> {
            let at = |host| {
                firstflight::Candidate::new(format!("{host}:{}", self.0).parse().unwrap(), None)
            };
            Box::pin(async move { Ok(vec![at("[::1]"), at("127.0.0.1")]) })
        }
    }
    let (server, mut delivered) = server().await;
    let client = Client::builder()
        .resolver(Both(server.local_addr().port()))
        .record(server.record().await);
    let target = format!("{}@localhost:1", server.id()).parse().unwrap();
    let connection = client
        .timeout(PATIENCE)
        .build()
        .unwrap()
        .connect(&target)
        .await
        .unwrap();
    let (mut send, mut recv) = connection.open_bi().await.unwrap();
    send.write_all(b"once").await.unwrap();
    send.finish();
    assert_eq!(recv.read_all(10).await.unwrap(), "\0once");
    assert_eq!(
        (delivered.recv().await.unwrap(), delivered.is_empty()),
        (b"once".to_vec(), true)
    );
}
