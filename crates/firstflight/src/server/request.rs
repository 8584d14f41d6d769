//! One request, from its first byte to the acknowledgment of its reply, within limits of time and
//! memory.

use std::{
    future::poll_fn,
    net::IpAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use firstflight_record::Id;
use tokio::time::{Instant, timeout_at};

use super::{
    budget::{Budget, Lease},
    builder::Limits,
    turns::{Turn, Turns},
};
use crate::{BoxError, Connection, RecvStream, SendStream, protocol::status};

/// All messages together may fill this many of the largest size.
const LARGE_MESSAGES: usize = 16;
/// How long a reply that says "timed out" has to leave.
const LAST_WORD: Duration = Duration::from_millis(200);

/// What a handler is given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The whole request.
    pub body: Bytes,
    /// The client's authenticated id, unless it is anonymous.
    pub peer: Option<Id>,
    /// Whether the request started in the connection's first flight. It is no replay either way.
    pub early: bool,
    /// The connection that it came on.
    pub connection: Connection,
}

type Reply = Pin<Box<dyn Future<Output = Result<Bytes, BoxError>> + Send>>;
pub(super) type Handler = Box<dyn Fn(Request) -> Reply + Send + Sync>;

pub(super) struct Service {
    handler: Handler,
    limits: Limits,
    running: Turns,
    memory: Budget,
}

/// A status and what follows it.
type Refusal = (u8, Bytes);

const BUSY: Refusal = (status::BUSY, Bytes::new());

fn failed(message: impl ToString) -> Refusal {
    let mut text = message.to_string().into_bytes();
    text.truncate(1024);
    (status::FAILED, text.into())
}

impl Service {
    pub(super) fn new(handler: Handler, limits: Limits) -> Self {
        let memory = limits.message.max(16 << 20).saturating_mul(LARGE_MESSAGES);
        Self {
            handler,
            limits,
            running: Turns::new(limits.requests as usize),
            memory: Budget::new(memory),
        }
    }

    pub(super) async fn answer(
        self: Arc<Self>,
        connection: Connection,
        mut send: SendStream,
        recv: RecvStream,
    ) {
        let deadline = crate::task::deadline(self.limits.timeout);
        let mut memory = self.memory.lease();
        let (status, body) = match self.run(connection, recv, &mut memory, deadline).await {
            Ok(body) => (status::DONE, body),
            Err(refusal) => refusal,
        };
        crate::telemetry::answered(status);
        let reply = async {
            send.send_all(&mut [vec![status].into(), body]).await?;
            send.acknowledged().await
        };
        let sent = timeout_at(deadline + LAST_WORD, memory.unless_revoked(reply));
        if !matches!(sent.await, Ok(Some(_))) {
            send.reset(0);
        }
    }

    async fn run(
        &self,
        connection: Connection,
        recv: RecvStream,
        memory: &mut Lease<'_>,
        deadline: Instant,
    ) -> Result<Bytes, Refusal> {
        let early = recv.is_early();
        let body = timeout_at(deadline, self.read(&connection, recv, memory));
        let body = body.await.unwrap_or(Err(BUSY))?;
        let _running = self.turn(&connection, memory, deadline).await.ok_or(BUSY)?;

        memory.set_pinned(true).ok_or(BUSY)?;
        let reply = (self.handler)(Request {
            body,
            peer: connection.peer(),
            early,
            connection: connection.clone(),
        });
        let reply = timeout_at(deadline, guarded(reply)).await;
        let outcome = reply
            .map_err(|_| failed("the handler timed out"))
            .and_then(|reply| reply.map_err(failed))
            .and_then(|reply| self.check_reply(reply, &connection, memory));
        memory.set_pinned(false);
        outcome
    }

    async fn read(
        &self,
        connection: &Connection,
        mut recv: RecvStream,
        memory: &mut Lease<'_>,
    ) -> Result<Bytes, Refusal> {
        let mut body = Vec::new();
        loop {
            let chunk = memory.unless_revoked(recv.read_chunk()).await;
            let Some(chunk) = chunk.and_then(Result::ok).ok_or(BUSY)? else {
                return Ok(body.into());
            };
            if chunk.len() > self.limits.message - body.len() {
                return Err((
                    status::TOO_LARGE,
                    (self.limits.message as u64).to_be_bytes().to_vec().into(),
                ));
            }
            memory
                .cover(body.len() + chunk.len(), || host(connection))
                .ok_or(BUSY)?;
            body.extend_from_slice(&chunk);
        }
    }

    /// Waits to run a handler, for half the time that is left. One that started later would likely
    /// be cut off, and its caller could not try again.
    async fn turn(
        &self,
        connection: &Connection,
        memory: &Lease<'_>,
        deadline: Instant,
    ) -> Option<Turn<'_>> {
        let now = Instant::now();
        let latest = now + deadline.saturating_duration_since(now) / 2;
        let turn = timeout_at(latest, memory.unless_revoked(self.running.take(connection)));
        turn.await.ok()?.filter(|_| Instant::now() < deadline)
    }

    fn check_reply(
        &self,
        reply: Bytes,
        connection: &Connection,
        memory: &mut Lease<'_>,
    ) -> Result<Bytes, Refusal> {
        if reply.len() > self.limits.message {
            return Err(failed(format!(
                "the reply is over the limit of {} bytes",
                self.limits.message
            )));
        }
        memory
            .cover(reply.len(), || host(connection))
            .ok_or_else(|| failed("the server has no room for the reply"))?;
        Ok(reply)
    }
}

fn host(connection: &Connection) -> Option<IpAddr> {
    connection.remote_address().map(|address| address.ip())
}

/// Turns a panic into an error. Its message may hold anything, so the caller is not sent it.
async fn guarded(mut reply: Reply) -> Result<Bytes, BoxError> {
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| reply.as_mut().poll(cx)))
            .unwrap_or_else(|_| Poll::Ready(Err("the handler panicked".into())))
    })
    .await
}
