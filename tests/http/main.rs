//! Firstflight inside real services: HTTP/3, stock TLS clients, metrics and logs.

mod recorders;
mod telemetry;
mod world;
