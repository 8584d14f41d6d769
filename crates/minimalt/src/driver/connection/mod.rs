//! A connection that carries messages. One that was cut short is never mistaken for a whole one.

mod stream;

use std::{
    future::poll_fn,
    mem,
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use firstflight_record::Id;

use super::{Handle, State, Tunnel};
use crate::{
    Cause, Error, lock,
    proto::{CloseReason, ConnectionId, Piece, Stats},
};

/// What the two halves share. Dropping it closes the connection.
#[derive(Debug)]
struct Link {
    handle: Arc<Handle>,
    /// On a client: the tunnel and the service.
    target: Option<(Tunnel, Box<str>)>,
    id: OnceLock<Result<ConnectionId, Error>>,
    reason: Mutex<CloseReason>,
}

impl Link {
    /// Runs `act` on the connection. Creating it under the same lock puts both in one packet.
    fn with<T>(
        &self,
        act: impl FnOnce(&mut State, Instant, ConnectionId) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        self.handle.update(|state, now| {
            let create = || {
                let (tunnel, service) = self
                    .target
                    .as_ref()
                    .ok_or(Error::NotDelivered(Cause::Shutdown))?;
                let id = tunnel.line.dial(state, now)?;
                state.endpoint.open(now, id, service, tunnel.user.as_ref())
            };
            let id = self.id.get_or_init(create).clone()?;
            act(state, now, id)
        })
    }

    fn close(&self, reason: CloseReason) {
        if let Some(Ok(id)) = self.id.get() {
            let wakers = self.handle.update(|state, _| {
                state.endpoint.close(*id, reason);
                [state.readers.remove(id), state.writers.remove(id)]
            });
            wakers
                .into_iter()
                .flatten()
                .for_each(std::task::Waker::wake);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let reason = *lock(&self.reason);
        self.close(reason);
    }
}

/// A two-way connection between a user and a service.
///
/// Use it for messages, with [`send`](Self::send) and [`recv`](Self::recv), or as a byte stream,
/// through [`AsyncRead`](tokio::io::AsyncRead) and [`AsyncWrite`](tokio::io::AsyncWrite).
/// Dropping it closes it, after what has been sent.
#[derive(Debug)]
pub struct Connection {
    sender: Sender,
    receiver: Receiver,
    user: Option<Id>,
}

/// The sending half of a [`Connection`].
#[derive(Debug)]
pub struct Sender {
    link: Arc<Link>,
    /// Whether a [`send`](Self::send) has queued a part of its message and not the rest.
    interrupted: bool,
}

/// The receiving half of a [`Connection`].
#[derive(Debug)]
pub struct Receiver {
    link: Arc<Link>,
    /// The start of a message.
    partial: Vec<u8>,
    /// The rest of a piece that a stream read had no room for.
    unread: Option<Piece>,
    position: Option<u64>,
}

impl Connection {
    pub(super) fn outgoing(tunnel: Tunnel, service: &str) -> Self {
        let user = tunnel.user.as_ref().map(|user| user.id());
        Self::new(
            tunnel.line.handle.clone(),
            Some((tunnel, service.into())),
            OnceLock::new(),
            user,
        )
    }

    pub(super) fn incoming(handle: Arc<Handle>, id: ConnectionId, user: Option<Id>) -> Self {
        Self::new(handle, None, Ok(id).into(), user)
    }

    fn new(
        handle: Arc<Handle>,
        target: Option<(Tunnel, Box<str>)>,
        id: OnceLock<Result<ConnectionId, Error>>,
        user: Option<Id>,
    ) -> Self {
        let reason = Mutex::new(CloseReason::Done);
        let link = Arc::new(Link {
            handle,
            target,
            id,
            reason,
        });
        Self {
            sender: Sender {
                link: link.clone(),
                interrupted: false,
            },
            receiver: Receiver {
                link,
                partial: Vec::new(),
                unread: None,
                position: None,
            },
            user,
        }
    }

    /// The user, whom a server has authenticated. `None` means anonymous.
    pub fn user(&self) -> Option<Id> {
        self.user
    }

    /// How the connection's tunnel is doing, once the connection has been used.
    pub fn stats(&self) -> Option<Stats> {
        let link = &self.sender.link;
        let id = link.id.get()?.as_ref().ok()?;
        link.handle
            .update(|state, _| state.endpoint.stats(id.tunnel()))
    }

    /// Waits until the server has admitted the connection. Sending need not wait for that.
    pub async fn accepted(&mut self) -> Result<(), Error> {
        poll_fn(|cx| {
            self.sender
                .poll_writable(cx, |state, _, id| state.endpoint.poll_accepted(id))
        })
        .await
    }

    /// See [`Sender::send`].
    pub async fn send(&mut self, message: impl AsRef<[u8]>) -> Result<(), Error> {
        self.sender.send(message).await
    }

    /// See [`Sender::finish`].
    pub fn finish(&mut self) -> Result<(), Error> {
        self.sender.finish()
    }

    /// See [`Receiver::recv`].
    pub async fn recv(&mut self) -> Result<Option<Bytes>, Error> {
        self.receiver.recv().await
    }

    /// Closes the connection so that the peer gets [`Error::Failed`].
    pub fn fail(self) {
        self.close_with(CloseReason::Failed);
    }

    /// Sets what the peer is told when the connection is dropped.
    pub(super) fn close_with(&self, reason: CloseReason) {
        *lock(&self.sender.link.reason) = reason;
    }

    /// The two halves, to use at the same time.
    pub fn split(&mut self) -> (&mut Sender, &mut Receiver) {
        (&mut self.sender, &mut self.receiver)
    }

    /// The two halves, to give to two tasks. The connection closes when both are dropped.
    pub fn into_split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }
}

impl Sender {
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

    pub(super) fn check_message(&self, message: &[u8]) -> Result<(), Error> {
        self.check_whole()?;
        match message.len() <= self.link.handle.max_message_len {
            true => Ok(()),
            false => Err(Error::NotDelivered(Cause::TooLarge)),
        }
    }

    /// Queues some of a message, and returns whether that was the last of it.
    pub(super) async fn send_part(&mut self, rest: &mut &[u8]) -> Result<bool, Error> {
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

    fn check_whole(&self) -> Result<(), Error> {
        match self.interrupted {
            true => Err(Error::NotDelivered(Cause::Interrupted)),
            false => Ok(()),
        }
    }

    fn poll_writable<T>(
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

impl Receiver {
    /// The next message, or `None` once the peer has finished or closed the connection. What a peer
    /// wrote as a stream is one message, which ends with its shutdown.
    ///
    /// Cancelling this loses nothing. A message past the limit in the [`Settings`](crate::Settings)
    /// closes the connection.
    pub async fn recv(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            if let Poll::Ready(message) = self.recv_part().await? {
                return Ok(message);
            }
        }
    }

    /// How much of the next message has been taken.
    pub(super) fn partial_len(&self) -> usize {
        self.partial.len()
    }

    /// Takes one piece, and is ready if that settles what [`recv`](Self::recv) returns.
    pub(super) async fn recv_part(&mut self) -> Result<Poll<Option<Bytes>>, Error> {
        let piece = match poll_fn(|cx| self.poll_piece(cx)).await {
            Ok(None) | Err(Error::OutcomeUnknown(Cause::Closed)) if self.partial.is_empty() => {
                return Ok(Poll::Ready(None));
            }
            Ok(None) => return Ok(Poll::Ready(Some(mem::take(&mut self.partial).into()))),
            Ok(Some(piece)) => piece,
            Err(error) => return Err(error),
        };
        if self.partial.len() + piece.bytes.len() > self.link.handle.max_message_len {
            self.link.close(CloseReason::TooLarge);
            self.partial = Vec::new();
            return Err(Error::OutcomeUnknown(Cause::TooLarge));
        }
        if piece.position.is_some() && self.partial.is_empty() {
            return Ok(Poll::Ready(Some(piece.bytes)));
        }
        self.partial.extend_from_slice(&piece.bytes);
        Ok(piece.position.map_or(Poll::Pending, |_| {
            Poll::Ready(Some(mem::take(&mut self.partial).into()))
        }))
    }

    /// The next piece of a message or a stream, without a copy, or `None` once the peer has finished.
    pub async fn recv_piece(&mut self) -> Result<Option<Piece>, Error> {
        self.unread_partial();
        poll_fn(|cx| self.poll_piece(cx)).await
    }

    /// Puts back what a cancelled [`recv`](Self::recv) had taken.
    fn unread_partial(&mut self) {
        if !self.partial.is_empty() {
            let bytes = mem::take(&mut self.partial).into();
            self.unread = Some(Piece {
                bytes,
                position: None,
            });
        }
    }

    /// The place of the last message received in the order of its tunnel, counted over all connections.
    pub fn position(&self) -> Option<u64> {
        self.position
    }

    fn poll_piece(&mut self, cx: &Context<'_>) -> Poll<Result<Option<Piece>, Error>> {
        if let Some(piece) = self.unread.take() {
            return Poll::Ready(Ok(Some(piece)));
        }
        let piece = ready!(self.link.with(|state, now, id| {
            let piece = state.endpoint.read(now, id);
            if piece.is_pending() {
                state.readers.insert(id, cx.waker().clone());
            }
            piece
        }))?;
        self.position = piece
            .as_ref()
            .and_then(|piece| piece.position)
            .or(self.position);
        Poll::Ready(Ok(piece))
    }
}
