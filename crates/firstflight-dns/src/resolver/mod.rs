//! Looks up a target's addresses and records together.
//!
//! A lookup is bounded in time and in queries, and fails only if it finds no address at all. Records
//! are asked for over UDP alone, since a TCP handshake would spend the round trip that they save.

mod diagnosis;
mod fetch;
mod found;
mod problem;
mod walk;

use std::net::SocketAddr;
use std::time::Duration;

use firstflight_record::{Roots, Target};
use firstflight_session::Env;
use hickory_resolver::config::{
    ConnectionConfig, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts,
};

pub use self::diagnosis::Diagnosis;
use self::fetch::Stub;
pub use self::found::{Candidate, Found};
pub use self::problem::{LookupError, Problem};
use self::walk::Depth;

/// Finds services through a recursive DNS resolver. Clones share a cache of answers.
///
/// The [crate's example](crate) shows one in use.
#[derive(Clone, Debug)]
pub struct Resolver {
    stub: Stub,
    roots: Option<Roots>,
    env: Env,
    sample: usize,
    patience: Duration,
    timeout: Duration,
}

impl Resolver {
    /// Uses the system's resolvers, search domains and hosts file.
    pub fn system() -> Result<Self, LookupError> {
        let (config, options) = hickory_resolver::system_conf::read_system_conf()
            .map_err(|error| LookupError::Setup(error.to_string()))?;
        Self::from_config(config, options)
    }

    /// Uses these resolvers and nothing else.
    pub fn new(servers: impl IntoIterator<Item = SocketAddr>) -> Result<Self, LookupError> {
        let mut options = ResolverOpts::default();
        options.use_hosts_file = ResolveHosts::Never;
        Self::from_config(config_of(servers), options)
    }

    fn from_config(config: ResolverConfig, options: ResolverOpts) -> Result<Self, LookupError> {
        if config.name_servers.is_empty() {
            return Err(LookupError::Setup("no resolver is named".into()));
        }
        Ok(Self {
            stub: Stub::new(config, options).map_err(|e| LookupError::Setup(e.to_string()))?,
            roots: None,
            env: Env::default(),
            sample: 3,
            patience: Duration::from_secs(1),
            timeout: Duration::from_secs(5),
        })
    }

    /// Trusts these authorities to bind names, so that a target needs no id.
    #[must_use]
    pub fn with_roots(mut self, roots: Roots) -> Self {
        self.roots = Some(roots);
        self
    }

    /// Replaces the clock that judges records, and the randomness that picks nodes.
    #[must_use]
    pub fn with_env(mut self, env: Env) -> Self {
        self.env = env;
        self
    }

    /// Sets how long a lookup that has an address waits for its other answers: 1 s by default.
    ///
    /// Once it has the record of the node that it picked first, it waits a tenth as long.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Sets the most time that a lookup or a diagnosis takes: 5 s by default.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Finds where `target` is, and its records if it is of a form that has them in DNS.
    ///
    /// Each call picks nodes anew. Answers are cached for their TTL, but signatures are checked on
    /// every call, so keep a result for [`Found::valid_for`] if you connect often.
    pub async fn lookup(&self, target: &Target) -> Result<Found, LookupError> {
        let found = walk::run(self, target, Depth::Sample).await;
        if !found.candidates().is_empty() {
            return Ok(found);
        }
        Err(LookupError::NoAddress {
            host: target.host().to_owned(),
            problems: found.problems,
        })
    }

    /// Fetches the record of every node, up to 256, and says what is wrong.
    pub async fn diagnose(&self, target: &Target) -> Diagnosis {
        let found = walk::run(self, target, Depth::Everything).await;
        Diagnosis::new(target, found)
    }

    /// Forgets every cached answer, as after a change of network.
    pub fn clear_cache(&self) {
        self.stub.clear_cache();
    }
}

fn config_of(servers: impl IntoIterator<Item = SocketAddr>) -> ResolverConfig {
    let servers = servers.into_iter().map(|server| {
        let mut connections = vec![ConnectionConfig::udp(), ConnectionConfig::tcp()];
        connections.iter_mut().for_each(|c| c.port = server.port());
        NameServerConfig::new(server.ip(), true, connections)
    });
    ResolverConfig::from_name_servers(servers.collect())
}

#[cfg(all(test, feature = "mock"))]
mod tests {
    use super::*;
    use crate::mock::MockServer;

    #[tokio::test]
    async fn a_search_domain_does_not_hide_a_truncated_answer() {
        let server = MockServer::start("example.test").await.unwrap();
        for host in 0..200 {
            server.add_address("api.example.test", [10, 0, 0, host].into());
        }
        let mut config = config_of([server.address()]);
        config.add_search("example.test.".parse().unwrap());
        let resolver = Resolver::from_config(config, ResolverOpts::default()).unwrap();
        let found = resolver.lookup(&"api.example.test".parse().unwrap()).await;
        assert_eq!(found.unwrap().addresses().len(), 64);
    }
}
