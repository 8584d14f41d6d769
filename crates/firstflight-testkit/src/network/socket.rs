//! An emulated socket, in the shape that quinn takes.

use std::future::poll_fn;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

use super::Network;
use super::hosts::SocketId;
use crate::lock;

#[derive(Debug)]
pub(super) struct Socket {
    pub(super) network: Network,
    pub(super) id: SocketId,
    pub(super) address: SocketAddr,
}

impl Socket {
    /// A dual-stack socket sees IPv4 addresses in their mapped form.
    fn in_own_family(&self, ip: IpAddr) -> IpAddr {
        match ip {
            IpAddr::V4(ip) if self.address.is_ipv6() => ip.to_ipv6_mapped().into(),
            ip => ip,
        }
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let send = |payload| {
            self.network
                .send(self.id, transmit.src_ip, transmit.destination, payload)
        };
        match transmit.segment_size {
            Some(size) if size > 0 => transmit.contents.chunks(size).for_each(send),
            _ => send(transmit.contents),
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.network.0.state);
        let host = state.hosts.get(self.id);
        if host.inbox.is_empty() {
            let replaced = host.reader.replace(cx.waker().clone());
            drop(state);
            drop(replaced);
            return Poll::Pending;
        }
        let count = host.inbox.len().min(bufs.len()).min(meta.len());
        for (((payload, route), buf), meta) in host.inbox.drain(..count).zip(bufs).zip(meta) {
            let len = payload.len().min(buf.len());
            buf[..len].copy_from_slice(&payload[..len]);
            *meta = RecvMeta {
                addr: SocketAddr::new(self.in_own_family(route.source.ip()), route.source.port()),
                len,
                stride: len,
                ecn: None,
                dst_ip: Some(self.in_own_family(route.destination.ip())),
            };
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut state = lock(&self.network.0.state);
        state.wire.close_lane(self.id);
        let host = state.hosts.close(self.id);
        drop(state);
        drop(host);
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Sends one datagram from a socket of a [`Network`].
pub fn send_to(
    socket: &dyn AsyncUdpSocket,
    payload: &[u8],
    destination: SocketAddr,
) -> io::Result<()> {
    socket.try_send(&Transmit {
        destination,
        ecn: None,
        contents: payload,
        segment_size: None,
        src_ip: None,
    })
}

/// Waits for one datagram at a socket of a [`Network`], and returns it with its source.
pub async fn recv_from(socket: &dyn AsyncUdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    let mut buf = vec![0; usize::from(u16::MAX)];
    let mut meta = [RecvMeta::default()];
    poll_fn(|cx| socket.poll_recv(cx, &mut [IoSliceMut::new(&mut buf)], &mut meta)).await?;
    Ok((buf[..meta[0].len].to_vec(), meta[0].addr))
}
