//! One request, from its first byte to the acknowledgment of its reply, within limits of time and
//! memory.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use firstflight_record::Id;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::builder::Limits;
use crate::{BoxError, Connection, RecvStream, SendStream, protocol::status};

/// A message up to this size is never refused for lack of memory. quinn's windows bound those.
const SMALL: usize = 16 << 10;
/// All larger messages together may fill this many of the largest size.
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
    running: Semaphore,
    /// A permit for every [`SMALL`] bytes of the messages in memory, beyond the first of each.
    memory: Semaphore,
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
        let memory = (limits.message.max(16 << 20) / SMALL)
            .saturating_mul(LARGE_MESSAGES)
            .min(Semaphore::MAX_PERMITS);
        Self {
            handler,
            limits,
            running: Semaphore::new(limits.requests as usize),
            memory: Semaphore::new(memory),
        }
    }

    pub(super) async fn answer(
        self: Arc<Self>,
        connection: Connection,
        mut send: SendStream,
        recv: RecvStream,
    ) {
        let deadline = crate::task::deadline(self.limits.timeout);
        let mut memory = Vec::new();
        let (status, body) = match self.run(connection, recv, &mut memory, deadline).await {
            Ok(body) => (status::DONE, body),
            Err(refusal) => refusal,
        };
        crate::telemetry::answered(status);
        let reply = async {
            send.send_all(&mut [vec![status].into(), body]).await?;
            send.acknowledged().await
        };
        if timeout_at(deadline + LAST_WORD, reply).await.is_err() {
            send.reset(0);
        }
    }

    async fn run<'a>(
        &'a self,
        connection: Connection,
        recv: RecvStream,
        memory: &mut Vec<SemaphorePermit<'a>>,
        deadline: Instant,
    ) -> Result<Bytes, Refusal> {
        let early = recv.is_early();
        let admission = async {
            Ok((
                self.read(recv, memory).await?,
                self.running.acquire().await.map_err(|_| BUSY)?,
            ))
        };
        let (body, _running) = timeout_at(deadline, admission).await.unwrap_or(Err(BUSY))?;

        let reply = (self.handler)(Request {
            body,
            peer: connection.peer(),
            early,
            connection,
        });
        let reply = timeout_at(deadline, guarded(reply))
            .await
            .map_err(|_| failed("the handler timed out"))?
            .map_err(failed)?;
        if reply.len() > self.limits.message {
            return Err(failed(format!(
                "the reply is over the limit of {} bytes",
                self.limits.message
            )));
        }
        self.charge(reply.len(), memory)
            .ok_or_else(|| failed("the server has no room for the reply"))?;
        Ok(reply)
    }

    async fn read<'a>(
        &'a self,
        mut recv: RecvStream,
        memory: &mut Vec<SemaphorePermit<'a>>,
    ) -> Result<Bytes, Refusal> {
        let mut body = Vec::new();
        while let Some(chunk) = recv.read_chunk().await.map_err(|_| BUSY)? {
            if chunk.len() > self.limits.message - body.len() {
                return Err((
                    status::TOO_LARGE,
                    (self.limits.message as u64).to_be_bytes().to_vec().into(),
                ));
            }
            self.charge(body.len() + chunk.len(), memory).ok_or(BUSY)?;
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Tops up `held` to cover a message of `len` bytes.
    fn charge<'a>(&'a self, len: usize, held: &mut Vec<SemaphorePermit<'a>>) -> Option<()> {
        while held.len() < len.saturating_sub(1) / SMALL {
            held.push(self.memory.try_acquire().ok()?);
        }
        Some(())
    }
}

/// Turns a panic into an error. Its message may hold anything, so the caller is not sent it.
async fn guarded(mut reply: Reply) -> Result<Bytes, BoxError> {
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| reply.as_mut().poll(cx)))
            .unwrap_or_else(|_| Poll::Ready(Err("the handler panicked".into())))
    })
    .await
}
