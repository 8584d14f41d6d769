//! The client: one socket, what it knows of each server, and its open connections.

mod builder;
mod call;
mod config;
mod dial;
mod peer;
mod pool;
mod resolve;
mod runtime;

use std::{
    fmt, io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use builder::ClientBuilder;
use bytes::Bytes;
pub use call::{Call, Response};
use firstflight_record::{Record, Target};
use quinn::{AsyncUdpSocket, Endpoint};
pub use resolve::{Candidate, Resolve, Resolving, SystemResolver};
use tokio::task::JoinSet;

use self::{builder::Settings, dial::Intent, peer::Peers, pool::Pool};
use crate::{Cause, Connection, Error, SetupError, socket, task::lock};

/// Makes calls and connections, to any number of servers. Clones share everything.
///
/// It remembers records and tickets and reuses connections, so keep one for the life of the program.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    dialer: Arc<Dialer>,
    pool: Pool,
}

/// All that a connection needs while it is being made. It does not keep the pool alive.
struct Dialer {
    settings: Settings,
    endpoint: Endpoint,
    peers: Mutex<Peers>,
    /// Records on their way to the cache.
    saving: Mutex<JoinSet<()>>,
}

impl Client {
    /// An anonymous client with the default settings. Call it inside a tokio runtime.
    pub fn new() -> Result<Self, SetupError> {
        Self::builder().build()
    }

    /// Starts on a client with other settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// Sends `request` to a server that runs [`serve`](crate::Server::serve), and returns its reply.
    ///
    /// The handler runs at most once. The error says whether it may have.
    pub async fn call(&self, target: &Target, request: impl AsRef<[u8]>) -> Result<Bytes, Error> {
        let request = request.as_ref();
        self.check_size(request)?;
        let request = Bytes::copy_from_slice(request);
        self.request(target, request)
            .send()
            .await
            .map(|response| response.body)
    }

    /// Starts on a call with options, or one whose response says how it travelled.
    pub fn request<'a>(&'a self, target: &'a Target, request: impl Into<Bytes>) -> Call<'a> {
        Call::new(self, target, request.into())
    }

    /// Opens a new connection.
    ///
    /// With a ticket or a valid record it returns before anything is sent, so that the first bytes
    /// written share the first packet. That packet leaves with the first write, the first wait for
    /// the server, or after 50 ms.
    pub async fn connect(&self, target: &Target) -> Result<Connection, Error> {
        let intent = Intent {
            timeout: self.0.dialer.settings.timeout,
            hold: Some(Duration::from_millis(50)),
            ..Intent::default()
        };
        self.0.dialer.connect(target, intent).await
    }

    /// Takes a server's record from any source. It is used for targets with that server's id.
    pub fn add_record(&self, record: Record) {
        lock(&self.0.dialer.peers).add_record(record);
    }

    /// Does the slow part of one first contact with `target` now, so that the next is quicker.
    pub async fn prepare(&self, target: &Target) -> Result<(), Error> {
        let dialer = &self.0.dialer;
        if let Some(peer) = dialer.candidates(target).await?.front() {
            peer.prepare(&dialer.settings).await;
        }
        Ok(())
    }

    /// Moves to a new socket, as after a change of network. Open connections carry on.
    pub fn rebind(&self) -> io::Result<()> {
        self.rebind_to(socket::register(socket::bind_any()?)?)
    }

    /// Moves to `socket`. Open connections carry on.
    pub fn rebind_to(&self, socket: Arc<dyn AsyncUdpSocket>) -> io::Result<()> {
        self.0.dialer.endpoint.rebind_abstract(socket)
    }

    /// The address of the client's socket.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.dialer.endpoint.local_addr()
    }

    /// Closes every connection, and returns once the servers have been told and new records
    /// are in the cache. Call it before the program exits.
    pub async fn close(&self) {
        let pooled = self.0.pool.drain();
        self.0.dialer.endpoint.close(0u32.into(), b"");
        let mut saving = std::mem::take(&mut *lock(&self.0.dialer.saving));
        while saving.join_next().await.is_some() {}
        let endpoint = &self.0.dialer.endpoint;
        if endpoint.open_connections() > pooled.len() {
            // There is no handle on those from `connect`, so their closes get a fixed time to leave.
            drop(tokio::time::timeout(Duration::from_millis(50), endpoint.wait_idle()).await);
        }
        pool::flush(pooled).await;
    }

    fn check_size(&self, request: &[u8]) -> Result<(), Error> {
        let limit = self.0.dialer.settings.max_message;
        match request.len() > limit {
            true => Err(Error::NotDelivered(Cause::TooLarge(limit))),
            false => Ok(()),
        }
    }
}

#[cfg(feature = "http3")]
impl Client {
    /// Like [`connect`](Self::connect), for a caller that is sure to write.
    pub(crate) async fn dial(
        &self,
        target: &Target,
        expected_reply: usize,
    ) -> Result<Connection, Error> {
        let intent = Intent {
            timeout: self.timeout(),
            expected_reply,
            ..Intent::default()
        };
        self.0.dialer.connect(target, intent).await
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.dialer.settings.timeout
    }

    pub(crate) fn clock(&self) -> Arc<dyn firstflight_session::Clock> {
        self.0.dialer.settings.env.clock.clone()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("handshake", &self.0.dialer.settings.handshake)
            .finish_non_exhaustive()
    }
}
