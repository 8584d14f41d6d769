//! Asks one address who is there, with a handshake that carries no data.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bloom_quic::ClientConfig;
use firstflight::{
    Cause, Identity, Record, Target,
    quinn::{Connection, Endpoint},
    record::Roots,
    session::{Clock, SystemClock, adapter::client_endpoint},
};
use tokio::time::timeout;

/// How long a handshake may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(4);

/// Whom to expect, and what to present.
#[derive(Debug)]
pub(crate) struct Probe {
    pub(crate) target: Target,
    pub(crate) roots: Option<Roots>,
    pub(crate) identity: Option<Identity>,
    pub(crate) alpn: String,
}

/// What an authenticated node said.
pub(crate) struct Greeting {
    /// It is `None` while the node makes its first key.
    pub(crate) record: Option<Record>,
    /// By how many seconds the node's clock is ahead of this machine's.
    pub(crate) clock_lead: i64,
    pub(crate) connection: Connection,
    endpoint: Endpoint,
}

impl Probe {
    /// Connects from a new port, so that a load balancer chooses anew.
    pub(crate) async fn greet(&self, address: SocketAddr) -> Result<Greeting, Cause> {
        let mut config = match (self.target.ids(), &self.roots) {
            ([], Some(roots)) => ClientConfig::for_name(self.target.host(), roots.clone()),
            (ids, _) => ClientConfig::new(ids.iter().copied()),
        };
        if let Some(identity) = &self.identity {
            config = config.with_identity(identity.clone());
        }
        let config = Arc::new(config.with_alpns([&self.alpn]));
        let endpoint = client_endpoint(any_port(address), config.attempt()).map_err(unusable)?;
        let connecting = endpoint.connect(address, self.target.host());
        let connected = timeout(PATIENCE, connecting.map_err(unusable)?).await;
        let connection = connected.map_err(|_| Cause::TimedOut)??;
        let lead = (config.server_time().as_secs()).wrapping_sub(SystemClock.wall().as_secs());
        Ok(Greeting {
            record: config.record(),
            clock_lead: lead as i64,
            connection,
            endpoint,
        })
    }
}

impl Greeting {
    /// Tells the node, so that it does not wait for the connection to time out.
    pub(crate) async fn close(self) {
        self.connection.close(0u32.into(), b"");
        drop(timeout(Duration::from_millis(50), self.endpoint.wait_idle()).await);
    }
}

/// A local address from which `remote` can be reached.
pub(crate) fn any_port(remote: SocketAddr) -> SocketAddr {
    match remote {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

pub(crate) fn unusable(error: impl ToString) -> Cause {
    Cause::Unsupported(error.to_string())
}
