//! Answers calls with a handler, within limits on how many run and how many large ones are held.
//!
//! A caller that is slow to send its request takes up no handler's place.

use std::{sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use firstflight_record::Id;
use tokio::{sync::Semaphore, task::JoinSet, time::timeout};

use super::{Connection, Listener};
use crate::{
    proto::CloseReason,
    tunnel::{INITIAL_WINDOW, PIECE_COST},
};

/// The most calls in any state. Further ones wait in the service's backlog.
const MAX_CALLS: usize = 1 << 16;
/// The most calls that are in their handler or sending their reply.
const MAX_RUNNING: usize = 1024;
/// The most calls whose requests are longer than a connection's first window.
const MAX_LARGE: usize = 64;

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// One request of a [`Tunnel::call`](crate::Tunnel::call).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The message.
    pub body: Bytes,
    /// The authenticated user. `None` means anonymous.
    pub user: Option<Id>,
}

impl Listener {
    /// Answers calls with `handler`, each in a task of its own, until the server is closed.
    ///
    /// A handler's error or panic reaches its caller as [`Error::Failed`](crate::Error::Failed), and
    /// harms no other call. A caller that stalls for the settings' timeout is dropped. At most 1,024
    /// calls run at a time, and at most 64 with requests over about 32 KiB.
    pub async fn serve<F, R>(mut self, handler: impl Fn(Request) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<R, BoxError>> + Send + 'static,
        R: AsRef<[u8]> + Send + 'static,
    {
        let service = Arc::new(Service {
            handler,
            patience: self
                .handle
                .update(|state, _| state.endpoint.settings().timeout),
            running: Semaphore::new(MAX_RUNNING),
            large: Semaphore::new(MAX_LARGE),
        });
        let mut calls = JoinSet::new();
        while let Some(connection) = self.accept().await {
            let service = service.clone();
            calls.spawn(async move {
                if let Err(error) = service.answer(connection).await {
                    tracing::debug!("a call failed: {error}");
                }
            });
            while calls.try_join_next().is_some() {}
            if calls.len() >= MAX_CALLS {
                calls.join_next().await;
            }
        }
        while calls.join_next().await.is_some() {}
    }
}

struct Service<H> {
    handler: H,
    patience: Duration,
    running: Semaphore,
    large: Semaphore,
}

impl<H, F, R> Service<H>
where
    H: Fn(Request) -> F,
    F: Future<Output = Result<R, BoxError>>,
    R: AsRef<[u8]>,
{
    async fn answer(&self, mut connection: Connection) -> Result<(), BoxError> {
        let (receiver, mut large) = (connection.split().1, None);
        let mut pieces = 0;
        let body = loop {
            if let Poll::Ready(message) = timeout(self.patience, receiver.recv_part()).await?? {
                break message.ok_or("the caller sent no request")?;
            }
            // The permit comes before the reading that would widen the window.
            pieces += 1;
            let read = receiver.partial_len() as u64 + pieces * PIECE_COST;
            if large.is_none() && read >= INITIAL_WINDOW / 2 {
                large = Some(self.large.acquire().await?);
            }
        };
        let _running = self.running.acquire().await?;
        connection.close_with(CloseReason::Failed);
        let user = connection.user();
        let reply = (self.handler)(Request { body, user }).await?;

        let (mut rest, sender) = (reply.as_ref(), connection.split().0);
        sender.check_message(rest)?;
        while !timeout(self.patience, sender.send_part(&mut rest)).await?? {}
        connection.close_with(CloseReason::Done);
        Ok(())
    }
}
