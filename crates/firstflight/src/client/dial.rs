//! Makes a connection, racing over a target's addresses without ever delivering early data twice.
//!
//! An offer goes to one address only. Each later address gets a withdrawal of that offer, and its
//! handshake completes only if the verdict allows resending. So whichever handshake completes first
//! can carry the data.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use bloom_quic::{Attempt, Offered};
use firstflight_record::Target;
use firstflight_session::{ErrorKind, delivery::Fate};
use quinn::{ConnectError, Connecting, ConnectionError, ConnectionId, ZeroRttAccepted};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tracing::Instrument;

use super::{Candidate, Dialer, config::Config, peer::Peer, runtime};
use crate::{
    Cause, Connection, EarlyStatus, Error,
    connection::{
        Outcome, Settled,
        early::{Driver, Early},
    },
    task::{Task, deadline, lock},
    telemetry,
};

/// How long an address has to itself before the next is tried (RFC 8305, section 5).
const HEAD_START: Duration = Duration::from_millis(250);
/// The most addresses that one connection tries.
const MAX_ADDRESSES: usize = 16;

/// What a connection is for.
#[derive(Clone, Copy, Default)]
pub(super) struct Intent {
    pub(super) timeout: Duration,
    /// The longest that the first packet waits for data. With `None` the caller is sure to write.
    pub(super) hold: Option<Duration>,
    /// All of its early data may be delivered twice.
    pub(super) is_idempotent: bool,
    pub(super) expected_reply: usize,
    /// A server has said that it is stopping, so addresses that have failed are left out.
    pub(super) elsewhere: bool,
}

/// A handshake that has been set up. It sends nothing until its driver runs.
struct Started {
    connecting: Connecting,
    driver: Driver,
}

type Finished = (Arc<Peer>, Result<Settled, ConnectionError>);

struct Race {
    dialer: Arc<Dialer>,
    intent: Intent,
    deadline: Instant,
    waiting: VecDeque<Arc<Peer>>,
    running: JoinSet<Finished>,
    tried: Vec<Arc<Peer>>,
    /// The offer that carries early data, and every attempt that may learn its fate.
    offer: Option<(Offered, Vec<Arc<Attempt>>)>,
    cause: Option<Cause>,
}

impl Dialer {
    pub(super) async fn candidates(&self, target: &Target) -> Result<VecDeque<Arc<Peer>>, Error> {
        let found = match target.address() {
            Some(address) => Ok(vec![Candidate::new(address, None)]),
            None => self.settings.resolver.resolve(target).await,
        };
        let found = found.map_err(|error| Error::NotDelivered(Cause::Resolve(Arc::new(error))))?;
        let mut known = lock(&self.peers);
        let peers = found
            .into_iter()
            .take(MAX_ADDRESSES)
            .map(|candidate| known.get(target, candidate, &self.settings));
        let mut peers = peers
            .collect::<Result<Vec<_>, _>>()
            .map_err(Error::NotDelivered)?;
        peers.sort_by_cached_key(|peer| peer.rank(&self.settings));
        Ok(peers.into())
    }

    pub(super) async fn connect(
        self: &Arc<Self>,
        target: &Target,
        intent: Intent,
    ) -> Result<Connection, Error> {
        let (deadline, usual) = (deadline(intent.timeout), deadline(self.settings.timeout));
        let mut waiting = timeout_at(deadline, self.candidates(target))
            .await
            .map_err(|_| Error::NotDelivered(Cause::TimedOut))??;
        if intent.elsewhere {
            waiting.retain(|peer| peer.failed(&self.settings).is_none());
            if waiting.is_empty() {
                return Err(Error::NotDelivered(Cause::ShuttingDown));
            }
        }
        let mut race = Race {
            dialer: self.clone(),
            intent,
            deadline,
            waiting,
            running: JoinSet::new(),
            tried: Vec::new(),
            offer: None,
            cause: None,
        };
        let handshake = self.settings.handshake;
        let span = tracing::debug_span!("connect", %target);
        let Some((early, driver)) = race.start_first().await else {
            return Ok(Connection::settled(
                handshake,
                race.run().instrument(span).await?,
                (),
            ));
        };

        // Calls with more time may join this first flight. Each keeps to its own deadline.
        race.deadline = deadline.max(usual);
        let outcome = Arc::new(Outcome::new());
        let task = Task::spawn({
            let (early, outcome) = (early.clone(), outcome.clone());
            async move {
                drop(timeout(intent.hold.unwrap_or(Duration::MAX), early.departure()).await);
                early.drive(driver);
                early
                    .settle(race.run().instrument(span).await, &outcome)
                    .await;
            }
        });
        Ok(Connection::early(handshake, early, outcome, task))
    }

    /// Sends the next connection to `target` elsewhere than `connection` went, if it can go elsewhere.
    pub(super) fn avoid(&self, target: &Target, connection: &Connection) {
        if let Some(address) = connection.remote_address()
            && let Ok(peer) =
                lock(&self.peers).get(target, Candidate::new(address, None), &self.settings)
        {
            peer.set_healthy(false, &self.settings);
        }
    }

    fn start(&self, peer: &Peer, mut config: quinn::ClientConfig) -> Result<Started, Cause> {
        let env = self.settings.env.clone();
        config.transport_config(self.settings.transport.clone());
        config.initial_dst_cid_provider(Arc::new(move || {
            ConnectionId::new(&env.random_bytes::<16>())
        }));
        match runtime::hold(|| {
            self.endpoint
                .connect_with(config, peer.address, peer.target.host())
        }) {
            (Ok(connecting), Some(driver)) => Ok(Started { connecting, driver }),
            (Ok(_), None) => unreachable!("quinn spawns a connection's driver inside `connect`"),
            (Err(ConnectError::InvalidServerName(cause)), _) => Err(Cause::Unsupported(cause)),
            (Err(error), _) => Err(Cause::Unsupported(error.to_string())),
        }
    }

    /// Notes what a handshake has shown. Even one that failed may have brought a record.
    fn learn(&self, peer: &Peer, result: &Result<Settled, Cause>) {
        if let (Ok(settled), Config::Bloom(config)) = (result, &peer.config) {
            config.observe_round_trip(settled.quinn.rtt());
        }
        let is_impostor = matches!(result, Err(Cause::Handshake(error)) if error.kind() == ErrorKind::WrongServer);
        if is_impostor {
            // Without an offer, the next failure can say that nothing was delivered.
            lock(&self.peers).forget(peer);
        }
        let (Some(cache), Some(record)) = (self.settings.cache.clone(), peer.config.record())
        else {
            return;
        };
        let address = peer.address;
        if is_impostor || cache.peek(address).as_ref() != Some(&record) {
            let mut saving = lock(&self.saving);
            while saving.try_join_next().is_some() {}
            saving.spawn_blocking(move || {
                if is_impostor {
                    cache.remove(address)
                } else {
                    cache.replace(address, record)
                }
            });
        }
    }
}

impl Race {
    /// Starts on the first address that can be used. If it gets an offer, returns its early data's
    /// home and its driver, which has yet to run.
    async fn start_first(&mut self) -> Option<(Arc<Early>, Driver)> {
        loop {
            let peer = self.waiting.pop_front()?;
            peer.prepare(&self.dialer.settings).await;
            let Some((Started { connecting, driver }, attempt)) = self.start(&peer, true) else {
                continue;
            };
            let Some((offered, attempt)) =
                attempt.and_then(|attempt| Some((attempt.offered()?, attempt)))
            else {
                self.run_plain(peer, Started { connecting, driver });
                return None;
            };
            let Ok((quinn, verdict)) = connecting.into_0rtt() else {
                unreachable!("an offer comes with early keys")
            };
            self.offer = Some((offered, vec![attempt.clone()]));
            let early = Early::new(quinn.clone());
            self.running
                .spawn(async move { (peer, judged(quinn, verdict, &attempt).await) });
            return Some((early, driver));
        }
    }

    fn start_next(&mut self) {
        while let Some(peer) = self.waiting.pop_front() {
            if let Some((started, attempt)) = self.start(&peer, false) {
                if let Some((_, attempts)) = &mut self.offer {
                    attempts.extend(attempt);
                }
                return self.run_plain(peer, started);
            }
        }
    }

    fn start(
        &mut self,
        peer: &Arc<Peer>,
        is_first: bool,
    ) -> Option<(Started, Option<Arc<Attempt>>)> {
        let (config, attempt) = match &peer.config {
            Config::Plain(config, _) => (config.clone(), None),
            Config::Bloom(config) => {
                let attempt = match (&self.offer, is_first) {
                    (_, true) => config
                        .attempt()
                        .expecting_reply_of(self.intent.expected_reply),
                    (Some((offered, _)), false) => config.attempt().withdrawing(*offered),
                    (None, false) => config.attempt().without_offer(),
                };
                let attempt = Arc::new(if self.intent.is_idempotent {
                    attempt.idempotent()
                } else {
                    attempt
                });
                (
                    self.dialer
                        .settings
                        .diagnostics
                        .client_config(attempt.clone()),
                    Some(attempt),
                )
            }
        };
        match self.dialer.start(peer, config) {
            Ok(started) => {
                self.tried.push(peer.clone());
                Some((started, attempt))
            }
            Err(cause) => {
                self.cause.get_or_insert(cause);
                None
            }
        }
    }

    fn run_plain(&mut self, peer: Arc<Peer>, started: Started) {
        let early = if self.offer.is_some() {
            EarlyStatus::Resent
        } else {
            EarlyStatus::None
        };
        tokio::spawn(started.driver);
        self.running.spawn(async move {
            (
                peer,
                started
                    .connecting
                    .await
                    .map(|quinn| Settled::new(quinn, early)),
            )
        });
    }

    async fn run(mut self) -> Result<Settled, Error> {
        let mut expiry = pin!(sleep_until(self.deadline));
        let mut failure = None;
        let winner = loop {
            tokio::select! {
                biased;
                finished = self.running.join_next() => {
                    let Some(Ok((peer, result))) = finished else { break None };
                    let result = result.map_err(Cause::from);
                    telemetry::dialed(self.dialer.settings.handshake, result.as_ref());
                    self.dialer.learn(&peer, &result);
                    if matches!(&result, Err(Cause::Handshake(error)) if error.kind() == ErrorKind::OutcomeUnknown) {
                        // That is a healthy node's verdict on another's offer.
                        self.tried.retain(|tried| !Arc::ptr_eq(tried, &peer));
                    }
                    match result {
                        Ok(settled) => break Some((peer, settled)),
                        Err(cause) => failure = failure.or(Some(cause)),
                    }
                }
                () = &mut expiry => {
                    telemetry::dialed(self.dialer.settings.handshake, Err(&Cause::TimedOut));
                    failure.get_or_insert(Cause::TimedOut);
                    break None;
                }
                () = sleep(HEAD_START), if !self.waiting.is_empty() => {}
            }
            self.start_next();
        };

        // Those that had a head start on the winner, and lost, go to the end of the queue.
        let settings = &self.dialer.settings;
        let is_winner = |peer: &Arc<Peer>| {
            winner
                .as_ref()
                .is_some_and(|(winner, _)| Arc::ptr_eq(winner, peer))
        };
        self.tried
            .iter()
            .take_while(|peer| !is_winner(peer))
            .for_each(|peer| peer.set_healthy(false, settings));
        let is_declined = |attempt: &Arc<Attempt>| attempt.fate() == Some(Fate::NotDelivered);
        let may_have_run =
            (self.offer.as_ref()).is_some_and(|(_, attempts)| !attempts.iter().any(is_declined));
        if let Some((peer, mut settled)) = winner {
            peer.set_healthy(true, settings);
            settled.is_in_doubt = may_have_run && settled.early == EarlyStatus::Resent;
            return Ok(settled);
        }
        let nowhere = || Cause::Resolve(Arc::new(std::io::Error::other("it has no address")));
        let cause = failure.or(self.cause).unwrap_or_else(nowhere);
        Err(match may_have_run {
            true => Error::OutcomeUnknown(cause),
            false => Error::NotDelivered(cause),
        })
    }
}

/// The outcome of the handshake that made the offer.
async fn judged(
    quinn: quinn::Connection,
    verdict: ZeroRttAccepted,
    attempt: &Attempt,
) -> Result<Settled, ConnectionError> {
    verdict.await;
    // A connection that was established and then closed still has streams to read.
    let is_established = quinn.handshake_data().is_some();
    match (is_established, attempt.fate()) {
        (true, Some(Fate::Accepted)) => Ok(Settled::new(quinn, EarlyStatus::Accepted)),
        (true, _) => Ok(Settled::new(quinn, EarlyStatus::Resent)),
        (false, _) => Err(quinn.closed().await),
    }
}
