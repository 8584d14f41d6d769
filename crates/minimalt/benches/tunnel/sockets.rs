//! Contenders on tokio and real loopback sockets. Their CPU time includes the kernel's.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use firstflight_record::Identity;
use firstflight_testkit::{
    Setup,
    bench::{self, thread_cpu_time},
    tls,
};
use minimalt::{Client, Policy, Server};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::{Builder, Runtime},
    task::JoinSet,
};

use crate::{
    BATCH, Users,
    support::{SERVICE, settings},
};

const BULK_LEN: usize = 32_000_000;
const BATCHES: usize = 4;

pub(crate) fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub(crate) fn this_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub(crate) fn other_thread() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("server");
    builder.enable_all().build().unwrap()
}

/// The CPU time of all other threads. Where the system does not say, it is the time on the wall.
fn other_threads_cpu_time() -> Duration {
    #[cfg(any(target_os = "linux", target_os = "macos", target_os = "freebsd"))]
    {
        let own = thread_cpu_time();
        let all = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        Duration::try_from(all).unwrap().saturating_sub(own)
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos", target_os = "freebsd")))]
    thread_cpu_time()
}

/// As in `protocol`. The client runs on this thread, and the server and its workers on others.
pub(crate) fn connections(many: bool, users: Users) -> impl FnMut() -> [f64; 1] {
    let background = other_thread();
    let server = background.block_on(async {
        let server = Server::bind(Identity::generate(), loopback(), settings()).unwrap();
        let mut listener = server.listen(SERVICE, Policy::anonymous()).unwrap();
        tokio::spawn(async move { while listener.accept().await.is_some() {} });
        server
    });
    let (runtime, returning) = (this_thread(), Identity::generate());
    let client = runtime.block_on(async { Client::bind(loopback(), settings()).unwrap() });
    let shared = client.tunnel(server.record());
    move || {
        let _running = &background;
        let before = other_threads_cpu_time();
        runtime.block_on(async {
            for _ in 0..BATCHES {
                let mut connections = JoinSet::new();
                for _ in 0..BATCH {
                    let tunnel = if many {
                        client.tunnel(server.record())
                    } else {
                        shared.clone()
                    };
                    let tunnel = users
                        .next(&returning)
                        .map_or(tunnel.clone(), |user| tunnel.as_user(&user));
                    connections
                        .spawn(async move { tunnel.open(SERVICE).accepted().await.unwrap() });
                }
                connections.join_all().await;
            }
            while server.tunnel_count() > 1 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
        [(BATCHES * BATCH) as f64 / (other_threads_cpu_time() - before).as_secs_f64()]
    }
}

/// Both ends of a transfer run on this thread.
fn transfers(runtime: Runtime, mut transfer: impl AsyncFnMut(&Bytes)) -> impl FnMut() -> [f64; 1] {
    let data = Bytes::from(vec![0x5a; BULK_LEN]);
    move || [BULK_LEN as f64 / bench::micros(|| runtime.block_on(transfer(&data)))]
}

pub(crate) fn bulk() -> impl FnMut() -> [f64; 1] {
    let runtime = this_thread();
    let (mut ours, mut theirs) = runtime.block_on(async {
        let server = Server::bind(Identity::generate(), loopback(), settings()).unwrap();
        let mut listener = server.listen(SERVICE, Policy::anonymous()).unwrap();
        let mut ours = Client::bind(loopback(), settings())
            .unwrap()
            .tunnel(server.record())
            .open(SERVICE);
        ours.accepted().await.unwrap();
        (ours, listener.accept().await.unwrap())
    });
    transfers(runtime, async move |data| {
        let read = async {
            let mut read = 0;
            while read < data.len() {
                read += theirs
                    .split()
                    .1
                    .recv_piece()
                    .await
                    .unwrap()
                    .unwrap()
                    .bytes
                    .len();
            }
        };
        tokio::join!(ours.write_all(data), read).0.unwrap();
    })
}

/// quinn gets its own calls that do not copy, and the same socket buffers.
pub(crate) fn bulk_over_quinn() -> impl FnMut() -> [f64; 1] {
    let (runtime, setup) = (this_thread(), tls::setup(tls::Mode::ServerOnly));
    let endpoint = |server| {
        let socket = std::net::UdpSocket::bind(loopback()).unwrap();
        socket2::SockRef::from(&socket)
            .set_recv_buffer_size(2 << 20)
            .unwrap();
        socket2::SockRef::from(&socket)
            .set_send_buffer_size(2 << 20)
            .unwrap();
        quinn::Endpoint::new(
            setup.endpoint.clone(),
            server,
            socket,
            Arc::new(quinn::TokioRuntime),
        )
        .unwrap()
    };
    let (mut ours, mut theirs) = runtime.block_on(async {
        let (client, server) = (endpoint(None), endpoint(Some(setup.server.clone())));
        let connecting = client.connect_with(
            setup.client.clone(),
            server.local_addr().unwrap(),
            Setup::SERVER_NAME,
        );
        let accepting = server.accept().await.unwrap().accept().unwrap();
        let (ours, theirs) = tokio::try_join!(connecting.unwrap(), accepting).unwrap();
        let mut stream = ours.open_uni().await.unwrap();
        stream.write_all(&[0]).await.unwrap();
        let mut accepted = theirs.accept_uni().await.unwrap();
        accepted.read_exact(&mut [0]).await.unwrap();
        (stream, accepted)
    });
    transfers(runtime, async move |data| {
        let read = async {
            let (mut read, mut chunks) = (0, [const { Bytes::new() }; 64]);
            while read < data.len() {
                let count = theirs.read_chunks(&mut chunks).await.unwrap().unwrap();
                read += chunks[..count].iter().map(Bytes::len).sum::<usize>();
            }
        };
        tokio::join!(ours.write_chunk(data.clone()), read)
            .0
            .unwrap();
    })
}

/// Loopback gives TCP segments of 64 KiB, which no real link does.
pub(crate) fn bulk_over_tcp() -> impl FnMut() -> [f64; 1] {
    let (runtime, mut buffer) = (this_thread(), vec![0; 1 << 18]);
    let (mut ours, mut theirs) = runtime.block_on(async {
        let listener = TcpListener::bind(loopback()).await.unwrap();
        (
            TcpStream::connect(listener.local_addr().unwrap())
                .await
                .unwrap(),
            listener.accept().await.unwrap().0,
        )
    });
    transfers(runtime, async move |data| {
        let read = async {
            let mut read = 0;
            while read < data.len() {
                read += theirs.read(&mut buffer).await.unwrap();
            }
        };
        tokio::join!(ours.write_all(data), read).0.unwrap();
    })
}
