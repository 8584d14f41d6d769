//! Sends and receives batches of datagrams, and hides whether an IPv4 peer is behind an IPv6 socket.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{self, BATCH_SIZE, RecvMeta},
};

use crate::{
    proto::{Route, Transmit},
    transport::MAX_MTU,
};

pub(super) struct Io {
    socket: Arc<dyn AsyncUdpSocket>,
    writable: Pin<Box<dyn UdpPoller>>,
    is_ipv6: bool,
    /// A slot for each of `metas`. A slot takes up to 64 KiB, so they grow only as batches fill them.
    incoming: Box<[u8]>,
    metas: Vec<RecvMeta>,
    slot_len: usize,
    wanted_slots: usize,
}

impl Io {
    pub(super) fn new(socket: Arc<dyn AsyncUdpSocket>) -> Self {
        let mut io = Self {
            writable: socket.clone().create_io_poller(),
            is_ipv6: socket.local_addr().is_ok_and(|address| address.is_ipv6()),
            incoming: Box::default(),
            metas: Vec::new(),
            slot_len: (socket.max_receive_segments() * MAX_MTU).clamp(MAX_MTU + 1, 1 << 16),
            wanted_slots: BATCH_SIZE.min(2),
            socket,
        };
        io.grow();
        io
    }

    pub(super) fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<impl Iterator<Item = (Route, &mut [u8])> + use<'_>>> {
        self.grow();
        let mut slots = self.incoming.chunks_mut(self.slot_len);
        let mut buffers: [_; BATCH_SIZE] =
            std::array::from_fn(|_| IoSliceMut::new(slots.next().unwrap_or_default()));
        let buffers = &mut buffers[..self.metas.len()];
        let count = ready!(self.socket.poll_recv(cx, buffers, &mut self.metas))?;
        if count == self.metas.len() {
            self.wanted_slots = BATCH_SIZE.min(4 * count);
        }
        let slots = self
            .metas
            .iter()
            .zip(self.incoming.chunks_mut(self.slot_len));
        Poll::Ready(Ok(slots.take(count).flat_map(|(meta, slot)| {
            let from = Route::new(unmapped(meta.addr), meta.dst_ip);
            let datagrams = slot[..meta.len].chunks_mut(meta.stride.max(1));
            datagrams.map(move |datagram| (from, datagram))
        })))
    }

    fn grow(&mut self) {
        if self.metas.len() < self.wanted_slots {
            self.metas.resize(self.wanted_slots, RecvMeta::default());
            self.incoming = vec![0; self.wanted_slots * self.slot_len].into();
        }
    }

    pub(super) fn max_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    pub(super) fn try_send(&self, transmit: Transmit, contents: &[u8]) -> io::Result<()> {
        let Transmit { route, segment_len } = transmit;
        self.socket.try_send(&udp::Transmit {
            destination: match self.is_ipv6 {
                true => mapped(route.remote),
                false => route.remote,
            },
            ecn: None,
            contents,
            segment_size: (segment_len < contents.len()).then_some(segment_len),
            src_ip: route.local,
        })
    }

    pub(super) fn poll_writable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writable.as_mut().poll_writable(cx)
    }
}

/// An address as the endpoint sees it.
fn unmapped(mut address: SocketAddr) -> SocketAddr {
    if let ip @ IpAddr::V4(_) = address.ip().to_canonical() {
        address.set_ip(ip);
    }
    address
}

/// An address as an IPv6 socket needs it.
fn mapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        SocketAddr::V6(_) => address,
    }
}
