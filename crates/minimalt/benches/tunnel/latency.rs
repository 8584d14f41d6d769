//! How long a first reply takes beyond the link's own round trip, on real sockets and in wall time.
//!
//! The link is long enough for both sides to fall asleep, as they do between real packets.

use std::time::{Duration, Instant};

use firstflight_record::Identity;
use firstflight_testkit::{Link, Relay};
use minimalt::{Client, Destination, Policy, Server, Settings};
use tokio::{net::UdpSocket, time::sleep};

use crate::{
    sockets::{loopback, other_thread, this_thread},
    support::SERVICE,
};

const ONE_WAY: Duration = Duration::from_millis(4);
const REQUEST: [u8; 28] = [0x5a; 28];

async fn micros_beyond_round_trip(work: impl Future<Output = ()>) -> [f64; 1] {
    let start = Instant::now();
    work.await;
    let beyond = start.elapsed() - 2 * ONE_WAY;
    // Whatever follows the reply is over before the next contender starts.
    sleep(3 * ONE_WAY).await;
    [beyond.as_secs_f64() * 1e6]
}

pub(crate) fn echo() -> impl FnMut() -> [f64; 1] {
    let (background, runtime) = (other_thread(), this_thread());
    let server = background.block_on(UdpSocket::bind(loopback())).unwrap();
    let relay = Relay::new(1, Link::new(ONE_WAY), server.local_addr().unwrap()).unwrap();
    background.spawn(async move {
        while let Ok((_, client)) = server.recv_from(&mut [0; 64]).await {
            server.send_to(&REQUEST, client).await.unwrap();
        }
    });
    move || {
        let _running = &background;
        runtime.block_on(async {
            let socket = UdpSocket::bind(loopback()).await.unwrap();
            micros_beyond_round_trip(async {
                socket.send_to(&REQUEST, relay.address()).await.unwrap();
                socket.recv(&mut [0; 64]).await.unwrap();
            })
            .await
        })
    }
}

/// A call from a new client, which has the server's record.
pub(crate) fn first_call() -> impl FnMut() -> [f64; 1] {
    let (background, runtime) = (other_thread(), this_thread());
    let server = background.block_on(async {
        let server = Server::bind(Identity::generate(), loopback(), Settings::default()).unwrap();
        let listener = server.listen(SERVICE, Policy::anonymous()).unwrap();
        tokio::spawn(listener.serve(|request| async { Ok(request.body) }));
        server
    });
    let relay = Relay::new(1, Link::new(ONE_WAY), server.local_addr()).unwrap();
    move || {
        let _running = &background;
        runtime.block_on(async {
            let destination = Destination::from(server.record()).with_addresses([relay.address()]);
            let client = Client::bind(loopback(), Settings::default()).unwrap();
            let tunnel = client.tunnel(destination);
            let call = async { drop(tunnel.call(SERVICE, REQUEST).await.unwrap()) };
            let micros = micros_beyond_round_trip(call).await;
            client.close().await;
            micros
        })
    }
}
