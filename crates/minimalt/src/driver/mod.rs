//! Runs an [`Endpoint`] on tokio.
//!
//! One task moves packets, and jobs run on tokio's blocking threads. Handles reach the endpoint
//! through a lock, which is never held across a system call. Once the last handle is gone, the task
//! closes the tunnels and ends.

mod client;
mod connection;
mod packet_loop;
mod serve;
mod server;
mod socket;

use std::{
    collections::{HashMap, VecDeque},
    num::NonZero,
    ops::Deref,
    sync::{Arc, LazyLock, Mutex},
    task::{Poll, Waker},
    thread,
    time::Instant,
};

use quinn::AsyncUdpSocket;
use tokio::{runtime, sync::Notify};

pub use self::{
    client::{Client, Tunnel},
    connection::{Connection, Receiver, Sender},
    serve::{BoxError, Request},
    server::{Listener, Server},
};
use crate::{
    Cause, lock,
    proto::{ConnectionId, Endpoint, Event, Job},
};

/// The jobs that a worker takes at a time. Another worker starts when more than that wait for each.
const JOB_BATCH: usize = 8;
static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

#[derive(Debug)]
pub(crate) struct Shared {
    state: Mutex<State>,
    /// For everything rarer than a connection's data: tunnels, records, the directory, the end.
    changed: Notify,
    runtime: runtime::Handle,
    max_message_len: usize,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) endpoint: Endpoint,
    readers: HashMap<ConnectionId, Waker>,
    writers: HashMap<ConnectionId, Waker>,
    listeners: HashMap<Arc<str>, Waker>,
    /// Set while the packet loop waits.
    packet_loop: Option<Waker>,
    jobs: VecDeque<Job>,
    workers: usize,
    /// The socket that the packet loop must switch to before it sends again.
    next_socket: Option<Arc<dyn AsyncUdpSocket>>,
    pub(crate) closing: bool,
    /// Set once the packet loop has let go of its socket.
    stopped: bool,
}

impl State {
    fn close(&mut self) {
        if !std::mem::replace(&mut self.closing, true) {
            self.endpoint.close_all();
        }
    }
}

fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl Shared {
    /// Runs `act` under the lock, and then wakes whoever has something to do because of it.
    pub(crate) fn update<T>(self: &Arc<Self>, act: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let result = act(state, now());

        let (mut wakers, mut changed) = (Vec::new(), state.endpoint.has_fetch());
        while let Some(event) = state.endpoint.poll_event() {
            match event {
                Event::Incoming(service) => wakers.extend(state.listeners.remove(&service)),
                Event::Readable(id) => wakers.extend(state.readers.remove(&id)),
                Event::Writable(id) => wakers.extend(state.writers.remove(&id)),
                Event::Tunnel(_) | Event::Record => changed = true,
            }
        }
        if state.closing {
            wakers.extend(state.listeners.drain().map(|(_, waker)| waker));
        }
        if state.closing || state.next_socket.is_some() || state.endpoint.may_transmit() {
            wakers.extend(state.packet_loop.take());
        }
        state
            .jobs
            .extend(std::iter::from_fn(|| state.endpoint.poll_job()));
        let hires = state
            .jobs
            .len()
            .div_ceil(JOB_BATCH)
            .min(*CORES)
            .saturating_sub(state.workers);
        state.workers += hires;
        drop(guard);

        wakers.into_iter().for_each(Waker::wake);
        if changed {
            self.changed.notify_waiters();
        }
        for _ in 0..hires {
            let shared = self.clone();
            self.runtime.spawn_blocking(move || shared.work());
        }
        result
    }

    fn work(self: Arc<Self>) {
        let mut done = Vec::with_capacity(JOB_BATCH);
        loop {
            let jobs: Vec<Job> = self.update(|state, now| {
                done.drain(..)
                    .for_each(|done| state.endpoint.finish_job(now, done));
                state.workers -= usize::from(state.jobs.is_empty());
                state
                    .jobs
                    .drain(..state.jobs.len().min(JOB_BATCH))
                    .collect()
            });
            if jobs.is_empty() {
                return;
            }
            done.extend(jobs.into_iter().map(Job::run));
        }
    }

    /// Waits until `check` is ready. It is asked again whenever a tunnel or a record changes.
    pub(crate) async fn until<T>(
        &self,
        mut check: impl FnMut(&mut State, Instant) -> Poll<T>,
    ) -> T {
        loop {
            let changed = self.changed.notified();
            if let Poll::Ready(result) = check(&mut lock(&self.state), now()) {
                return result;
            }
            changed.await;
        }
    }

    async fn abort(self: &Arc<Self>) {
        self.update(|state, now| {
            state.close();
            state.endpoint.end_all(now, &Cause::Shutdown);
        });
        self.close().await;
    }

    async fn close(self: &Arc<Self>) {
        self.update(|state, _| state.close());
        self.changed.notify_waiters();
        self.until(|state, _| {
            if state.stopped {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }
}

/// Keeps an endpoint open.
#[derive(Debug)]
pub(crate) struct Handle(Arc<Shared>);

impl Handle {
    fn spawn(endpoint: Endpoint, socket: Arc<dyn AsyncUdpSocket>) -> std::io::Result<Arc<Self>> {
        let shared = Arc::new(Shared {
            max_message_len: endpoint.settings().max_message_len,
            state: Mutex::new(State {
                endpoint,
                readers: HashMap::new(),
                writers: HashMap::new(),
                listeners: HashMap::new(),
                packet_loop: None,
                jobs: VecDeque::new(),
                workers: 0,
                next_socket: None,
                closing: false,
                stopped: false,
            }),
            changed: Notify::new(),
            runtime: socket::runtime()?,
        });
        shared
            .runtime
            .spawn(packet_loop::PacketLoop::new(shared.clone(), socket));
        Ok(Arc::new(Self(shared)))
    }
}

impl Deref for Handle {
    type Target = Arc<Shared>;

    fn deref(&self) -> &Arc<Shared> {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.update(|state, _| state.close());
    }
}
