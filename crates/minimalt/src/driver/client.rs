//! A client, and its tunnels.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
    task::Poll,
    time::Instant,
};

use bytes::Bytes;
use firstflight_record::{Identity, Record};
use quinn::AsyncUdpSocket;

use super::{Connection, Handle, State, socket};
use crate::{
    Cause, Destination, Error, Settings, lock,
    proto::{Endpoint, Stats, TunnelId},
};

/// Makes tunnels from one socket. Clones share it. The [crate](crate) has an example.
#[derive(Clone, Debug)]
pub struct Client(Arc<Handle>);

impl Client {
    /// A client with default settings on any free port, for IPv6 and IPv4. It needs a tokio runtime.
    pub fn new() -> io::Result<Self> {
        let bind = |address| Self::bind(address, Settings::default());
        bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))
    }

    /// A client on this address.
    pub fn bind(address: SocketAddr, settings: Settings) -> io::Result<Self> {
        Self::with_socket(socket::bind(address)?, settings)
    }

    /// A client on any socket, such as an emulated one.
    pub fn with_socket(socket: Arc<dyn AsyncUdpSocket>, settings: Settings) -> io::Result<Self> {
        Handle::spawn(Endpoint::client(super::now(), settings), socket).map(Self)
    }

    /// A tunnel to a server. Nothing is sent until it is used, so the first request travels in its
    /// first packet if `destination` has a valid record.
    ///
    /// **What is sent before the tunnel's first rekey, about a second in, is forward secret only once
    /// the server has retired its ephemeral key.** To wait for that rekey, call [`Tunnel::rekey`] first.
    pub fn tunnel(&self, destination: impl Into<Destination>) -> Tunnel {
        let line = Line {
            handle: self.0.clone(),
            current: Mutex::new((destination.into(), None)),
        };
        Tunnel {
            line: Arc::new(line),
            user: None,
        }
    }

    /// Moves to a new socket on `address`. Every tunnel rekeys, and nothing in the clear links its old
    /// packets to its new ones. Call it when the network changes, before anything more is sent.
    pub fn move_to(&self, address: SocketAddr) -> io::Result<()> {
        socket::bind(address).map(|socket| self.move_to_socket(socket))
    }

    /// As [`move_to`](Self::move_to), with any socket.
    pub fn move_to_socket(&self, socket: Arc<dyn AsyncUdpSocket>) {
        self.0.update(|state, now| {
            if !state.stopped {
                state.next_socket = Some(socket);
                state.endpoint.moved(now);
            }
        });
    }

    /// Delivers what has been sent, closes every tunnel, and frees the socket. Dropping the last
    /// handle does the same in the background.
    pub async fn close(&self) {
        self.0.close().await;
    }

    /// Ends every tunnel at once, tells no peer, and frees the socket. [`close`](Self::close) waits
    /// for a silent peer until the settings' timeout, and this cuts that short.
    pub async fn abort(&self) {
        self.0.abort().await;
    }
}

/// A tunnel to one server, for any number of connections and users. Clones share it.
///
/// If it ends, its connections fail and the next one starts a new tunnel. It closes when its last
/// clone and its last connection are dropped.
#[derive(Clone, Debug)]
pub struct Tunnel {
    pub(crate) line: Arc<Line>,
    pub(super) user: Option<Identity>,
}

/// A destination, and the tunnel that serves it for now.
#[derive(Debug)]
pub(crate) struct Line {
    pub(crate) handle: Arc<Handle>,
    /// Locked only under the endpoint's lock.
    current: Mutex<(Destination, Option<TunnelId>)>,
}

impl Line {
    /// A tunnel that is open, as far as this side knows.
    pub(crate) fn dial(&self, state: &mut State, now: Instant) -> Result<TunnelId, Error> {
        if state.closing {
            return Err(Error::NotDelivered(Cause::Shutdown));
        }
        if let Some(id) = self
            .id()
            .filter(|id| state.endpoint.check(now, *id).is_err())
        {
            self.hang_up(state, id);
        }
        let (destination, id) = &mut *lock(&self.current);
        Ok(*id.get_or_insert_with(|| state.endpoint.connect(now, destination)))
    }

    /// Closes the tunnel `id` if it is the current one, and keeps the record that it learnt.
    pub(crate) fn hang_up(&self, state: &mut State, id: TunnelId) {
        let (destination, current) = &mut *lock(&self.current);
        if current.take_if(|current| *current == id).is_some() {
            if let Some(record) = state.endpoint.peer_record(id) {
                *destination = destination.clone().with_record(record.clone());
            }
            state.endpoint.close_tunnel(id);
        }
    }

    fn id(&self) -> Option<TunnelId> {
        lock(&self.current).1
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(id) = self.id() {
            self.handle
                .update(|state, _| state.endpoint.close_tunnel(id));
        }
    }
}

impl Tunnel {
    /// The same tunnel, for connections that authenticate as `user`. Without this they are anonymous.
    #[must_use]
    pub fn as_user(&self, user: &Identity) -> Self {
        Self {
            line: self.line.clone(),
            user: Some(user.clone()),
        }
    }

    /// A connection to a service. It is created along with the first thing that is done on it, and
    /// a refusal shows as that operation's or a later one's error.
    pub fn open(&self, service: &str) -> Connection {
        Connection::outgoing(self.clone(), service)
    }

    /// Sends one request on a connection of its own, and waits for the reply.
    pub async fn call(&self, service: &str, request: impl AsRef<[u8]>) -> Result<Bytes, Error> {
        let (mut sender, mut receiver) = self.open(service).into_split();
        // A server may reply and close before it has read everything. Its reply is what counts.
        match sender.send(request.as_ref()).await {
            Ok(()) | Err(Error::OutcomeUnknown(Cause::Closed)) => {}
            Err(error) => return Err(error),
        }
        receiver
            .recv()
            .await?
            .ok_or(Error::OutcomeUnknown(Cause::Closed))
    }

    /// Rekeys with a fresh exchange. What is sent after this returns stays secret even if the
    /// server's ephemeral key is stolen, and the key for what was sent before is erased.
    pub async fn rekey(&self) -> Result<(), Error> {
        let (id, target) = self.line.handle.update(|state, now| {
            let id = self.line.dial(state, now)?;
            state.endpoint.rekey(now, id).map(|target| (id, target))
        })?;
        let rekeyed = |state: &mut State, _| match state.endpoint.stats(id) {
            Some(stats) if stats.rekeys >= target => Poll::Ready(Ok(())),
            _ => state.endpoint.cause(id).map_or(Poll::Pending, |cause| {
                Poll::Ready(Err(Error::NotDelivered(cause)))
            }),
        };
        self.line.handle.until(rekeyed).await
    }

    /// How the tunnel is doing, once it has been used.
    pub fn stats(&self) -> Option<Stats> {
        self.line
            .handle
            .update(|state, _| state.endpoint.stats(self.line.id()?))
    }

    /// The newest record that this tunnel has used or fetched, for keeping in a cache.
    pub fn record(&self) -> Option<Record> {
        self.line
            .handle
            .update(|state, _| state.endpoint.peer_record(self.line.id()?).cloned())
    }
}
