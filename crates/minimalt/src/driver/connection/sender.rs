//! Sends messages. One that was cut short is never finished by a later one.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use super::Link;
use crate::{Cause, Error, driver::State, proto::ConnectionId};

/// The sending half of a [`Connection`](super::Connection).
#[derive(Debug)]
pub struct Sender {
    pub(super) link: Arc<Link>,
    /// Whether a [`send`](Self::send) has queued a part of its message and not the rest.
    interrupted: bool,
}

impl Sender {
    pub(super) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            interrupted: false,
        }
    }

    /// Queues one message, and waits only for room. The peer gets it whole and once, and in order with
    /// the other messages of the tunnel.
    ///
    /// If this is cancelled halfway, nothing more can be sent on the connection.
    pub async fn send(&mut self, message: impl AsRef<[u8]>) -> Result<(), Error> {
        let mut rest = message.as_ref();
        self.check_message(rest)?;
        while !self.send_part(&mut rest).await? {}
        Ok(())
    }

    pub(in crate::driver) fn check_message(&self, message: &[u8]) -> Result<(), Error> {
        self.check_whole()?;
        match message.len() <= self.link.handle.max_message_size {
            true => Ok(()),
            false => Err(Error::NotDelivered(Cause::TooLarge)),
        }
    }

    /// Queues some of a message, and returns whether that was the last of it.
    pub(in crate::driver) async fn send_part(&mut self, rest: &mut &[u8]) -> Result<bool, Error> {
        let write = |state: &mut State, now, id| state.endpoint.write(now, id, rest, true);
        let written = poll_fn(|cx| self.poll_writable(cx, write)).await?;
        *rest = &rest[written..];
        self.interrupted = !rest.is_empty();
        Ok(rest.is_empty())
    }

    /// Says that nothing more will be sent. The peer can still send.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.check_whole()?;
        let finished = self
            .link
            .with(|state, _, id| Poll::Ready(state.endpoint.finish(id)));
        if let Poll::Ready(Err(error)) = finished {
            Err(error)
        } else {
            Ok(())
        }
    }

    pub(super) fn check_whole(&self) -> Result<(), Error> {
        match self.interrupted {
            true => Err(Error::NotDelivered(Cause::Interrupted)),
            false => Ok(()),
        }
    }

    pub(super) fn poll_writable<T>(
        &self,
        cx: &Context<'_>,
        act: impl FnOnce(&mut State, Instant, ConnectionId) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        self.link.with(|state, now, id| {
            let result = act(state, now, id);
            if result.is_pending() {
                state.writers.insert(id, cx.waker().clone());
            }
            result
        })
    }
}
