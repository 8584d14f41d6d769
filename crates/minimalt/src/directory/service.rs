//! Runs a directory: a server with a registry and no services.

use std::{net::SocketAddr, pin::Pin, sync::Arc, task::Poll, time::Duration};

use firstflight_record::{Credential, Id, Record};
use quinn::AsyncUdpSocket;
use tokio::{task::JoinSet, time::timeout};

use super::Names;
use crate::{
    BoxError, Server, Settings, SetupError,
    driver::{Shared, State},
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(5);

/// The records that an [`Upstream`] finds.
pub type Lookup = Pin<Box<dyn Future<Output = Result<Vec<Record>, BoxError>> + Send>>;

/// Where a directory looks for a name in its configuration that has no record, such as DNS.
///
/// It need not be trusted: a record counts only if the name's id signed it.
pub trait Upstream: Send + Sync + 'static {
    /// The records published for `name`, which is bound to `id`. There may be none. It has 5 s.
    fn look_up(&self, name: &str, id: Id) -> Lookup;
}

/// A directory and name service. It serves from the start until it is closed or dropped.
///
/// It keeps no files. After a restart, servers register again by themselves. The [module](super) has
/// an example.
#[derive(Debug)]
pub struct Directory {
    server: Server,
    /// The task that asks upstream. Dropping the set ends it.
    fetcher: JoinSet<()>,
}

impl Directory {
    /// A directory on this address, with [`settings`](Self::settings). It needs a tokio runtime.
    pub fn bind(
        credential: impl Into<Credential>,
        address: SocketAddr,
        names: Names,
    ) -> Result<Self, SetupError> {
        Ok(Self::on(
            Server::bind(credential, address, Self::settings())?,
            names,
        ))
    }

    /// A directory on any socket, such as an emulated one.
    pub fn with_socket(
        credential: impl Into<Credential>,
        socket: Arc<dyn AsyncUdpSocket>,
        names: Names,
        settings: Settings,
    ) -> Result<Self, SetupError> {
        Ok(Self::on(
            Server::with_socket(credential, socket, settings)?,
            names,
        ))
    }

    /// A directory on a server that the caller has set up.
    pub fn on(server: Server, names: Names) -> Self {
        let directory = Self {
            server,
            fetcher: JoinSet::new(),
        };
        directory.set_names(names);
        directory
    }

    /// Settings for a server that carries only records: 16,384 tunnels with small buffers.
    pub fn settings() -> Settings {
        Settings::default()
            .with_max_tunnels(1 << 14)
            .with_max_connections(0)
            .with_tunnel_buffer(16 << 10)
    }

    /// Looks in `upstream` for the names that nobody has registered, and caches what it finds.
    #[must_use]
    pub fn with_upstream(mut self, upstream: impl Upstream) -> Self {
        let shared = Arc::<Shared>::clone(&self.server.handle);
        shared.update(|state, _| state.endpoint.registry().enable_upstream());
        self.fetcher = JoinSet::new();
        self.fetcher.spawn(fetch(shared, Arc::new(upstream)));
        self
    }

    /// Replaces the configuration. A name that stays with its id keeps its record.
    pub fn set_names(&self, names: Names) {
        self.server
            .handle
            .update(|state, _| state.endpoint.registry().set_names(&names));
    }

    /// The id that clients know this directory by.
    pub fn id(&self) -> Id {
        self.server.id()
    }

    /// The socket's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.server.local_addr()
    }

    /// The server underneath, for its record and its count of tunnels.
    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Serves until `shutdown` completes, and then closes.
    pub async fn run_until(self, shutdown: impl Future) {
        shutdown.await;
        self.close().await;
    }

    /// Closes every tunnel, and frees the socket. It waits no more than 2 s for silent clients.
    pub async fn close(self) {
        if timeout(CLOSE_TIMEOUT, self.server.close()).await.is_err() {
            self.server.abort().await;
        }
    }
}

async fn fetch(shared: Arc<Shared>, upstream: Arc<dyn Upstream>) {
    let mut lookups = JoinSet::new();
    let next = |state: &mut State, _| {
        state
            .endpoint
            .registry()
            .poll_fetch()
            .map_or(Poll::Pending, Poll::Ready)
    };
    loop {
        let (name, id) = shared.until(next).await;
        while lookups.try_join_next().is_some() {}
        let mut pending = Pending {
            shared: shared.clone(),
            name,
            records: None,
        };
        let upstream = upstream.clone();
        lookups.spawn(async move {
            let found = timeout(UPSTREAM_TIMEOUT, upstream.look_up(&pending.name, id)).await;
            let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
            pending.records = found
                .inspect_err(|error| tracing::warn!("cannot look up {}: {error}", pending.name))
                .ok();
            drop(pending);
        });
    }
}

/// Answers the requests that wait for a lookup when it is dropped, so even after a panic.
struct Pending {
    shared: Arc<Shared>,
    name: String,
    records: Option<Vec<Record>>,
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.shared.update(|state, _| {
            let clock = state.endpoint.settings().env.clock.clone();
            let (waiters, answer) =
                state
                    .endpoint
                    .registry()
                    .fetched(&*clock, &self.name, self.records.take());
            waiters
                .into_iter()
                .for_each(|(tunnel, request)| state.endpoint.answer(tunnel, request, &answer));
        });
    }
}
