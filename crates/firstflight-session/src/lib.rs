//! Runs any handshake under an unmodified quinn endpoint.
//!
//! A handshake is a chain of [`Session`] states that trade whole messages and hand over secrets.
//! The [`adapter`] does everything that quinn needs beyond that, and serves several handshakes
//! and stock TLS 1.3 on one port. [`delivery`] holds the rules that keep early data at most once.
//! The other modules are the primitives that the handshakes share.
//!
//! Nothing here has been audited.

#![forbid(unsafe_code)]

pub mod adapter;
pub mod aead;
mod alpn;
pub mod codec;
pub mod delivery;
mod env;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod gate;
pub mod kdf;
mod limits;
mod output;
mod ratchet;
mod secret;
mod session;
mod table;
pub mod x25519;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use alpn::{MAX_ALPNS, check_alpn, collect_alpns, select_alpn};
pub use env::{Clock, Env, Random, Rng, SystemClock, SystemRandom, UnixTime};
pub use error::{ErrorKind, HandshakeError};
pub use limits::Limits;
pub use output::{Action, Output, PeerIdentity, Secrets};
pub use quinn_proto::Side;
pub use ratchet::{Ratchet, RatchetPolicy};
pub use secret::Secret;
pub use session::{ClientHandshake, ServerHandshake, Session, Step, Version};
pub use table::Table;

/// Locks `mutex` even if a thread panicked while holding it, so that one connection's panic does not
/// spread to all. It is for state that no critical section leaves half changed.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
