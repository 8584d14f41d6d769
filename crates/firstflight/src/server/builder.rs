//! A server's settings, and its assembly.

use std::{
    fmt, io,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bloom_quic::{Acceptor, Admission, KeyPolicy, ThreadPools, Workers};
use firstflight_record::{AllowList, Credential, Id, StateDir};
use firstflight_session::{Clock, Env, RatchetPolicy, Secret, collect_alpns};
use quinn::{AsyncUdpSocket, EndpointConfig, TransportConfig};
use tokio::{
    net::{ToSocketAddrs, lookup_host},
    sync::{Mutex, Semaphore, mpsc, watch},
    time::timeout,
};

use super::{
    Server, Shared,
    access::{Access, Callback, ListSource},
    hosts::Places,
    listener::{Listener, MAX_HANDSHAKES},
    pace::Pace,
    resets,
};
#[cfg(feature = "dns")]
use crate::dns;
use crate::{Certificate, SetupError, diagnostics::Diagnostics, protocol, socket, task::Task};

/// The most connections that wait for [`Server::accept`]. Others wait behind them, within their limit.
const ACCEPT_QUEUE: usize = 64;
/// The most first packets that wait for the listener, and the most bytes that wait behind them.
const MAX_INCOMING: usize = MAX_HANDSHAKES + 1024;
const MAX_INCOMING_BYTES: u64 = 8 << 20;
/// How long `bind` waits for the first record.
const FIRST_RECORD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) connections: u32,
    pub(super) requests: u32,
    pub(super) message: usize,
    pub(super) timeout: Duration,
}

/// Sets up a [`Server`].
#[must_use]
pub struct ServerBuilder {
    pub(super) credential: Credential,
    state_dir: Option<PathBuf>,
    state_parent: Option<PathBuf>,
    pub(super) alpns: Vec<Vec<u8>>,
    pub(super) certificate: Option<Certificate>,
    pub(super) advertised: Vec<SocketAddr>,
    pub(super) early_data: bool,
    pub(super) post_quantum: bool,
    pub(super) keys: KeyPolicy,
    pub(super) time_window: Option<Duration>,
    pub(super) ticket_lifetime: Option<Duration>,
    admission: Admission,
    handshake_share: f64,
    pub(super) ratchet: RatchetPolicy,
    list: Option<ListSource>,
    callback: Option<Callback>,
    limits: Limits,
    pub(super) transport: Arc<TransportConfig>,
    pub(super) diagnostics: Diagnostics,
    pub(super) env: Env,
    workers: Arc<dyn Workers>,
    #[cfg(feature = "dns")]
    pub(super) publisher: Option<Box<dyn dns::Publisher>>,
}

impl ServerBuilder {
    pub(super) fn new(credential: Credential) -> Self {
        Self {
            credential,
            state_dir: None,
            state_parent: None,
            alpns: vec![protocol::ALPN.to_vec()],
            certificate: None,
            advertised: Vec::new(),
            early_data: true,
            post_quantum: false,
            keys: KeyPolicy::default(),
            time_window: None,
            ticket_lifetime: None,
            admission: Admission::default(),
            handshake_share: 0.15,
            ratchet: RatchetPolicy::default(),
            list: None,
            callback: None,
            limits: Limits {
                connections: 32_768,
                requests: 1024,
                message: protocol::DEFAULT_MAX_MESSAGE,
                timeout: protocol::DEFAULT_TIMEOUT,
            },
            transport: Arc::new(protocol::default_transport()),
            diagnostics: Diagnostics::default(),
            env: Env::default(),
            workers: Arc::new(ThreadPools),
            #[cfg(feature = "dns")]
            publisher: None,
        }
    }

    /// Keeps the node's id in `path`, and locks it. Give every long-running server one.
    ///
    /// After a restart, clients with old records then resend silently, and those with open
    /// connections learn of it at once. Never copy the directory to another host.
    pub fn state_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.state_dir = Some(path.into());
        self
    }

    /// Like [`state_dir`](Self::state_dir), which wins over it, with a folder in `parent` that is
    /// named for the id and the port. For port 0, that is the port that the system chose.
    pub fn state_dir_in(mut self, parent: impl Into<PathBuf>) -> Self {
        self.state_parent = Some(parent.into());
        self
    }

    /// Asks `authorize` about each connection's client, which is `None` if anonymous. No byte reaches
    /// the application before it says yes.
    ///
    /// ```
    /// use firstflight::{Cause, Client, Error, Identity, Server};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let alice = Identity::generate().id();
    /// let builder = Server::builder(Identity::generate());
    /// let builder = builder.authorize(move |client| async move { client == Some(alice) });
    /// let server = builder.bind("127.0.0.1:0").await?;
    ///
    /// let anonymous = Client::new()?.call(&server.target(), "hello").await;
    /// assert!(matches!(anonymous, Err(Error::NotDelivered(Cause::Refused))));
    /// # Ok(()) }
    /// ```
    pub fn authorize<F>(
        mut self,
        authorize: impl Fn(Option<Id>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.callback = Some(Arc::new(move |client| Box::pin(authorize(client))));
        self
    }

    /// Accepts only the clients on `list`.
    pub fn allow(self, list: AllowList) -> Self {
        self.allow_changing(watch::channel(list).1)
    }

    /// Accepts only the clients on the latest `list`, and disconnects those that are taken off it.
    pub fn allow_changing(mut self, list: watch::Receiver<AllowList>) -> Self {
        self.list = Some(ListSource::Given(list));
        self
    }

    /// Like [`allow_changing`](Self::allow_changing), for a file with one id on each line. A change
    /// takes effect within about a second.
    pub fn allow_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.list = Some(ListSource::File(path.into()));
        self
    }

    /// Speaks these application protocols, in place of `firstflight/1`, and prefers the earlier ones.
    pub fn alpns(mut self, alpns: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.alpns = collect_alpns(alpns);
        self
    }

    /// Shows `certificate` to stock TLS clients, such as browsers. They are anonymous, and are not
    /// asked for a certificate. Clients that pin the server's id are not affected.
    pub fn certificate(mut self, certificate: Certificate) -> Self {
        self.certificate = Some(certificate);
        self
    }

    /// Adds an address to the record. By default it has the socket's, unless that is a wildcard.
    pub fn advertise(mut self, address: SocketAddr) -> Self {
        self.advertised.push(address);
        self
    }

    /// Keeps the record in DNS, from the first key until [`Server::shutdown`]. While DNS is down the
    /// server goes on serving, and tries again. The [`dns`] module has an example.
    ///
    /// A node of a fleet must listen on its own address, or [`advertise`](Self::advertise) it.
    #[cfg(feature = "dns")]
    pub fn publish(mut self, publisher: impl dns::Publisher) -> Self {
        self.publisher = Some(Box::new(publisher));
        self
    }

    /// With `false`, takes no early data. Nodes that share one address need that.
    pub fn early_data(mut self, enabled: bool) -> Self {
        self.early_data = enabled;
        self
    }

    /// Also serves clients that require ML-KEM-768.
    pub fn post_quantum(mut self, enabled: bool) -> Self {
        self.post_quantum = enabled;
        self
    }

    /// Sets how the keys for first contact are sized and replaced.
    pub fn keys(mut self, keys: KeyPolicy) -> Self {
        self.keys = keys;
        self
    }

    /// Declines early data that is older than this, or from a clock that is off by more. The default
    /// is 60 s.
    pub fn time_window(mut self, window: Duration) -> Self {
        self.time_window = Some(window);
        self
    }

    /// Sets how long a client can go on from ticket to ticket. The default is 12 hours.
    pub fn ticket_lifetime(mut self, lifetime: Duration) -> Self {
        self.ticket_lifetime = Some(lifetime);
        self
    }

    /// Sets the limits on first contacts.
    pub fn admission(mut self, admission: Admission) -> Self {
        self.admission = admission;
        self
    }

    /// Limits the time spent on the first step of handshakes, as a share of up to four of the
    /// runtime's threads. That step is about a third of a short connection's work. Past the limit,
    /// hosts take turns.
    ///
    /// The default of 0.15 keeps established connections quick during a flood. Raise it, up to 1, if
    /// the rate of new connections matters more.
    pub fn handshake_share(mut self, share: f64) -> Self {
        self.handshake_share = share;
        self
    }

    /// Sets when the ratchet steps, in handshakes that have one.
    pub fn ratchet(mut self, ratchet: RatchetPolicy) -> Self {
        self.ratchet = ratchet;
        self
    }

    /// Limits the connections that are open or being made. The default is 32,768. The last eighth is
    /// kept for hosts that have few, so that one host cannot shut out the rest.
    pub fn max_connections(mut self, count: u32) -> Self {
        self.limits.connections = count.clamp(1, 1 << 28);
        self
    }

    /// Limits the handlers that [`Server::serve`] runs at once. The default is 1,024. The last
    /// eighth is kept for hosts that have few, so that one host cannot keep the rest waiting.
    pub fn max_requests(mut self, count: u32) -> Self {
        self.limits.requests = count.clamp(1, 1 << 28);
        self
    }

    /// Limits the size of a request and of a reply. The default is 16 MiB.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.limits.message = bytes;
        self
    }

    /// Limits how long a request may take, from its first byte to its reply's last. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Changes quinn's transport settings. They start as quinn's defaults, with a receive window
    /// of 8 MiB.
    pub fn transport(mut self, change: impl FnOnce(&mut TransportConfig)) -> Self {
        change(Arc::get_mut(&mut self.transport).expect("only the builder has it"));
        self
    }

    /// Gives the secrets of every connection to `key_log`, for debugging. It ends their secrecy.
    ///
    /// [`KeyLogFile`](crate::KeyLogFile) writes them to the file that `SSLKEYLOGFILE` names.
    pub fn key_log(mut self, key_log: Arc<dyn crate::KeyLog>) -> Self {
        self.diagnostics.key_log = Some(key_log);
        self
    }

    /// Writes quinn's qlog trace of every connection to `writer`, which should be buffered.
    #[cfg(feature = "qlog")]
    pub fn qlog(mut self, writer: impl std::io::Write + Send + Sync + 'static) -> Self {
        self.diagnostics.qlog = Some(Box::new(writer));
        self
    }

    /// Replaces the clock and the randomness.
    pub fn env(mut self, env: Env) -> Self {
        self.env = env;
        self
    }

    /// Replaces the pools that pairings and key generation run on.
    pub fn workers(mut self, workers: impl Workers) -> Self {
        self.workers = Arc::new(workers);
        self
    }

    /// Starts the server on `address`. `[::]:PORT` serves IPv4 as well.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Server, SetupError> {
        let state = self.lock_state()?;
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in lookup_host(address).await.map_err(SetupError::Socket)? {
            socket = socket.or_else(|_| socket::bind(address));
        }
        self.start(
            socket
                .and_then(socket::register)
                .map_err(SetupError::Socket)?,
            state,
        )
        .await
    }

    /// Starts the server on `socket`. `quinn::Runtime::wrap_udp_socket` wraps a standard one.
    pub async fn listen(self, socket: Arc<dyn AsyncUdpSocket>) -> Result<Server, SetupError> {
        let state = self.lock_state()?;
        self.start(socket, state).await
    }

    fn lock_state(&self) -> Result<Option<StateDir>, SetupError> {
        Ok(self
            .state_dir
            .as_ref()
            .map(|path| StateDir::open_with(path, &*self.env.random))
            .transpose()?)
    }

    async fn start(
        mut self,
        socket: Arc<dyn AsyncUdpSocket>,
        state: Option<StateDir>,
    ) -> Result<Server, SetupError> {
        self.credential
            .chain()
            .check(self.env.clock.wall())
            .map_err(SetupError::invalid)?;
        protocol::check_alpns(&self.alpns)?;
        let pace = Pace::new(self.handshake_share)?;
        self.diagnostics.start(&mut self.transport);
        let address = socket.local_addr().map_err(SetupError::Socket)?;
        let state = match (state, &self.state_parent) {
            (None, Some(parent)) => {
                let name = format!("{}-{}", self.credential.id(), address.port());
                Some(StateDir::open_with(parent.join(name), &*self.env.random)?)
            }
            (state, _) => state,
        };
        let (list, reloading) = self.list.take().map(ListSource::open).transpose()?.unzip();
        let reset = state.as_ref().map_or_else(
            || Secret::random(&*self.env.random),
            |state| state.reset_secret().clone(),
        );
        let bloom = Arc::new(self.bloom(address, state));

        // A task may outlive a failed start, and must not keep the state directory locked.
        let unlock = |_: &SetupError| bloom.close();

        let (others, sections) = self.other_handshakes(&bloom).map_err(SetupError::invalid)?;
        bloom
            .check_record()
            .map_err(|error| SetupError::invalid(format!("cannot issue a record: {error}")))
            .inspect_err(unlock)?;
        let tune = |endpoint: &mut EndpointConfig, server: &mut quinn::ServerConfig| {
            resets::enable(endpoint, &reset, &self.env);
            endpoint.rng_seed(Some(self.env.random_bytes()));
            server.transport_config(self.transport.clone());
            server.time_source(Arc::new(TokenClock(self.env.clock.clone())));
            server
                .max_incoming(MAX_INCOMING)
                .incoming_buffer_size(64 << 10)
                .incoming_buffer_size_total(MAX_INCOMING_BYTES);
        };
        let listening = Acceptor::builder(bloom.clone())
            .with_handshakes(others)
            .with_workers(self.workers.clone())
            .with_admission(self.admission)
            .listen(socket, tune);
        let (endpoint, acceptor) = listening.map_err(SetupError::Socket).inspect_err(unlock)?;

        let (queue, accepted) = mpsc::channel(ACCEPT_QUEUE);
        let connections = Arc::new(Semaphore::new(self.limits.connections as usize));
        let access = Access {
            list,
            callback: self.callback,
        };
        let listener = Listener {
            acceptor,
            access,
            connections: connections.clone(),
            places: Places::new(self.limits.connections as usize),
            pace,
            queue,
        };
        let mut tasks = vec![
            Task::spawn(listener.run(endpoint.clone())),
            Task::spawn(bloom.clone().maintain(self.workers)),
        ];
        tasks.extend(reloading.flatten().into_iter().chain(sections));
        let server = Server(Arc::new(Shared {
            id: self.credential.id(),
            address,
            endpoint,
            #[cfg(feature = "dns")]
            publishing: dns::Publishing::start(self.publisher, bloom.records()),
            bloom,
            limits: self.limits,
            accepted: Mutex::new(accepted),
            connections,
            stopping: Arc::default(),
            _tasks: tasks,
        }));
        // Handshakes are answered meanwhile. This is so that the first client is given a record too.
        if self.keys.starts_quickly() {
            drop(timeout(FIRST_RECORD, server.record()).await);
        }
        Ok(server)
    }
}

/// Dates Retry tokens. Only this process can read them, so they need no time of day, whose jumps would
/// void them or keep them alive.
struct TokenClock(Arc<dyn Clock>);

impl quinn::TimeSource for TokenClock {
    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.0.monotonic()
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("id", &self.credential.id())
            .finish_non_exhaustive()
    }
}
