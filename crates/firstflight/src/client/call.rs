//! One request and its reply. It is sent again only when that cannot run it twice, or the caller has
//! said that twice is harmless.

use std::{future::pending, time::Duration};

use bytes::{Buf, Bytes};
use firstflight_record::Target;
use firstflight_session::ErrorKind;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::Instrument;

use super::{Client, dial::Intent};
use crate::{
    Cause, Connection, EarlyStatus, Error, Handshake, protocol::status, task::deadline, telemetry,
};

/// The most connections that one call tries.
const MAX_TRIES: usize = 4;
/// How long a server may stay silent, beyond a few round trips, before an idempotent call moves on.
const PATIENCE: Duration = Duration::from_millis(500);
/// A handshake that ends at the same deadline gets this long to say what it learned.
const LAST_WORD: Duration = Duration::from_millis(10);
/// The most of a handler's error message that is kept.
const MAX_ERROR_LEN: usize = 1024;

/// A call that has yet to be sent. [`Client::request`] makes it.
///
/// ```
/// use std::time::Duration;
///
/// use firstflight::{Client, EarlyStatus, Identity, Server};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = Server::builder(Identity::generate()).bind("127.0.0.1:0").await?;
/// # let (target, record) = (server.target(), server.record().await);
/// # tokio::spawn(async move { server.serve(|request| async move { Ok(request.body) }).await });
/// let client = Client::builder().record(record).build()?;
/// let call = client.request(&target, "GET /time").idempotent();
/// let response = call.timeout(Duration::from_secs(30)).send().await?;
/// assert_eq!(response.early, EarlyStatus::Accepted);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a call does nothing until it is sent"]
pub struct Call<'a> {
    client: &'a Client,
    target: &'a Target,
    request: Bytes,
    timeout: Duration,
    is_idempotent: bool,
    expected_reply: usize,
}

/// A reply, and how its request travelled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Response {
    /// The handler's reply.
    pub body: Bytes,
    /// The handshake of the connection.
    pub handshake: Handshake,
    /// What became of the request as early data. On a connection that was already open it is `None`.
    pub early: EarlyStatus,
}

impl<'a> Call<'a> {
    pub(super) fn new(client: &'a Client, target: &'a Target, request: Bytes) -> Self {
        let timeout = client.0.dialer.settings.timeout;
        Self {
            client,
            target,
            request,
            timeout,
            is_idempotent: false,
            expected_reply: 0,
        }
    }

    /// Says that the request is harmless to run twice. It is then sent again, to any node, when its
    /// outcome is unknown.
    pub fn idempotent(mut self) -> Self {
        self.is_idempotent = true;
        self
    }

    /// Replaces the client's time limit for this call.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Pads a first flight so that a reply of `bytes`, up to about 9 kB, still takes one round trip.
    /// Without padding that holds up to about 2.2 kB.
    pub fn expect_reply_of(mut self, bytes: usize) -> Self {
        self.expected_reply = bytes;
        self
    }

    /// Sends the request and waits for the reply. If this is dropped, the request may still run.
    pub async fn send(self) -> Result<Response, Error> {
        let span = tracing::debug_span!("call", target = %self.target);
        let result = self.try_all().instrument(span.clone()).await;
        span.in_scope(|| telemetry::called(&result));
        result
    }

    async fn try_all(&self) -> Result<Response, Error> {
        self.client.check_size(&self.request)?;
        let deadline = deadline(self.timeout);
        let (mut tries, mut may_have_run, mut elsewhere) = (0, false, false);
        loop {
            tries += 1;
            let error = match self.try_once(deadline, elsewhere).await {
                Ok(response) => return Ok(response),
                Err(Error::NotDelivered(cause)) if may_have_run => Error::OutcomeUnknown(cause),
                Err(error) => error,
            };
            may_have_run |= matches!(error, Error::OutcomeUnknown(_));
            // A server that is stopping may be gone before it can answer another first flight.
            elsewhere = !self.is_idempotent && matches!(error.cause(), Some(Cause::ShuttingDown));
            let is_safe = self.is_idempotent || !may_have_run;
            if !is_safe
                || !error.cause().is_some_and(may_pass)
                || tries == MAX_TRIES
                || Instant::now() >= deadline
            {
                return Err(error);
            }
            telemetry::calling_again(&error);
        }
    }

    async fn try_once(&self, deadline: Instant, elsewhere: bool) -> Result<Response, Error> {
        let shared = &self.client.0;
        let intent = Intent {
            timeout: deadline.saturating_duration_since(Instant::now()),
            hold: None,
            elsewhere,
            is_idempotent: self.is_idempotent,
            expected_reply: self.expected_reply,
        };
        let connection = timeout_at(
            deadline + LAST_WORD,
            shared.pool.get(&shared.dialer, self.target, intent),
        )
        .await;
        let connection = connection.map_err(|_| Error::NotDelivered(Cause::TimedOut))??;
        let result = tokio::select! {
            biased;
            result = self.exchange(&connection, deadline) => result,
            () = silence(&connection), if self.is_idempotent => Err(Error::OutcomeUnknown(Cause::TimedOut)),
        };
        if result.as_ref().is_err_and(|error| {
            matches!(
                error.cause(),
                Some(Cause::TimedOut | Cause::ShuttingDown | Cause::Restarted)
            )
        }) {
            shared.pool.remove(self.target, &connection);
            shared.dialer.avoid(self.target, &connection);
        }
        result
    }

    async fn exchange(
        &self,
        connection: &Connection,
        deadline: Instant,
    ) -> Result<Response, Error> {
        let streams = timeout_at(deadline, connection.open_bi()).await;
        let (mut send, mut recv) = streams.map_err(|_| Error::NotDelivered(Cause::TimedOut))??;
        let is_early = send.is_early();
        let limit = self.client.0.dialer.settings.max_message;
        let exchange = async {
            // A server that stops reading says why in its reply, and a broken connection does too.
            drop(send.send_all(&mut [self.request.clone()]).await);
            recv.read_all(limit.saturating_add(1).max(MAX_ERROR_LEN + 1))
                .await
        };
        let reply = match timeout_at(deadline, exchange).await {
            Err(_) => match timeout(LAST_WORD, connection.established()).await {
                Ok(Err(error)) => Err(error),
                _ => Err(Error::OutcomeUnknown(Cause::TimedOut)),
            },
            Ok(Err(Error::OutcomeUnknown(Cause::TooLarge(_)))) => {
                Err(Error::OutcomeUnknown(Cause::TooLarge(limit)))
            }
            Ok(reply) => reply,
        };
        let carrier = connection.carrier().filter(|_| is_early);
        // A refusal speaks only of the copy that was sent again.
        let body =
            reply
                .and_then(|reply| read_reply(reply, limit))
                .map_err(|error| match error {
                    Error::NotDelivered(cause)
                        if carrier.is_some_and(|carrier| carrier.is_in_doubt) =>
                    {
                        Error::OutcomeUnknown(cause)
                    }
                    error => error,
                })?;
        let early = carrier.map_or(EarlyStatus::None, |carrier| carrier.early);
        Ok(Response {
            body,
            handshake: connection.handshake(),
            early,
        })
    }
}

fn read_reply(mut reply: Bytes, limit: usize) -> Result<Bytes, Error> {
    match (reply.try_get_u8(), reply) {
        (Ok(status::DONE), body) if body.len() <= limit => Ok(body),
        (Ok(status::DONE), _) => Err(Error::OutcomeUnknown(Cause::TooLarge(limit))),
        (Ok(status::FAILED), text) => Err(Error::Failed(printable(
            &text[..text.len().min(MAX_ERROR_LEN)],
        ))),
        (Ok(status::BUSY), _) => Err(Error::NotDelivered(Cause::Busy)),
        (Ok(status::TOO_LARGE), mut rest) => {
            let limit = rest
                .try_get_u64()
                .ok()
                .and_then(|limit| limit.try_into().ok());
            Err(Error::NotDelivered(Cause::TooLarge(limit.unwrap_or(0))))
        }
        _ => Err(Error::OutcomeUnknown(Cause::Unsupported(
            "the server's reply is not that of `serve`".into(),
        ))),
    }
}

fn printable(text: &[u8]) -> String {
    let escape = |c: char| {
        if c.is_control() {
            c.escape_debug().to_string()
        } else {
            c.to_string()
        }
    };
    String::from_utf8_lossy(text).chars().map(escape).collect()
}

/// Whether another connection might do better.
fn may_pass(cause: &Cause) -> bool {
    match cause {
        Cause::ShuttingDown
        | Cause::Idle
        | Cause::Restarted
        | Cause::TimedOut
        | Cause::Closed(_) => true,
        Cause::Handshake(error) => matches!(
            error.kind(),
            ErrorKind::OutcomeUnknown | ErrorKind::Internal
        ),
        _ => false,
    }
}

/// Ends when an established connection has stopped answering. A slow handler does not count.
async fn silence(connection: &Connection) {
    let Ok(quinn) = connection.underlying().await else {
        return pending().await;
    };
    let received = || quinn.stats().udp_rx.datagrams;
    let sent = || quinn.stats().udp_tx.datagrams;
    loop {
        let before = received();
        sleep(PATIENCE).await;
        if received() != before {
            continue;
        }
        // A live server acknowledges a stream that is opened and abandoned, and ignores it.
        if timeout(Duration::ZERO, connection.open_bi()).await.is_err() {
            // Every stream is in use. The server owes an answer only if quinn sends something.
            let sent_before = sent();
            sleep(PATIENCE).await;
            if sent() == sent_before {
                continue;
            }
        }
        sleep(PATIENCE + 6 * quinn.rtt()).await;
        if received() == before {
            return;
        }
    }
}
