//! The task that moves datagrams between a socket and an endpoint, in batches.
//!
//! It takes turns between receiving and sending, and yields to other tasks after a bounded amount of each.

use std::{
    io::{
        ErrorKind::{ConnectionRefused, ConnectionReset, WouldBlock},
        IoSliceMut,
    },
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{self, BATCH_SIZE, RecvMeta},
};
use tokio::time::Sleep;

use super::{Shared, socket};
use crate::{
    Cause,
    proto::{Route, Transmit},
    transport::MAX_MTU,
    tunnel::earliest,
};

/// The calls to the socket in one turn.
const RECEIVES: usize = 4;
const SENDS: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct PacketLoop {
    /// It comes first, so that the address is free by the time that `_stop` says so.
    io: Io,
    shared: Arc<Shared>,
    outgoing: Vec<u8>,
    /// Set while `outgoing` waits for the socket.
    unsent: Option<Transmit>,
    /// When to receive again after an error, since the socket will not say.
    retry_at: Option<Instant>,
    timer: Pin<Box<Sleep>>,
    _stop: Stop,
}

struct Io {
    socket: Arc<dyn AsyncUdpSocket>,
    writable: Pin<Box<dyn UdpPoller>>,
    is_ipv6: bool,
    incoming: Box<[u8]>,
}

impl Io {
    fn new(socket: Arc<dyn AsyncUdpSocket>) -> Self {
        let batch_len = (socket.max_receive_segments() * MAX_MTU).clamp(MAX_MTU + 1, 1 << 16);
        Self {
            writable: socket.clone().create_io_poller(),
            is_ipv6: socket.local_addr().is_ok_and(|address| address.is_ipv6()),
            incoming: vec![0; BATCH_SIZE * batch_len].into(),
            socket,
        }
    }
}

/// Fails whatever still waits when the loop ends, as it does when its runtime shuts down.
struct Stop(Arc<Shared>);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.update(|state, now| {
            state.close();
            state.endpoint.end_all(now, &Cause::Shutdown);
            state.next_socket = None;
            state.stopped = true;
        });
        self.0.changed.notify_waiters();
    }
}

impl PacketLoop {
    pub(super) fn new(shared: Arc<Shared>, socket: Arc<dyn AsyncUdpSocket>) -> Self {
        Self {
            io: Io::new(socket),
            outgoing: Vec::new(),
            unsent: None,
            retry_at: None,
            timer: Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())),
            _stop: Stop(shared.clone()),
            shared,
        }
    }

    /// Returns whether there may be more to receive.
    fn receive(&mut self, cx: &mut Context<'_>) -> bool {
        let mut chunks = self
            .io
            .incoming
            .chunks_mut(self.io.incoming.len() / BATCH_SIZE);
        let mut buffers: [_; BATCH_SIZE] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); BATCH_SIZE];
        for _ in 0..RECEIVES {
            let count = match self.io.socket.poll_recv(cx, &mut buffers, &mut metas) {
                Poll::Pending => return false,
                Poll::Ready(Ok(count)) => count,
                // Anyone can cause these, with a forged ICMP message.
                Poll::Ready(Err(error))
                    if matches!(error.kind(), ConnectionReset | ConnectionRefused) =>
                {
                    continue;
                }
                Poll::Ready(Err(error)) => {
                    tracing::warn!("cannot receive: {error}");
                    self.retry_at = Some(super::now() + RETRY_INTERVAL);
                    return false;
                }
            };
            self.shared.update(|state, now| {
                state.packet_loop = None;
                for (meta, buffer) in metas.iter().zip(&mut buffers).take(count) {
                    let from = Route {
                        remote: socket::unmapped(meta.addr),
                        local: meta.dst_ip,
                    };
                    for datagram in buffer[..meta.len].chunks_mut(meta.stride.max(1)) {
                        state.endpoint.receive(now, from, datagram);
                    }
                }
            });
        }
        true
    }

    /// Returns whether there may be more to send.
    fn send(&mut self, cx: &mut Context<'_>) -> bool {
        for _ in 0..SENDS {
            let (io, outgoing, unsent) = (&mut self.io, &mut self.outgoing, &mut self.unsent);
            let retired = self.shared.update(|state, now| {
                state.packet_loop = None;
                let retired = state
                    .next_socket
                    .take()
                    .map(|socket| std::mem::replace(io, Io::new(socket)));
                // A packet that was made for the old address must never leave from the new one.
                if retired.is_some() || unsent.is_none() {
                    *unsent = state.endpoint.poll_transmit(
                        now,
                        io.socket.max_transmit_segments(),
                        outgoing,
                    );
                }
                retired
            });
            if retired.is_some() {
                cx.waker().wake_by_ref();
            }
            let Some(Transmit { route, segment_len }) = *unsent else {
                return false;
            };
            let transmit = udp::Transmit {
                destination: if io.is_ipv6 {
                    socket::mapped(route.remote)
                } else {
                    route.remote
                },
                ecn: None,
                contents: outgoing,
                segment_size: (segment_len < outgoing.len()).then_some(segment_len),
                src_ip: route.local,
            };
            match io.socket.try_send(&transmit) {
                Err(error) if error.kind() == WouldBlock => {
                    if io.writable.as_mut().poll_writable(cx).is_pending() {
                        return false;
                    }
                }
                sent => {
                    // To the tunnel, a packet that cannot be sent is one more lost packet.
                    _ = sent.inspect_err(|error| {
                        tracing::debug!("cannot send to {}: {error}", route.remote)
                    });
                    *unsent = None;
                }
            }
        }
        true
    }
}

impl Future for PacketLoop {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let mut again = this.receive(cx);
        if this.timer.is_elapsed() {
            this.shared.update(|state, now| {
                state.packet_loop = None;
                state.endpoint.handle_timeout(now);
            });
        }
        again |= this.send(cx);

        let mut state = crate::lock(&this.shared.state);
        if state.closing && state.endpoint.tunnels() == 0 && this.unsent.is_none() {
            return Poll::Ready(());
        }
        again |=
            state.next_socket.is_some() || (this.unsent.is_none() && state.endpoint.may_transmit());
        state.packet_loop = (!again).then(|| cx.waker().clone());
        let deadline = earliest([state.endpoint.poll_timeout(), this.retry_at.take()])
            .map(tokio::time::Instant::from_std);
        drop(state);

        if let Some(deadline) = deadline {
            if this.timer.is_elapsed() || deadline != this.timer.deadline() {
                this.timer.as_mut().reset(deadline);
            }
            again |= this.timer.as_mut().poll(cx).is_ready();
        }
        if again {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}
