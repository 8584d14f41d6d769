//! MinimaLT, after Petullo, Zhang, Solworth, Bernstein and Lange, *MinimaLT: Minimal-latency
//! Networking Through Better Security*.
//!
//! [`ClientConfig`] and [`ServerConfig`] run its key exchange and authenticators under quinn.
//!
//! Nothing here has been audited.

#![forbid(unsafe_code)]

mod exchange;
mod session;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use firstflight_session::Version;

pub use self::{
    exchange::{Policy, SetupError},
    session::{ClientConfig, PublishedKey, ServerConfig},
};

/// The QUIC version of the handshake, and the kind of MinimaLT's section in a record.
pub const VERSION: Version = Version(0x4646_4d01);

/// A record is valid from this long before it is signed, for clients whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// A panic in one task does not take every other user of the lock with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
