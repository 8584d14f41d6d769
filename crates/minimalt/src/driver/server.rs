//! A server, and the listeners of its services.

use std::{future::poll_fn, io, net::SocketAddr, sync::Arc, task::Poll};

use firstflight_record::{Credential, Id, Record};
use quinn::AsyncUdpSocket;

use super::{Connection, Handle, State, socket};
use crate::{Policy, Settings, SetupError, proto::Endpoint, tunnel::MAX_NAME_LEN};

/// Accepts tunnels on one socket. Clones share it. The [crate](crate) has an example.
#[derive(Clone, Debug)]
pub struct Server {
    pub(crate) handle: Arc<Handle>,
    address: SocketAddr,
}

impl Server {
    /// A server on this address. It needs a tokio runtime.
    pub fn bind(
        credential: impl Into<Credential>,
        address: SocketAddr,
        settings: Settings,
    ) -> Result<Self, SetupError> {
        Self::with_socket(credential, socket::bind(address)?, settings)
    }

    /// A server on any socket, such as an emulated one.
    pub fn with_socket(
        credential: impl Into<Credential>,
        socket: Arc<dyn AsyncUdpSocket>,
        mut settings: Settings,
    ) -> Result<Self, SetupError> {
        let address = socket.local_addr()?;
        if settings.advertised.is_empty() && !address.ip().is_unspecified() {
            settings.advertised.push(address);
        }
        let handle = Handle::spawn(
            Endpoint::server(super::now(), credential, settings)?,
            socket,
        )?;
        Ok(Self { handle, address })
    }

    /// The socket's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The id that clients know this server by.
    pub fn id(&self) -> Id {
        self.record().id()
    }

    /// The record that lets a client put a request in its first packet.
    pub fn record(&self) -> Record {
        self.handle.update(|state, _| record(state).clone())
    }

    /// Waits until the record is another than `known`. Gives `None` once the server is closed.
    pub async fn next_record(&self, known: &Record) -> Option<Record> {
        let replaced = |state: &mut State, _| match record(state) {
            _ if state.closing => Poll::Ready(None),
            record if record != known => Poll::Ready(Some(record.clone())),
            _ => Poll::Pending,
        };
        self.handle.until(replaced).await
    }

    /// Offers a service to the users that `policy` admits, until the listener is dropped.
    ///
    /// It fails if the name is in use, or longer than 255 bytes.
    pub fn listen(&self, service: &str, policy: Policy) -> io::Result<Listener> {
        if service.len() > MAX_NAME_LEN {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a service's name has at most 255 bytes",
            ));
        }
        match self
            .handle
            .update(|state, _| state.endpoint.listen(service, policy))
        {
            true => Ok(Listener {
                handle: self.handle.clone(),
                service: service.into(),
            }),
            false => Err(io::Error::new(
                io::ErrorKind::AddrInUse,
                format!("the service {service:?} has a listener"),
            )),
        }
    }

    /// How many tunnels are open.
    pub fn tunnels(&self) -> usize {
        self.handle.update(|state, _| state.endpoint.tunnels())
    }

    /// Delivers what has been sent, closes every tunnel, and frees the socket. Dropping the last
    /// handle, listener and connection does the same in the background.
    pub async fn close(&self) {
        self.handle.close().await;
    }

    /// Ends every tunnel at once, tells no peer, and frees the socket. [`close`](Self::close) waits
    /// for a silent peer until the settings' timeout, and this cuts that short.
    pub async fn abort(&self) {
        self.handle.abort().await;
    }
}

fn record(state: &State) -> &Record {
    state
        .endpoint
        .record()
        .expect("a server's endpoint has a record")
}

/// The connections to one service.
#[derive(Debug)]
pub struct Listener {
    pub(super) handle: Arc<Handle>,
    service: Arc<str>,
}

impl Listener {
    /// The next connection from an admitted user, or `None` once the server is closed.
    pub async fn accept(&mut self) -> Option<Connection> {
        let accepted = poll_fn(|cx| {
            self.handle
                .update(|state, _| match state.endpoint.accept(&self.service) {
                    Some(id) => Poll::Ready(Some((id, state.endpoint.user(id)))),
                    None if state.closing => Poll::Ready(None),
                    None => {
                        state
                            .listeners
                            .insert(self.service.clone(), cx.waker().clone());
                        Poll::Pending
                    }
                })
        });
        let (id, user) = accepted.await?;
        Some(Connection::incoming(self.handle.clone(), id, user))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handle.update(|state, _| {
            state.listeners.remove(&self.service);
            state.endpoint.unlisten(&self.service);
        });
    }
}
