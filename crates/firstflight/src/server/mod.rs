//! The server: one port for every handshake, and the connections that pass authorisation.

mod access;
mod budget;
mod builder;
mod handshakes;
mod hosts;
pub(crate) mod listener;
mod lobby;
mod pace;
mod request;
mod resets;
mod serve;
pub(crate) mod turns;

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub use builder::ServerBuilder;
use firstflight_record::{Credential, Id, Record, Target};
use quinn::Endpoint;
pub use request::Request;
pub use serve::Responder;
use tokio::{
    sync::{Mutex, Semaphore, SetOnce, mpsc, watch},
    task::JoinSet,
    time::timeout,
};

use self::builder::Limits;
#[cfg(feature = "dns")]
use crate::dns;
use crate::{Connection, protocol::Close, task::Task};

/// How long the last closes get to reach their clients.
const FAREWELL: Duration = Duration::from_millis(250);

/// Accepts connections. Clones share it, and it stops at once when the last is dropped.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    id: Id,
    address: SocketAddr,
    endpoint: Endpoint,
    bloom: Arc<bloom_quic::ServerConfig>,
    limits: Limits,
    accepted: Mutex<mpsc::Receiver<Connection>>,
    /// A permit for each connection, from its first packet until its last handle is dropped.
    connections: Arc<Semaphore>,
    /// A `watch` would wake its tasks in a random order, and no seed could repeat a run.
    stopping: Arc<SetOnce<()>>,
    #[cfg(feature = "dns")]
    publishing: dns::Publishing,
    _tasks: Vec<Task>,
}

impl Server {
    /// Starts on a server for an [`Identity`](crate::Identity), or for a delegated node's credential.
    pub fn builder(credential: impl Into<Credential>) -> ServerBuilder {
        ServerBuilder::new(credential.into())
    }

    /// The id that clients must ask for.
    pub fn id(&self) -> Id {
        self.0.id
    }

    /// The address of the socket, with its real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// The target for clients on this host. A wildcard address becomes the loopback address.
    pub fn target(&self) -> Target {
        let mut address = self.0.address;
        if address.ip().is_unspecified() {
            address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
        }
        Target::new(self.0.id, address)
    }

    /// The current record, which lets a new client send its request in its first packet.
    ///
    /// It waits if the first key is still being made.
    pub async fn record(&self) -> Record {
        let mut records = self.records();
        let record = records
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|record| record.clone());
        record.expect("this handle keeps the sender alive")
    }

    /// Follows the record, which changes with each new key. It is `None` until the first.
    pub fn records(&self) -> watch::Receiver<Option<Record>> {
        self.0.bloom.records()
    }

    /// Follows each attempt to [`publish`](ServerBuilder::publish) the record. The channel is closed
    /// once the record is withdrawn, or if there is no publisher.
    #[cfg(feature = "dns")]
    pub fn publication(&self) -> watch::Receiver<dns::Status> {
        self.0.publishing.status()
    }

    /// Takes the record out of DNS for good, within five seconds, and goes on serving.
    ///
    /// Clients may hold the record for one more TTL. Wait that long before
    /// [`shutdown`](Self::shutdown), and none of them sends a first flight to a closed port.
    #[cfg(feature = "dns")]
    pub async fn withdraw(&self) -> Result<(), dns::PublishError> {
        self.0.publishing.withdraw().await
    }

    /// The next authorised connection, or `None` once the server is shutting down.
    ///
    /// A connection with early data comes before its handshake is complete, so that the reply can
    /// leave in the first round trip.
    pub async fn accept(&self) -> Option<Connection> {
        tokio::select! {
            biased;
            _ = self.0.stopping.wait() => None,
            connection = async { self.0.accepted.lock().await.recv().await } => connection,
        }
    }

    /// Withdraws any record from DNS, stops gracefully, and erases the keys.
    ///
    /// Requests in progress finish, within the time limit for a request. Others are told that they
    /// were not delivered. Connections from [`accept`](Self::accept) get the same time to be dropped.
    pub async fn shutdown(&self) {
        let shared = &self.0;
        #[cfg(feature = "dns")]
        drop(self.withdraw().await);
        let _ = shared.stopping.set(());
        let drained = async {
            let mut accepted = shared.accepted.lock().await;
            accepted.close();
            while let Some(connection) = accepted.recv().await {
                tokio::spawn(async move {
                    listener::dismiss(&connection, Close::ShuttingDown(Some(0))).await
                });
            }
            drop(accepted);
            shared
                .connections
                .acquire_many(shared.limits.connections)
                .await
        };
        let _all = timeout(shared.limits.timeout.saturating_add(FAREWELL), drained).await;
        shared.close();
        drop(timeout(FAREWELL, shared.endpoint.wait_idle()).await);
    }
}

impl Server {
    /// Spawns `serve` for each connection. After a shutdown it waits for those tasks to end.
    pub(crate) async fn serve_each<F>(&self, serve: impl Fn(Connection) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => {}
                connection = self.accept() => match connection {
                    Some(connection) => drop(connections.spawn(serve(connection))),
                    None => break,
                },
            }
        }
        while connections.join_next().await.is_some() {}
    }
}

#[cfg(feature = "http3")]
impl Server {
    /// How many requests may run at once, and for how long.
    pub(crate) fn request_limits(&self) -> (usize, Duration) {
        (self.0.limits.requests as usize, self.0.limits.timeout)
    }

    pub(crate) fn stopping(&self) -> Arc<SetOnce<()>> {
        self.0.stopping.clone()
    }
}

impl Shared {
    fn close(&self) {
        self.endpoint
            .close(Close::ShuttingDown(None).application_code(), b"");
        self.bloom.close();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("id", &self.0.id)
            .field("address", &self.0.address)
            .finish_non_exhaustive()
    }
}
