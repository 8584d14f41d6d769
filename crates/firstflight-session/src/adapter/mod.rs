//! Makes any [`Session`](crate::Session) acceptable to an unmodified quinn endpoint.
//!
//! The adapter alone deals with framing, Initial keys, Retry tags, packet and header keys,
//! exporters, the key log and the ratchet. [`Handshakes`] serves several handshakes on one port,
//! chosen by QUIC version.
//!
//! The [crate's example](crate) connects through it.

mod client;
mod endpoint;
pub(crate) mod framing;
pub(crate) mod initial;
pub(crate) mod keys;
mod negotiated;
mod server;
mod session;

pub use client::{ClientAdapter, client_config};
pub use endpoint::{client_endpoint, endpoint_config, server_endpoint};
pub use framing::MAX_MESSAGE_LEN;
pub use negotiated::Negotiated;
pub use server::Handshakes;

pub(crate) fn encode_parameters(
    parameters: &quinn_proto::transport_parameters::TransportParameters,
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(160);
    parameters.write(&mut bytes);
    bytes
}
