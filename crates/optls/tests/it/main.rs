//! Tests of the public API.

#![cfg(feature = "tls")]

mod conformance;
mod credentials;
mod early;
mod files;
mod modes;
mod plugin;
mod renewal;
mod support;
