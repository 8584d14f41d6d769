//! A network with a 100 ms round trip, and servers that log what their handlers are given.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use firstflight::{
    Bytes, Candidate, Client, ClientBuilder, EarlyStatus, Env, Error, Id, Identity, Inline,
    KeyPolicy, Record, Request, Resolve, Resolving, Server, ServerBuilder, Target,
};
use firstflight_testkit::{Datagram, Link, Network, TestClock, Verdict};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

pub const ROUND_TRIP: Duration = Duration::from_millis(100);
pub const SERVER: &str = "192.0.2.1:4433";

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub async fn pause(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// A request's body, whether it was early, and whose it was.
type Delivery = (Bytes, bool, Option<Id>);

pub struct World {
    pub net: Network,
    pub clock: TestClock,
    pub identity: Identity,
    seed: AtomicU64,
    log: Arc<Mutex<Vec<Delivery>>>,
}

/// A server that echoes.
pub struct Node {
    pub server: Server,
    serving: JoinHandle<()>,
}

impl World {
    pub fn new() -> Self {
        Self {
            net: Network::new(1, Link::new(ROUND_TRIP / 2)),
            clock: TestClock::new(),
            identity: Identity::from_seed(&[1; 32]),
            seed: AtomicU64::new(1),
            log: Arc::default(),
        }
    }

    pub fn env(&self) -> Env {
        self.clock.env(self.seed.fetch_add(1, Ordering::Relaxed))
    }

    pub fn target(&self) -> Target {
        Target::new(self.identity.id(), address(SERVER))
    }

    /// A target that only an [`Addresses`] can resolve.
    pub fn named_target(&self) -> Target {
        format!("{}@service.test:4433", self.identity.id())
            .parse()
            .unwrap()
    }

    pub fn server(&self) -> ServerBuilder {
        self.server_for(self.identity.clone())
    }

    pub fn server_for(&self, credential: impl Into<firstflight::Credential>) -> ServerBuilder {
        Server::builder(credential)
            .env(self.env())
            .workers(Inline)
            .keys(KeyPolicy::fixed(100, 0.001).unwrap())
    }

    pub async fn listen(&self, builder: ServerBuilder) -> Server {
        builder
            .listen(self.net.bind(address(SERVER)))
            .await
            .unwrap()
    }

    pub async fn start(&self, builder: ServerBuilder) -> Node {
        self.start_at(SERVER, builder).await
    }

    pub async fn start_at(&self, at: &str, builder: ServerBuilder) -> Node {
        let server = builder.listen(self.net.bind(address(at))).await.unwrap();
        let (serving, log) = (server.clone(), self.log.clone());
        let echo = move |request: Request| {
            log.lock()
                .unwrap()
                .push((request.body.clone(), request.early, request.peer));
            async { Ok(request.body) }
        };
        Node {
            server,
            serving: tokio::spawn(async move { serving.serve(echo).await }),
        }
    }

    /// Ends `node` without a word to its clients. It replaces the network's filter.
    pub async fn kill(&self, node: Node) {
        let at = node.server.local_addr();
        self.drop_if(move |datagram| datagram.source == at);
        node.serving.abort();
        drop(node);
        while self.net.try_bind(at).is_err() {
            sleep(Duration::from_millis(10)).await;
        }
        self.net.clear_filter();
    }

    pub fn drop_if(&self, mut lost: impl FnMut(&Datagram) -> bool + Send + 'static) {
        self.net.set_filter(move |datagram| {
            if lost(datagram) {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
    }

    pub fn client(&self) -> ClientBuilder {
        Client::builder()
            .env(self.env())
            .workers(Inline)
            .socket(self.net.bind(address("198.51.100.1:0")))
    }

    pub fn client_with(&self, record: Record) -> Client {
        self.client().record(record).build().unwrap()
    }

    /// The bodies that handlers have been given.
    pub fn delivered(&self) -> Vec<Bytes> {
        self.log
            .lock()
            .unwrap()
            .iter()
            .map(|(body, ..)| body.clone())
            .collect()
    }

    /// Whether the last request was early, and whose it was.
    pub fn last(&self) -> (bool, Option<Id>) {
        self.log
            .lock()
            .unwrap()
            .last()
            .map(|&(_, early, peer)| (early, peer))
            .unwrap()
    }

    /// Calls the server, and gives the whole round trips that the echo took.
    pub async fn call(
        &self,
        client: &Client,
        body: impl Into<Bytes>,
    ) -> Result<(u128, EarlyStatus), Error> {
        let (start, body) = (Instant::now(), body.into());
        let response = client.request(&self.target(), body.clone()).send().await?;
        assert_eq!(response.body, body);
        Ok((round_trips(start), response.early))
    }

    /// The first datagram of a call by `client`, which must succeed.
    pub async fn first_datagram(&self, client: &Client, body: &'static str) -> Datagram {
        let capture = self.net.capture();
        self.call(client, body).await.unwrap();
        capture.take().remove(0)
    }
}

/// Whole round trips since `start`. Pacing and timers may add a tenth of one.
pub fn round_trips(start: Instant) -> u128 {
    (start.elapsed() - ROUND_TRIP / 10)
        .as_nanos()
        .div_ceil(ROUND_TRIP.as_nanos())
}

/// Waits until `client` has let go of its open connections.
pub async fn idle() {
    pause(25).await;
}

pub struct Addresses(pub Vec<(&'static str, Option<Record>)>);

impl Resolve for Addresses {
    fn resolve<'a>(&'a self, _: &'a Target) -> Resolving<'a> {
        Box::pin(async {
            Ok(self
                .0
                .iter()
                .map(|(at, record)| Candidate::new(address(at), record.clone()))
                .collect())
        })
    }
}

/// Asserts that a result is an error of this shape.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result {
            Err($pattern) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}
