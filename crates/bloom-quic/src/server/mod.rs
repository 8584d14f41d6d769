//! The server: its settings, its secret state, and the handshake's states.

mod acceptor;
mod admission;
mod decision;
mod keeper;
mod key;
mod listening;
mod policy;
mod states;
mod telemetry;
#[cfg(test)]
mod theft;
mod tickets;
mod vault;

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use acceptor::Acceptor;
pub use admission::Admission;
use firstflight_record::{Credential, Record, StateDir};
use firstflight_session::{
    Env, Limits, RatchetPolicy, ServerHandshake, Session, Version, collect_alpns, delivery::NodeId,
};
pub use listening::AcceptorBuilder;
pub use policy::{KeyPolicy, KeyPolicyError};
use quinn::TransportConfig;
use tokio::sync::{Notify, watch};

use self::{
    states::{ExpectHello, Pairing},
    vault::Vault,
};
use crate::{VERSION, lock};

/// The server's side of the handshake: one node, with its keys, its tickets and its records.
///
/// It has no key, and so takes no early data on first contact, until [`maintain`](Self::maintain)
/// runs. On an endpoint of its own it computes pairings under quinn's lock, which stalls every other
/// connection for milliseconds. Accept through an [`Acceptor`] to avoid that.
pub struct ServerConfig {
    credential: Credential,
    node: NodeId,
    alpns: Vec<Vec<u8>>,
    addresses: Vec<SocketAddr>,
    limits: Limits,
    early_data: bool,
    post_quantum: bool,
    keys: KeyPolicy,
    time_window: Duration,
    ticket_lifetime: Duration,
    ratchet: RatchetPolicy,
    env: Env,
    vault: Mutex<Vault>,
    /// Other handshakes' sections of the record. Its lock also keeps records in order.
    sections: Mutex<BTreeMap<Version, Vec<u8>>>,
    records: watch::Sender<Option<Record>>,
    /// Wakes [`Self::maintain`].
    attention: Notify,
}

impl ServerConfig {
    /// A new node that signs with `credential`.
    pub fn new(credential: impl Into<Credential>) -> Self {
        let env = Env::default();
        Self {
            credential: credential.into(),
            node: NodeId::generate(&*env.random),
            alpns: Vec::new(),
            addresses: Vec::new(),
            limits: Limits::default(),
            early_data: true,
            post_quantum: false,
            keys: KeyPolicy::default(),
            time_window: Duration::from_secs(60),
            ticket_lifetime: Duration::from_secs(12 * 3600),
            ratchet: RatchetPolicy::default(),
            vault: Mutex::new(Vault::new(None, &env)),
            env,
            sections: Mutex::default(),
            records: watch::Sender::new(None),
            attention: Notify::new(),
        }
    }

    /// Is the node whose id `state` keeps, and holds its lock until the keys are erased.
    ///
    /// Clients whose records predate a restart can then resend silently. Without it each process is a
    /// new node, and their first call has an unknown outcome.
    #[must_use]
    pub fn with_state_dir(mut self, state: StateDir) -> Self {
        self.node = state.node_id();
        self.vault = Mutex::new(Vault::new(Some(state), &self.env));
        self
    }

    /// Replaces the clock and the randomness.
    #[must_use]
    pub fn with_env(mut self, env: Env) -> Self {
        let state = lock(&self.vault).close();
        self.node = state
            .as_ref()
            .map_or_else(|| NodeId::generate(&*env.random), StateDir::node_id);
        self.vault = Mutex::new(Vault::new(state, &env));
        self.env = env;
        self
    }

    /// Speaks these application protocols, and prefers the earlier ones.
    #[must_use]
    pub fn with_alpns(mut self, alpns: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.alpns = collect_alpns(alpns);
        self
    }

    /// Lists these addresses in the record.
    #[must_use]
    pub fn with_addresses(mut self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.addresses = addresses.into_iter().collect();
        self
    }

    /// Puts the flow-control limits of `transport` in the record. Call it if the endpoint does not use
    /// quinn's defaults.
    #[must_use]
    pub fn with_transport(mut self, transport: Arc<TransportConfig>) -> Self {
        self.limits = Limits::of(transport);
        self
    }

    /// With `false`, makes no keys and no tickets. Nodes that share one address need that.
    #[must_use]
    pub fn with_early_data(mut self, enabled: bool) -> Self {
        self.early_data = enabled;
        self
    }

    /// Also serves clients that require ML-KEM-768. It adds 1,184 bytes to the record.
    #[must_use]
    pub fn with_post_quantum(mut self, enabled: bool) -> Self {
        self.post_quantum = enabled;
        self
    }

    /// Sets how keys are sized and replaced.
    #[must_use]
    pub fn with_keys(mut self, keys: KeyPolicy) -> Self {
        self.keys = keys;
        self
    }

    /// Declines an offer whose time is further than this from the server's. The default is 60 s.
    #[must_use]
    pub fn with_time_window(mut self, window: Duration) -> Self {
        self.time_window = window;
        self
    }

    /// Sets how long a chain of tickets lasts. The default is 12 hours, and zero turns tickets off.
    #[must_use]
    pub fn with_ticket_lifetime(mut self, lifetime: Duration) -> Self {
        self.ticket_lifetime = lifetime;
        self
    }

    /// Sets when the ratchet steps.
    #[must_use]
    pub fn with_ratchet(mut self, ratchet: RatchetPolicy) -> Self {
        self.ratchet = ratchet;
        self
    }

    /// The node's current record, from when it has one. Each new key brings a new record.
    pub fn records(&self) -> watch::Receiver<Option<Record>> {
        self.records.subscribe()
    }

    /// Erases every key and ticket, and then lets go of the state directory.
    ///
    /// New handshakes fail from here on, because another process may now speak for this node.
    pub fn close(&self) {
        let state = lock(&self.vault).close();
        drop(state);
        self.attention.notify_one();
    }
}

impl ServerHandshake for ServerConfig {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        Box::new(ExpectHello {
            config: self,
            parameters,
            pairing: Pairing::Here,
        })
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerConfig")
            .field("id", &self.credential.id())
            .field("node", &self.node)
            .finish_non_exhaustive()
    }
}
