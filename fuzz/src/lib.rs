//! What the fuzz targets share.
//!
//! An input is a script of choices and [`Edit`]s to something valid that is made at run time, so
//! no target needs a stored corpus. No check of the product is switched off: where cryptography
//! guards the logic, the sender holds the keys and is [`hostile`].

#![forbid(unsafe_code)]

pub mod handshake;
pub mod hostile;
mod input;
pub mod samples;
pub mod tally;
mod tape;
pub mod world;

pub use input::{Edit, Input};
pub use tape::Tape;
