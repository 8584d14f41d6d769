//! Runs an [`Endpoint`] on tokio.
//!
//! One task moves packets. Handles reach the endpoint through a lock, which is never held while a
//! socket is used or a job runs. Once the last handle is gone, the task closes the tunnels and ends.

mod client;
mod connection;
mod io;
mod jobs;
mod listener;
mod packet_loop;
mod pool;
mod serve;
mod server;
mod socket;
mod tunnel;

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, Mutex},
    task::{Poll, Waker},
    time::Instant,
};

use quinn::AsyncUdpSocket;
use tokio::{runtime, sync::Notify};

pub use self::{
    client::Client,
    connection::{Connection, Receiver, Sender},
    listener::Listener,
    serve::{BoxError, Request},
    server::Server,
    tunnel::Tunnel,
};
use crate::{
    Cause, SetupError, lock,
    proto::{ConnectionId, Endpoint, Event},
};

#[derive(Debug)]
pub(crate) struct Shared {
    state: Mutex<State>,
    /// For everything rarer than a connection's data: tunnels, records, the directory, the end.
    changed: Notify,
    runtime: runtime::Handle,
    max_message_size: usize,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) endpoint: Endpoint,
    readers: HashMap<ConnectionId, Waker>,
    writers: HashMap<ConnectionId, Waker>,
    listeners: HashMap<Arc<str>, Waker>,
    /// Set while the packet loop waits.
    packet_loop: Option<Waker>,
    /// Whether a task has been woken since the packet loop last looked.
    has_woken: bool,
    jobs: jobs::Queue,
    /// The socket that the packet loop must switch to before it sends again.
    next_socket: Option<Arc<dyn AsyncUdpSocket>>,
    /// How many connections have been accepted and not dropped.
    accepted: usize,
    /// Set once a server waits for those, and accepts no more.
    draining: bool,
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
        changed |= state.draining && state.accepted == 0;
        if state.closing || state.draining {
            wakers.extend(state.listeners.drain().map(|(_, waker)| waker));
        }
        state.has_woken |= !wakers.is_empty();
        if state.closing || state.next_socket.is_some() || state.endpoint.may_transmit() {
            wakers.extend(state.packet_loop.take());
        }
        let hires = state.jobs.take_on(&mut state.endpoint);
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

    /// Waits until `check` holds.
    async fn until_true(&self, check: impl Fn(&State) -> bool) {
        let ready = |state: &mut State, _| match check(state) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        };
        self.until(ready).await;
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
        self.until_true(|state| state.stopped).await;
    }
}

/// Keeps an endpoint open.
#[derive(Debug)]
pub(crate) struct Handle(Arc<Shared>);

impl Handle {
    fn spawn(endpoint: Endpoint, socket: Arc<dyn AsyncUdpSocket>) -> Result<Arc<Self>, SetupError> {
        let shared = Arc::new(Shared {
            max_message_size: endpoint.settings().max_message_size,
            state: Mutex::new(State {
                endpoint,
                readers: HashMap::new(),
                writers: HashMap::new(),
                listeners: HashMap::new(),
                packet_loop: None,
                has_woken: false,
                jobs: jobs::Queue::default(),
                next_socket: None,
                accepted: 0,
                draining: false,
                closing: false,
                stopped: false,
            }),
            changed: Notify::new(),
            runtime: socket::runtime().map_err(SetupError::Socket)?,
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
