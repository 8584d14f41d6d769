//! Tools for testing and measuring handshakes that run under quinn, this project's and anyone else's.
//!
//! | To | Use |
//! |---|---|
//! | run real tasks over a lossy network in virtual time | [`Network`] |
//! | put the same faults between real sockets | [`Relay`] |
//!
//! Everything is seeded. These are test tools: they report a misuse or a failed check by panicking.

#![forbid(unsafe_code)]

mod capture;
mod link;
mod network;
mod relay;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use capture::{Capture, Datagram};
pub use link::{Link, Wire};
pub use network::{Network, Verdict, recv_from, send_to};
pub use relay::Relay;

/// Locks past poison, so that a failed assertion is not buried under panics in destructors.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
