//! Tests that run twice: against the mock server, and against real ones in `cargo xtask interop`.
//!
//! The zone is `fixtures/example.test.zone`. Each test has its own names in it.

mod faults;
mod fleet;
mod relay;
mod single;

use std::net::SocketAddr;
use std::time::Duration;

use firstflight_dns::{Found, Resolver, Rfc2136, TsigKey, ZonePublisher};
use firstflight_record::{Identity, Record, RecordBuilder, Target};
use firstflight_session::delivery::NodeId;
use firstflight_session::{Env, UnixTime, Version};

/// Longer than any test, so that a slow machine changes no result.
pub(crate) const LONG: Duration = Duration::from_secs(60);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

/// The servers under test.
pub(crate) struct Dns {
    pub(crate) primary: SocketAddr,
    pub(crate) resolver: SocketAddr,
    pub(crate) key_file: String,
    /// Whatever keeps them running.
    pub(crate) _running: Box<dyn Send>,
}

impl Dns {
    fn store(&self) -> Rfc2136 {
        Rfc2136::new(self.primary, TsigKey::parse(&self.key_file).unwrap()).with_timeout(LONG)
    }

    /// Its short TTL lets a test see changes through a cache.
    fn publisher(&self, label: &str) -> ZonePublisher<Rfc2136> {
        let publisher = ZonePublisher::new(&format!("{label}.example.test"), self.store());
        publisher.unwrap().with_ttl(Duration::from_secs(1))
    }

    fn resolver(&self) -> Resolver {
        patient(Resolver::new([self.resolver]).unwrap())
    }

    async fn lookup(&self, label: &str) -> Found {
        self.resolver().lookup(&target(label)).await.unwrap()
    }

    /// Looks up until the resolver's cache has caught up and the result passes `test`.
    async fn eventually(&self, label: &str, test: impl Fn(&Found) -> bool) -> Found {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(20);
        loop {
            let found = self.lookup(label).await;
            if test(&found) {
                return found;
            }
            assert!(tokio::time::Instant::now() < deadline, "{found:#?}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

pub(crate) fn patient(resolver: Resolver) -> Resolver {
    resolver.with_patience(10 * LONG).with_timeout(LONG)
}

pub(crate) fn service() -> Identity {
    Identity::from_seed(&[1; 32])
}

pub(crate) fn target(label: &str) -> Target {
    format!("{}@{label}.example.test", service().id())
        .parse()
        .unwrap()
}

pub(crate) fn now() -> UnixTime {
    Env::default().clock.wall()
}

pub(crate) fn address(node: u8) -> SocketAddr {
    ([127, 0, 0, 1], 5000 + u16::from(node)).into()
}

pub(crate) fn builder(node: u8, serial: u64, life: Duration) -> RecordBuilder {
    Record::builder(NodeId([node; 16]), serial, now() - HOUR, now() + life)
        .addresses([address(node)])
}

/// A record of exactly `len` bytes.
pub(crate) fn sized(node: u8, serial: u64, len: usize) -> Record {
    let sign = |fill| {
        let builder = builder(node, serial, HOUR).section(Version(1), vec![serial as u8; fill]);
        builder.sign(&service().into()).unwrap()
    };
    sign(len + 100 - sign(100).as_bytes().len())
}

/// A record of the usual size, which has three parts.
pub(crate) fn record(node: u8, serial: u64) -> Record {
    sized(node, serial, 1700)
}

#[track_caller]
pub(crate) fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

/// The text of every problem, one a line.
pub(crate) fn problems(found: &Found) -> String {
    found.problems().iter().map(|p| format!("{p}\n")).collect()
}
