//! An emulated network with a server on it that logs what it is asked.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use firstflight_record::{Credential, Identity};
use firstflight_session::delivery::NodeId;
use firstflight_testkit::{Datagram, Link, Network, TestClock, Verdict};
use minimalt::{Client, Policy, Server, Settings};
use tokio::time::{Instant, sleep};

pub(crate) const RTT: Duration = Duration::from_millis(100);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const SERVER: &str = "10.0.0.1:4434";
pub(crate) const CLIENT: &str = "10.0.0.2:5000";
pub(crate) const NODE: NodeId = NodeId([7; 16]);

pub(crate) fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub(crate) fn identity(byte: u8) -> Identity {
    Identity::from_seed(&[byte; 32])
}

pub(crate) struct World {
    pub(crate) net: Network,
    pub(crate) clock: TestClock,
    log: Arc<Mutex<Vec<Bytes>>>,
    seed: AtomicU64,
}

impl World {
    pub(crate) fn new() -> Self {
        Self::on(1, Link::new(RTT / 2))
    }

    pub(crate) fn on(seed: u64, link: Link) -> Self {
        Self {
            net: Network::new(seed, link),
            clock: TestClock::new(),
            log: Arc::default(),
            seed: AtomicU64::new(seed << 16),
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        self.seeded(Settings::default())
    }

    pub(crate) fn seeded(&self, settings: Settings) -> Settings {
        settings.with_env(self.clock.env(self.seed.fetch_add(1, Ordering::Relaxed)))
    }

    /// A server with identity 1 at [`SERVER`].
    pub(crate) fn server(&self) -> Server {
        self.server_with(self.settings())
    }

    pub(crate) fn server_with(&self, settings: Settings) -> Server {
        self.server_at(SERVER, identity(1).into(), settings)
    }

    /// A server whose service `echo` logs each request.
    pub(crate) fn server_at(&self, at: &str, credential: Credential, settings: Settings) -> Server {
        let server = Server::with_socket(credential, self.net.bind(address(at)), settings).unwrap();
        let log = self.log.clone();
        tokio::spawn(
            server
                .listen("echo", Policy::anonymous())
                .unwrap()
                .serve(move |request| {
                    log.lock().unwrap().push(request.body.clone());
                    async { Ok(request.body) }
                }),
        );
        server
    }

    pub(crate) fn client(&self) -> Client {
        self.client_with(self.settings())
    }

    pub(crate) fn client_with(&self, settings: Settings) -> Client {
        Client::with_socket(self.net.bind(address(CLIENT)), settings).unwrap()
    }

    /// Every request that an `echo` service has run.
    pub(crate) fn requests(&self) -> Vec<Bytes> {
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn drop_from(&self, source: &str) {
        let source = address(source);
        self.net.set_filter(move |datagram| {
            if datagram.source == source {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
    }

    /// Runs `work` while everything from [`CLIENT`] arrives in `victim`'s name, and checks that the
    /// victim is never sent more than the client has sent. Returns the ratio of the two.
    pub(crate) async fn reflected_share(
        &self,
        victim: &str,
        work: impl Future<Output = ()>,
    ) -> f64 {
        let (capture, net, victim) = (self.net.capture(), self.net.clone(), address(victim));
        self.net.set_filter(move |datagram| {
            if datagram.source != address(CLIENT) {
                return Verdict::Pass;
            }
            // A duplicate must pay for nothing.
            let forged = Datagram::new(victim, datagram.destination, &datagram.payload[..]);
            (0..3).for_each(|_| net.inject(forged.clone()));
            Verdict::Drop
        });
        work.await;
        self.net.clear_filter();

        let (mut sent, mut received) = (0, 0);
        for datagram in capture.take() {
            if datagram.source == address(CLIENT) {
                sent += datagram.payload.len();
            } else if datagram.destination == victim {
                received += datagram.payload.len();
            }
            assert!(received <= sent, "{received} bytes for {sent}");
        }
        received as f64 / sent as f64
    }

    /// Delivers the datagrams again, and waits for whatever follows.
    pub(crate) async fn replay(&self, datagrams: &[Datagram]) {
        assert!(!datagrams.is_empty());
        datagrams
            .iter()
            .for_each(|datagram| self.net.inject(datagram.clone()));
        sleep(SECOND).await;
    }
}

/// The outcome of `work`, and how many round trips it took, to a tenth.
pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, f64) {
    let start = Instant::now();
    let outcome = work.await;
    (
        outcome,
        (start.elapsed().div_duration_f64(RTT) * 10.0).round() / 10.0,
    )
}

pub(crate) fn sent_by(datagrams: Vec<Datagram>, source: &str) -> Vec<Datagram> {
    datagrams
        .into_iter()
        .filter(|datagram| datagram.source == address(source))
        .collect()
}

/// Bytes that do not repeat at any packet's or piece's length.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}
