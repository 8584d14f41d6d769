//! Keeps a new connection's driver from being spawned, so that its first packet waits for the request.
//!
//! quinn spawns the driver inside `connect`. On another thread it would often send the hello before
//! the application had written a byte.

use std::{cell::RefCell, io, net::UdpSocket, pin::Pin, sync::Arc, time::Instant};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};

use crate::connection::early::Driver;

thread_local! {
    /// `Some` while [`hold`] runs on this thread.
    static HELD: RefCell<Option<Vec<Driver>>> = const { RefCell::new(None) };
}

/// Runs `connect`, and returns the driver that it would have spawned.
pub(super) fn hold<T>(connect: impl FnOnce() -> T) -> (T, Option<Driver>) {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            HELD.take();
        }
    }
    let _scope = Scope;
    HELD.set(Some(Vec::new()));
    let result = connect();
    (result, HELD.take().and_then(|mut held| held.pop()))
}

#[derive(Debug)]
pub(super) struct HoldingRuntime;

impl Runtime for HoldingRuntime {
    fn spawn(&self, future: Driver) {
        HELD.with_borrow_mut(|held| match held {
            Some(held) => held.push(future),
            None => TokioRuntime.spawn(future),
        });
    }

    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(deadline)
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}
