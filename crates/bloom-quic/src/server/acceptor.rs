//! Accepts connections with the pairings done on a worker pool, off quinn's endpoint lock.
//!
//! A Retry is decided before anything is punctured, and a result goes to exactly one connection.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use firstflight_session::{ServerHandshake, Session, Version, adapter::Handshakes, gate::Gate};
use quinn::{Connecting, Incoming};

use super::{
    ServerConfig,
    admission::{Doorman, Prefix},
    decision::Threads,
    states::{ExpectHello, Pairing},
};
use crate::{
    Priority, VERSION, Workers, lock,
    message::{Hello, Intent},
};

/// Stands in for [`Incoming::accept`] on an endpoint that serves this handshake.
#[derive(Clone)]
pub struct Acceptor {
    pub(super) config: Arc<ServerConfig>,
    pub(super) gate: Arc<Gate>,
    pub(super) handshakes: Handshakes,
    /// The settings for a connection whose hello may puncture a key, but gets no pairing.
    pub(super) admitted: Arc<quinn::ServerConfig>,
    pub(super) workers: Arc<dyn Workers>,
    pub(super) doorman: Arc<Mutex<Doorman>>,
}

impl Acceptor {
    /// Takes `incoming`, of any handshake. Call it in order of arrival, and spawn the futures. No work
    /// starts until one is polled.
    ///
    /// The result is `None` if the client was sent a Retry, or its first packet was unusable.
    pub fn accept(
        &self,
        incoming: Incoming,
    ) -> impl Future<Output = Option<Connecting>> + Send + use<> {
        let hello = self.gate.hello(&incoming);
        let hello = hello.filter(|hello| hello.version == VERSION);
        self.clone()
            .admit(incoming, hello.map(|hello| hello.message))
    }

    async fn admit(self, incoming: Incoming, hello: Option<Bytes>) -> Option<Connecting> {
        let prefix = Prefix::from(incoming.remote_address().ip());
        let intent = hello
            .as_ref()
            .and_then(|hello| Some(Hello::decode(hello).ok()?.intent));
        let punctures = intent.as_ref().is_some_and(Intent::punctures);
        let is_offer = matches!(intent, Some(Intent::Kem(_)));

        let now = self.config.env.clock.monotonic();
        let is_admitted = incoming.remote_address_validated()
            || (punctures && lock(&self.doorman).trusts_unvalidated(prefix, now));
        let opening = hello
            .filter(|_| is_offer && is_admitted)
            .and_then(|hello| self.open(hello, prefix));

        let connecting = match opening {
            Some(opening) => incoming.accept_with(opening.await?),
            None if is_admitted => incoming.accept_with(self.admitted),
            None if punctures => {
                super::telemetry::sent_retry();
                drop(incoming.retry());
                return None;
            }
            None => incoming.accept(),
        };
        connecting.inspect_err(super::telemetry::unusable).ok()
    }

    /// Stands in for [`Incoming::refuse`].
    pub fn refuse(&self, incoming: Incoming) {
        // The gate matches hellos to connections by their order.
        drop(self.gate.hello(&incoming));
        incoming.refuse();
    }

    /// Opens the offer in `hello` on the pool, and gives the settings for the one connection that may
    /// use the result. It is `None` while the pool is behind.
    fn open(
        &self,
        hello: Bytes,
        prefix: Prefix,
    ) -> Option<impl Future<Output = Option<Arc<quinn::ServerConfig>>> + use<>> {
        let ahead = lock(&self.doorman).enter(prefix)?;
        let place = Place(self.doorman.clone(), prefix);
        let threads = if ahead == 0 && self.workers.parallelism() > 1 {
            Threads::Two
        } else {
            Threads::One
        };
        let (config, handshakes, settings) = (
            self.config.clone(),
            self.handshakes.clone(),
            self.admitted.clone(),
        );
        Some(self.workers.run(Priority::Foreground, move || {
            let pairing = match Hello::decode(&hello) {
                Ok(Hello {
                    greeting,
                    intent: Intent::Kem(offer),
                }) => Pairing::Done(
                    hello.clone(),
                    Box::new(config.open_kem(&greeting, &offer, threads)),
                ),
                _ => Pairing::Skip,
            };
            drop(place);
            Decided::new(&config, pairing).within(handshakes, &settings)
        }))
    }
}

/// A place in the pool, given back on drop.
struct Place(Arc<Mutex<Doorman>>, Prefix);

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.0).leave(self.1);
    }
}

/// The handshake with no pairing left to do. Its first connection takes the result, if it has one.
pub(super) struct Decided {
    config: Arc<ServerConfig>,
    pairing: Mutex<Pairing>,
}

impl Decided {
    pub(super) fn new(config: &Arc<ServerConfig>, pairing: Pairing) -> Self {
        Self {
            config: config.clone(),
            pairing: Mutex::new(pairing),
        }
    }

    /// A copy of `settings` that serves this beside the other `handshakes`.
    pub(super) fn within(
        self,
        handshakes: Handshakes,
        settings: &quinn::ServerConfig,
    ) -> Arc<quinn::ServerConfig> {
        let mut settings = settings.clone();
        settings.crypto = Arc::new(handshakes.with(Arc::new(self)));
        Arc::new(settings)
    }
}

impl ServerHandshake for Decided {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        let pairing = match &mut *lock(&self.pairing) {
            Pairing::Unadmitted(doorman) => Pairing::Unadmitted(doorman.clone()),
            pairing => std::mem::replace(pairing, Pairing::Skip),
        };
        Box::new(ExpectHello {
            config: self.config.clone(),
            parameters,
            pairing,
        })
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor")
            .field("config", &self.config)
            .field("handshakes", &self.handshakes)
            .finish_non_exhaustive()
    }
}
