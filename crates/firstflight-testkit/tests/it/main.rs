//! The testkit's own tests.

mod network;
mod relay;
