//! A client's settings.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use bloom_quic::{EarlyData, ThreadPools, Workers};
use firstflight_record::{Identity, Record, RecordCache, Roots};
use firstflight_session::{Env, RatchetPolicy, adapter, aead::Cipher, collect_alpns};
use quinn::{AsyncUdpSocket, Endpoint, TransportConfig};

use super::{
    Client, Dialer, Resolve, Shared, SystemResolver, peer::Peers, pool::Pool,
    runtime::HoldingRuntime,
};
#[cfg(feature = "dns")]
use crate::dns;
use crate::{Handshake, SetupError, diagnostics::Diagnostics, protocol, socket};

/// A third of quinn's idle timeout, so that a quiet connection stays open while it is in use.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub(super) struct Settings {
    pub(super) handshake: Handshake,
    pub(super) identity: Option<Identity>,
    pub(super) alpns: Vec<Vec<u8>>,
    pub(super) early_data: EarlyData,
    pub(super) post_quantum: bool,
    pub(super) cipher: Cipher,
    pub(super) ratchet: RatchetPolicy,
    pub(super) roots: Option<Roots>,
    pub(super) cache: Option<RecordCache>,
    pub(super) resolver: Arc<dyn Resolve>,
    pub(super) transport: Arc<TransportConfig>,
    pub(super) timeout: Duration,
    pub(super) max_message: usize,
    pub(super) diagnostics: Diagnostics,
    pub(super) env: Env,
    pub(super) workers: Arc<dyn Workers>,
}

/// Sets up a [`Client`].
#[must_use]
pub struct ClientBuilder {
    settings: Settings,
    peers: Peers,
    socket: Option<Arc<dyn AsyncUdpSocket>>,
    /// `None` once the application has brought its own resolver.
    #[cfg(feature = "dns")]
    dns: Option<dns::Source>,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        let mut transport = protocol::default_transport();
        transport.keep_alive_interval(Some(KEEP_ALIVE));
        let settings = Settings {
            handshake: Handshake::default(),
            identity: None,
            alpns: vec![protocol::ALPN.to_vec()],
            early_data: EarlyData::default(),
            post_quantum: false,
            cipher: Cipher::preferred(),
            ratchet: RatchetPolicy::default(),
            roots: None,
            cache: None,
            resolver: Arc::new(SystemResolver),
            transport: Arc::new(transport),
            timeout: protocol::DEFAULT_TIMEOUT,
            max_message: protocol::DEFAULT_MAX_MESSAGE,
            diagnostics: Diagnostics::default(),
            env: Env::default(),
            workers: Arc::new(ThreadPools),
        };
        Self {
            settings,
            peers: Peers::new(),
            socket: None,
            #[cfg(feature = "dns")]
            dns: Some(dns::Source::System),
        }
    }
}

impl ClientBuilder {
    /// Chooses the handshake. The client never falls back to another.
    pub fn handshake(mut self, handshake: Handshake) -> Self {
        self.settings.handshake = handshake;
        self
    }

    /// Proves `identity` to servers. Without one the client is anonymous.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.settings.identity = Some(identity);
        self
    }

    /// Starts out with a server's record, as [`Client::add_record`] would.
    pub fn record(mut self, record: Record) -> Self {
        self.peers.add_record(record);
        self
    }

    /// Looks for records in `cache`, and stores new ones there. With a cache on disk, a new process
    /// needs one round trip for its first call.
    pub fn cache(mut self, cache: RecordCache) -> Self {
        self.settings.cache = Some(cache);
        self
    }

    /// Trusts `roots` to bind names to ids, so that a target needs no id.
    pub fn roots(mut self, roots: Roots) -> Self {
        self.settings.roots = Some(roots);
        self
    }

    /// Sets when to send early data. Only [`Handshake::Bloom`] sends any.
    pub fn early_data(mut self, early_data: EarlyData) -> Self {
        self.settings.early_data = early_data;
        self
    }

    /// Requires ML-KEM-768 beside X25519, for early data too. It needs [`Handshake::Bloom`].
    pub fn post_quantum(mut self, required: bool) -> Self {
        self.settings.post_quantum = required;
        self
    }

    /// Makes [`Handshake::Bloom`] use `cipher`, and not the one that is fastest on this processor.
    pub fn cipher(mut self, cipher: Cipher) -> Self {
        self.settings.cipher = cipher;
        self
    }

    /// Sets when the ratchet steps, in handshakes that have one.
    pub fn ratchet(mut self, ratchet: RatchetPolicy) -> Self {
        self.settings.ratchet = ratchet;
        self
    }

    /// Offers these application protocols, in place of `firstflight/1`.
    pub fn alpns(mut self, alpns: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.settings.alpns = collect_alpns(alpns);
        self
    }

    /// Limits how long a call, or a connection's handshake, may take. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Limits the size of a request and of a reply. The default is 16 MiB.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.settings.max_message = bytes;
        self
    }

    /// Changes quinn's transport settings. They start as quinn's defaults, with a receive window
    /// of 8 MiB and a keep-alive of 10 s.
    pub fn transport(mut self, change: impl FnOnce(&mut TransportConfig)) -> Self {
        change(Arc::get_mut(&mut self.settings.transport).expect("only the builder has it"));
        self
    }

    /// Replaces the way that names are looked up.
    pub fn resolver(mut self, resolver: impl Resolve) -> Self {
        self.settings.resolver = Arc::new(resolver);
        #[cfg(feature = "dns")]
        self.dns.take();
        self
    }

    /// Asks `resolver` for every name, in place of the system's resolver and hosts file. It is given
    /// this client's roots and clock.
    #[cfg(feature = "dns")]
    pub fn dns(mut self, resolver: dns::Resolver) -> Self {
        self.dns = Some(dns::Source::Chosen(Box::new(resolver)));
        self
    }

    /// Uses `socket`, in place of a new one. `quinn::Runtime::wrap_udp_socket` wraps a standard one.
    pub fn socket(mut self, socket: Arc<dyn AsyncUdpSocket>) -> Self {
        self.socket = Some(socket);
        self
    }

    /// Gives the secrets of every connection to `key_log`, for debugging. It ends their secrecy.
    ///
    /// [`KeyLogFile`](crate::KeyLogFile) writes them to the file that `SSLKEYLOGFILE` names.
    pub fn key_log(mut self, key_log: Arc<dyn crate::KeyLog>) -> Self {
        self.settings.diagnostics.key_log = Some(key_log);
        self
    }

    /// Writes quinn's qlog trace of every connection to `writer`, which should be buffered.
    #[cfg(feature = "qlog")]
    pub fn qlog(mut self, writer: impl std::io::Write + Send + Sync + 'static) -> Self {
        self.settings.diagnostics.qlog = Some(Box::new(writer));
        self
    }

    /// Replaces the clock and the randomness.
    pub fn env(mut self, env: Env) -> Self {
        self.settings.env = env;
        self
    }

    /// Replaces the pool that encapsulations run on.
    pub fn workers(mut self, workers: impl Workers) -> Self {
        self.settings.workers = Arc::new(workers);
        self
    }

    /// Opens the socket. Call it inside a tokio runtime.
    pub fn build(self) -> Result<Client, SetupError> {
        let (mut settings, peers, socket) = (self.settings, self.peers, self.socket);
        #[cfg(feature = "dns")]
        if let Some(source) = self.dns {
            let finder = dns::Finder::new(source, settings.roots.clone(), settings.env.clone());
            settings.resolver = Arc::new(finder);
        }
        protocol::check_alpns(&settings.alpns)?;
        if settings.post_quantum && settings.handshake != Handshake::Bloom {
            return Err(SetupError::invalid(
                "only the bloom handshake has post-quantum keys",
            ));
        }
        #[cfg(feature = "optls")]
        if settings.identity.is_some() && settings.handshake == Handshake::Optls {
            return Err(SetupError::invalid(
                "the optls handshake authenticates only the server, so it cannot use a client key",
            ));
        }
        settings.diagnostics.start(&mut settings.transport);
        let socket = socket
            .map_or_else(|| socket::register(socket::bind_any()?), Ok)
            .map_err(SetupError::Socket)?;
        let mut config = adapter::endpoint_config([settings.handshake.version()]);
        config.rng_seed(Some(settings.env.random_bytes()));
        let endpoint =
            Endpoint::new_with_abstract_socket(config, None, socket, Arc::new(HoldingRuntime));
        let endpoint = endpoint.map_err(SetupError::Socket)?;
        let dialer = Arc::new(Dialer {
            settings,
            endpoint,
            peers: Mutex::new(peers),
            saving: Mutex::default(),
        });
        Ok(Client(Arc::new(Shared {
            dialer,
            pool: Pool::new(),
        })))
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("handshake", &self.settings.handshake)
            .finish_non_exhaustive()
    }
}
