//! Firstflight inside real services: HTTP/3, stock TLS clients, metrics and logs.

mod frames;
mod recorders;
mod requests;
mod stock;
mod telemetry;
mod world;
