//! Takes each connection from its first packet to the application, or to an authenticated refusal.

use std::{pin::Pin, sync::Arc, time::Duration};

use bloom_quic::Acceptor;
use firstflight_session::adapter::Negotiated;
use quinn::{Connecting, Endpoint, Incoming};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use super::{
    access::Access,
    hosts::{Host, Place, Places},
    lobby::Lobby,
    pace::Pace,
};
use crate::{
    Cause, Connection, EarlyStatus, Handshake,
    connection::Settled,
    protocol::Close,
    task::{Task, now},
    telemetry,
};

/// From this many handshakes on, waiting or in progress, the listener lets other tasks run after
/// each of its steps.
const YIELD_ABOVE: usize = 64;
/// From this many on, a client must first prove its address with a Retry.
const RETRY_ABOVE: usize = 512;
/// From this many on, new clients are refused.
pub(super) const MAX_HANDSHAKES: usize = 4096;
/// The time for a handshake, its authorisation, and its wait for the application together.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The semaphore lets a shutdown wait for every connection, and the place is its host's.
type Permit = (OwnedSemaphorePermit, Place);

/// A client that has its places, and whose handshake has yet to start.
struct Arrival {
    /// Its first poll starts the handshake.
    accepting: Pin<Box<dyn Future<Output = Option<Connecting>> + Send>>,
    turn: Place,
    permit: Option<Permit>,
    span: tracing::Span,
}

pub(super) struct Listener {
    pub(super) acceptor: Acceptor,
    pub(super) access: Access,
    pub(super) connections: Arc<Semaphore>,
    pub(super) places: Places,
    pub(super) pace: Pace,
    /// It is closed when the server starts to shut down.
    pub(super) queue: mpsc::Sender<Connection>,
}

impl Listener {
    pub(super) async fn run(self, endpoint: Endpoint) {
        let listener = Arc::new(self);
        let turns = Places::new(MAX_HANDSHAKES);
        let (mut waiting, mut started) = (Lobby::new(), JoinSet::new());
        loop {
            let load = waiting.len() + started.len();
            tokio::select! {
                biased;
                Some(_) = started.join_next() => continue,
                () = listener.pace.ready(), if waiting.len() > 0 => {
                    started.spawn(listener.start(waiting.pop().expect("one is waiting")));
                }
                incoming = endpoint.accept() => {
                    let Some(incoming) = incoming else { return };
                    let host = Host::from(incoming.remote_address().ip());
                    if load >= RETRY_ABOVE && !incoming.remote_address_validated() {
                        telemetry::sent_retry();
                        drop(incoming.retry());
                    } else if let Some(arrival) = listener.receive(incoming, host, &turns) {
                        waiting.push(host, arrival);
                    }
                }
            }
            if load >= YIELD_ABOVE {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Refuses `incoming` unless its host may have another handshake, and another connection.
    fn receive(
        self: &Arc<Self>,
        incoming: Incoming,
        host: Host,
        turns: &Places,
    ) -> Option<Arrival> {
        let turn = turns.take(host);
        // While it shuts down, the server answers only to say so, which needs no permit.
        let permit = self.connections.clone().try_acquire_owned().ok();
        let permit = permit.zip(self.places.take(host));
        if turn.is_none() || (permit.is_none() && !self.queue.is_closed()) {
            telemetry::turned_away(Close::Busy);
            self.acceptor.refuse(incoming);
            return None;
        }
        let span = tracing::debug_span!("accept", remote = %incoming.remote_address());
        let (listener, accepting) = (self.clone(), self.acceptor.accept(incoming));
        Some(Arrival {
            accepting: Box::pin(async move { listener.pace.charge(accepting).await }),
            turn: turn?,
            permit,
            span,
        })
    }

    /// Takes the first step now, so that its cost is known before the next handshake starts.
    fn start(self: &Arc<Self>, arrival: Arrival) -> impl Future<Output = Option<()>> + use<> {
        let Arrival {
            mut accepting,
            turn,
            permit,
            span,
        } = arrival;
        let first = span.in_scope(|| now(&mut accepting));
        let listener = self.clone();
        async move {
            let _turn = turn;
            let connecting = match first {
                Some(connecting) => connecting,
                None => accepting.await,
            };
            listener.handshake(connecting?, permit).await
        }
        .instrument(span)
    }

    async fn handshake(&self, mut connecting: Connecting, permit: Option<Permit>) -> Option<()> {
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        // quinn may hand over a connection before the last datagram of a long hello. A failure
        // shows again below.
        drop(timeout_at(deadline, connecting.handshake_data()).await);
        let (quinn, established) = connecting.into_0rtt().ok()?;
        let mut established = Some(established);
        let negotiated = Negotiated::of(&quinn);
        // An accepted offer has said who the client is. Otherwise only the whole handshake does.
        let early = match negotiated
            .as_ref()
            .is_some_and(|negotiated| negotiated.early_accepted)
        {
            true => EarlyStatus::Accepted,
            false => {
                let failure = match timeout_at(deadline, established.take()?).await {
                    Ok(_) => quinn.close_reason().map(Cause::from),
                    Err(_) => Some(Cause::TimedOut),
                };
                if let Some(cause) = failure {
                    telemetry::greeted(&quinn, Err(&cause));
                    return None;
                }
                EarlyStatus::None
            }
        };
        telemetry::greeted(&quinn, Ok(early));

        let settled = Settled::new(quinn.clone(), early);
        let result = timeout_at(deadline, self.admit(settled, permit)).await;
        // A close is authenticated only once the handshake is complete.
        if let Some(established) = established
            && timeout_at(deadline, established).await.is_err()
        {
            quinn.close(0u32.into(), b"the handshake timed out");
        }
        if let Err(close) = result.unwrap_or(Err(Close::Busy)) {
            telemetry::turned_away(close);
            close.send(&quinn);
        }
        Some(())
    }

    async fn admit(&self, settled: Settled, permit: Option<Permit>) -> Result<(), Close> {
        if !self.access.permits(settled.peer).await {
            tracing::debug!(client = ?settled.peer, "refused a client");
            return Err(Close::Refused);
        }
        let place = self
            .queue
            .reserve()
            .await
            .map_err(|_| Close::ShuttingDown(Some(0)))?;
        let quinn = settled.quinn.clone();
        let handshake = Handshake::of(Negotiated::of(&quinn).as_ref());
        let revocation = self.access.revocation(settled.peer).map(|revoked| {
            Task::spawn(async move {
                revoked.await;
                telemetry::turned_away(Close::Revoked);
                Close::Revoked.send(&quinn);
            })
        });
        place.send(Connection::settled(
            handshake,
            settled,
            (permit, revocation, telemetry::Admitted::new()),
        ));
        Ok(())
    }
}

/// Closes a connection that may still be in its handshake, in a way that its client can believe.
pub(crate) async fn dismiss(connection: &Connection, close: Close) {
    let Some(Settled { quinn, .. }) = connection.get() else {
        return;
    };
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    while quinn.stats().frame_tx.handshake_done == 0
        && quinn.close_reason().is_none()
        && Instant::now() < deadline
    {
        sleep(Duration::from_millis(5)).await;
    }
    close.send(quinn);
}
