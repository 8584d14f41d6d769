//! Whole systems through the public API: in virtual time, and on loopback where threads matter.

mod access;
mod admission;
mod calls;
mod delivery;
mod first_contact;
mod keys;
mod loopback;
mod post_quantum;
mod shutdown;
mod streams;
mod tickets;
mod world;
