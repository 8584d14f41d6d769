//! Fleets, names and offline identities, through `Client` and `Server`.

mod authority;
mod directory;
mod lookup;
mod publishing;
mod service;
#[allow(dead_code, reason = "other test programs use the rest")]
#[path = "../it/world.rs"]
mod world;
