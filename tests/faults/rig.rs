//! A server and its clients on an emulated network.

use std::{
    cell::Cell,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight::{
    Bytes, Client, ClientBuilder, Credential, EarlyStatus, Handshake, Identity, Inline, KeyPolicy,
    Record, Server, ServerBuilder, Target,
};
use firstflight_testkit::{Datagram, Link, Network, SeededRandom, TestClock};
use tempfile::TempDir;
use tokio::{task::JoinSet, time::timeout};

use crate::{lock, plug::Plug};

pub(crate) const ROUND_TRIP: Duration = Duration::from_millis(100);
pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn link() -> Link {
    Link::new(ROUND_TRIP / 2)
}

/// Bytes in which any loss, repeat or change of order shows.
pub(crate) fn noise(len: usize) -> Bytes {
    SeededRandom::new(len as u64).bytes(len).into()
}

/// Fails the test unless `future` ends within so many round trips, and a little for pacing.
pub(crate) async fn within<T>(round_trips: u32, future: impl Future<Output = T>) -> T {
    let result = timeout(ROUND_TRIP * round_trips + ROUND_TRIP / 2, future).await;
    result.unwrap_or_else(|_| panic!("it took over {round_trips} round trips"))
}

/// Whether `datagram` is a Retry. Its type is not under header protection.
pub(crate) fn is_retry(datagram: &Datagram) -> bool {
    datagram.payload[0] & 0xb0 == 0xb0
}

pub(crate) struct Rig {
    pub(crate) net: Network,
    pub(crate) address: SocketAddr,
    pub(crate) identity: Identity,
    pub(crate) credential: Credential,
    pub(crate) server_clock: TestClock,
    pub(crate) client_clock: TestClock,
    state: TempDir,
    seeds: Cell<u64>,
    delivered: Arc<Mutex<Vec<Bytes>>>,
}

/// A server process.
pub(crate) struct Node {
    pub(crate) server: Server,
    pub(crate) record: Record,
    pub(crate) tasks: JoinSet<()>,
    plug: Arc<Plug>,
}

impl Node {
    /// It sends nothing more, not even a close.
    pub(crate) async fn kill(mut self) {
        self.plug.pull();
        self.tasks.shutdown().await;
    }
}

impl Rig {
    pub(crate) fn new() -> Self {
        let identity = Identity::from_seed(&[1; 32]);
        Self {
            net: Network::new(1, link()),
            address: ([10, 0, 0, 1], 4433).into(),
            credential: identity.clone().into(),
            identity,
            server_clock: TestClock::new(),
            client_clock: TestClock::new(),
            state: TempDir::new().unwrap(),
            seeds: Cell::new(0),
            delivered: Arc::default(),
        }
    }

    pub(crate) fn target(&self) -> Target {
        Target::new(self.identity.id(), self.address)
    }

    fn seed(&self) -> u64 {
        self.seeds.replace(self.seeds.get() + 1)
    }

    pub(crate) fn server(&self) -> ServerBuilder {
        self.stateless_server().state_dir(self.state.path())
    }

    /// Each of these is a new node.
    pub(crate) fn stateless_server(&self) -> ServerBuilder {
        Server::builder(self.credential.clone())
            .keys(KeyPolicy::fixed(16, 0.05).unwrap())
            .env(self.server_clock.env(self.seed()))
            .workers(Inline)
    }

    /// A server whose application has yet to accept anything.
    pub(crate) async fn listen(&self, builder: ServerBuilder) -> Node {
        let plug = Plug::new(self.net.bind(self.address));
        let server = builder.listen(plug.clone()).await.unwrap();
        Node {
            record: server.record().await,
            server,
            tasks: JoinSet::new(),
            plug,
        }
    }

    /// A server that notes each request, and answers it with `reply`.
    pub(crate) async fn serve<F>(
        &self,
        builder: ServerBuilder,
        reply: impl Fn(Bytes) -> F + Send + Sync + 'static,
    ) -> Node
    where
        F: Future<Output = Bytes> + Send + 'static,
    {
        let mut node = self.listen(builder).await;
        let (server, delivered) = (node.server.clone(), self.delivered.clone());
        let handler = move |request: firstflight::Request| {
            lock(&delivered).push(request.body.clone());
            let reply = reply(request.body);
            async move { Ok(reply.await) }
        };
        node.tasks.spawn(async move { server.serve(handler).await });
        node
    }

    pub(crate) async fn echo(&self, builder: ServerBuilder) -> Node {
        self.serve(builder, std::future::ready).await
    }

    /// A client on a host of its own.
    pub(crate) fn client(&self, handshake: Handshake) -> ClientBuilder {
        let seed = self.seed();
        Client::builder()
            .handshake(handshake)
            .env(self.client_clock.env(seed))
            .workers(Inline)
            .socket(self.net.bind(([10, 1, seed as u8, 1], 0).into()))
    }

    /// A client that has the record of `node`.
    pub(crate) fn client_of(&self, node: &Node, handshake: Handshake) -> Client {
        let builder = self.client(handshake).record(node.record.clone());
        builder.build().unwrap()
    }

    /// The requests that handlers have been given since this was last asked.
    pub(crate) fn delivered(&self) -> Vec<Bytes> {
        std::mem::take(&mut lock(&self.delivered))
    }

    /// Checks that a call is echoed, and is the only one that was delivered.
    pub(crate) async fn call_once(&self, client: &Client, len: usize) -> EarlyStatus {
        let (target, request) = (self.target(), noise(len));
        let response = client.request(&target, request.clone()).send().await;
        let response = response.unwrap_or_else(|error| panic!("{client:?}: {error}"));
        assert!(response.body == request, "{client:?}: the reply differs");
        assert!(self.delivered() == [request], "{client:?}: not just once");
        response.early
    }
}
