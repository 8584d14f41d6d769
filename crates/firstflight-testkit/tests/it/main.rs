//! The testkit's own tests.

mod network;
mod noise_nn;
mod pair;
mod quinn_behaviour;
mod relay;
