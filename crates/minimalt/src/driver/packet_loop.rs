//! The task that moves datagrams between a socket and an endpoint, in batches.
//!
//! It takes turns between receiving and sending, and yields to other tasks after a bounded amount of each.
//! The tasks that a packet wakes run before the next send, so that their answer carries its acknowledgment.

use std::{
    io::ErrorKind::{ConnectionRefused, ConnectionReset, WouldBlock},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn::AsyncUdpSocket;
use tokio::{runtime::RuntimeFlavor, task::yield_now, time::Sleep};

use super::{Shared, io::Io};
use crate::{Cause, proto::Transmit, tunnel::earliest};

/// The calls to the socket in one turn.
const RECEIVES: usize = 4;
const SENDS: usize = 64;
/// How long a socket that fails or is full is left alone.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct PacketLoop {
    /// It comes first, so that the address is free by the time that `_stop` says so.
    io: Io,
    shared: Arc<Shared>,
    outgoing: Vec<u8>,
    /// Set while `outgoing` waits for the socket.
    unsent: Option<Transmit>,
    /// When to stop waiting for room in the socket, since no tunnel ends while a packet waits.
    drop_at: Option<Instant>,
    /// When to receive again after an error, since the socket will not say.
    retry_at: Option<Instant>,
    pause: Option<Pause>,
    timer: Pin<Box<Sleep>>,
    _stop: Stop,
}

enum Pause {
    Requeued,
    Yielded {
        _until: Pin<Box<dyn Future<Output = ()> + Send>>,
    },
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
            drop_at: None,
            retry_at: None,
            pause: None,
            timer: Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())),
            _stop: Stop(shared.clone()),
            shared,
        }
    }

    /// Returns whether there may be more to receive.
    fn receive(&mut self, cx: &mut Context<'_>) -> bool {
        for _ in 0..RECEIVES {
            let datagrams = match self.io.poll_recv(cx) {
                Poll::Pending => return false,
                Poll::Ready(Ok(datagrams)) => datagrams,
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
            let lone = self.shared.update(|state, now| {
                state.packet_loop = None;
                for (from, datagram) in datagrams {
                    state.endpoint.receive(now, from, datagram);
                }
                state.jobs.take_lone(&mut state.endpoint)
            });
            if let Some(job) = lone {
                let done = job.run();
                self.shared
                    .update(|state, now| state.endpoint.finish_job(now, done));
                break;
            }
        }
        true
    }

    /// Lets the tasks that have just been woken run first. Returns whether it must wait for that.
    fn pause(&mut self, cx: &mut Context<'_>) -> bool {
        let mut state = crate::lock(&self.shared.state);
        if !(std::mem::take(&mut state.has_woken) && state.endpoint.may_transmit()) {
            return false;
        }
        state.packet_loop = None;
        drop(state);
        if self.shared.runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
            // Only this lets the future in `block_on` go first.
            let mut pause = Box::pin(yield_now());
            self.pause = pause
                .as_mut()
                .poll(cx)
                .is_pending()
                .then_some(Pause::Yielded { _until: pause });
        } else {
            // Another worker can take this task then, should a handler block this one.
            cx.waker().wake_by_ref();
            self.pause = Some(Pause::Requeued);
        }
        self.pause.is_some()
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
                    *unsent = state
                        .endpoint
                        .poll_transmit(now, io.max_segments(), outgoing);
                }
                retired
            });
            if retired.is_some() {
                cx.waker().wake_by_ref();
            }
            let Some(transmit) = *unsent else {
                return false;
            };
            match io.try_send(transmit, outgoing) {
                Err(error) if error.kind() == WouldBlock => {
                    let now = super::now();
                    if *self.drop_at.get_or_insert(now + RETRY_INTERVAL) <= now {
                        *unsent = None;
                    }
                    if io.poll_writable(cx).is_pending() && unsent.is_some() {
                        return false;
                    }
                }
                sent => {
                    self.drop_at = None;
                    // To the tunnel, a packet that cannot be sent is one more lost packet.
                    _ = sent.inspect_err(|error| {
                        tracing::debug!("cannot send to {}: {error}", transmit.route.remote)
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
        // The turn after a pause only sends. It may have used up a wake-up from the socket.
        let resumes = this.pause.take().is_some();
        let mut again = resumes || this.receive(cx);
        if !resumes && this.pause(cx) {
            return Poll::Pending;
        }
        if this.timer.is_elapsed() {
            this.shared.update(|state, now| {
                state.packet_loop = None;
                state.endpoint.handle_timeout(now);
            });
        }
        again |= this.send(cx);

        let mut state = crate::lock(&this.shared.state);
        if state.closing && state.endpoint.tunnel_count() == 0 && this.unsent.is_none() {
            return Poll::Ready(());
        }
        again |=
            state.next_socket.is_some() || (this.unsent.is_none() && state.endpoint.may_transmit());
        state.packet_loop = (!again).then(|| cx.waker().clone());
        let deadline = earliest([
            state.endpoint.poll_timeout(),
            this.retry_at.take(),
            this.unsent.and(this.drop_at),
        ])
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
