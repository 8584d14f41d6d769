//! A socket that can be pulled out from under its owner, as when a process is killed.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};

use crate::lock;

#[derive(Debug)]
pub(crate) struct Plug {
    address: SocketAddr,
    socket: Mutex<Option<Arc<dyn AsyncUdpSocket>>>,
}

impl Plug {
    pub(crate) fn new(socket: Arc<dyn AsyncUdpSocket>) -> Arc<Self> {
        Arc::new(Self {
            address: socket.local_addr().unwrap(),
            socket: Mutex::new(Some(socket)),
        })
    }

    /// Frees the address. Nothing is sent or received from here on.
    pub(crate) fn pull(&self) {
        lock(&self.socket).take();
    }

    fn socket(&self) -> Option<Arc<dyn AsyncUdpSocket>> {
        lock(&self.socket).clone()
    }
}

impl AsyncUdpSocket for Plug {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket()
            .map_or(Ok(()), |socket| socket.try_send(transmit))
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.socket()
            .map_or(Poll::Pending, |socket| socket.poll_recv(cx, buffers, metas))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
