//! A server's socket that shows each hello before quinn accepts its connection.
//!
//! quinn runs a handshake's first step under its endpoint lock, and drops 0-RTT packets that come
//! before their hello is whole. The gate fixes both. It lets a server do slow work on a hello while
//! it holds the [`Incoming`], and it puts each first flight in order.

mod flights;
mod packet;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use quinn::{
    AsyncUdpSocket, Incoming, UdpPoller,
    udp::{RecvMeta, Transmit},
};

use self::{
    flights::{Flights, Route},
    packet::Packet,
};
use crate::{Clock, Version};

/// A client's first message. Anyone can have sent it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hello {
    /// The handshake that it is for.
    pub version: Version,
    /// The message.
    pub message: Bytes,
}

/// Wraps a server's socket. Give it to `Endpoint::new_with_abstract_socket`.
pub struct Gate {
    socket: Arc<dyn AsyncUdpSocket>,
    clock: Arc<dyn Clock>,
    flights: Mutex<Flights>,
}

impl Gate {
    /// Watches the first flights of the custom handshakes among `versions`.
    pub fn new(
        socket: Arc<dyn AsyncUdpSocket>,
        versions: impl IntoIterator<Item = Version>,
        clock: Arc<dyn Clock>,
    ) -> Arc<Self> {
        Arc::new(Self {
            socket,
            clock,
            flights: Mutex::new(Flights::new(versions)),
        })
    }

    /// The hello of `incoming`, if the gate saw it whole. Ask once for each, in order of arrival.
    ///
    /// After a Retry this can be another hello from the same address, so work done on it counts only
    /// if the handshake then receives the same bytes.
    pub fn hello(&self, incoming: &Incoming) -> Option<Hello> {
        let remote = incoming.remote_address();
        match incoming.may_retry() {
            true => {
                let destination = incoming.orig_dst_cid();
                self.flights().hello(remote, destination)
            }
            false => self.flights().retried_hello(remote),
        }
    }

    fn flights(&self) -> MutexGuard<'_, Flights> {
        self.flights.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the datagrams that are held out of one received buffer, and closes the gaps.
    fn filter(&self, buffer: &mut [u8], meta: &mut RecvMeta) {
        let stride = meta.stride.max(1);
        let mut kept = 0;
        for start in (0..meta.len).step_by(stride) {
            let range = start..meta.len.min(start + stride);
            let datagram = &buffer[range.clone()];
            if Packet::may_start(datagram)
                && self.flights().route(datagram, meta, self.clock.monotonic()) == Route::Held
            {
                continue;
            }
            if kept != start {
                buffer.copy_within(range.clone(), kept);
            }
            kept += range.len();
        }
        meta.len = kept;
    }
}

impl AsyncUdpSocket for Gate {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        if let Some(datagram) = self.flights().next_released() {
            // It came out of a buffer of this size.
            buffers[0][..datagram.bytes.len()].copy_from_slice(&datagram.bytes);
            metas[0] = datagram.meta;
            return Poll::Ready(Ok(1));
        }
        let count = ready!(self.socket.poll_recv(cx, buffers, metas))?;
        for (buffer, meta) in buffers.iter_mut().zip(metas).take(count) {
            self.filter(buffer, meta);
        }
        Poll::Ready(Ok(count))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.try_send(transmit)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gate").field(&self.socket).finish()
    }
}
