//! An async transport on QUIC whose requests travel in a connection's first packet, even on first
//! contact. They are forward secret, and delivered at most once.
//!
//! ```
//! use firstflight::{Client, Identity, Server};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Server::builder(Identity::generate()).bind("127.0.0.1:0").await?;
//! let (target, record) = (server.target(), server.record().await);
//! tokio::spawn(async move { server.serve(|request| async move { Ok(request.body) }).await });
//!
//! // With the server's record, from DNS or a file, the reply takes one round trip.
//! let client = Client::builder().record(record).build()?;
//! assert_eq!(client.call(&target, b"hello").await?, "hello");
//! # Ok(()) }
//! ```
//!
//! [`Client::call`] and [`Server::serve`] are the short path. Below them, [`Client::connect`] and
//! [`Server::accept`] give a [`Connection`] with streams and datagrams. An [`Error`] says whether it
//! is safe to try again.
//!
//! Nothing here has been audited.

#![forbid(unsafe_code)]

mod client;
mod connection;
mod diagnostics;
#[cfg(feature = "dns")]
pub mod dns;
mod error;
mod handshake;
#[cfg(feature = "http3")]
pub mod http3;
mod protocol;
mod server;
mod socket;
mod task;
pub mod telemetry;
mod tls;

pub use bloom_quic::{
    Admission, EarlyData, Inline, Job, KeyPolicy, KeyPolicyError, Priority, ThreadPools, Workers,
};
pub use bytes::Bytes;
pub use client::{
    Call, Candidate, Client, ClientBuilder, Resolve, Resolving, Response, SystemResolver,
};
pub use connection::{Connection, EarlyStatus, RecvStream, SendStream};
pub use error::{BoxError, Cause, Error, SetupError};
pub use firstflight_record as record;
pub use firstflight_record::{
    AllowList, Credential, Id, Identity, Record, RecordCache, Roots, Target,
};
pub use firstflight_session as session;
pub use firstflight_session::{Env, HandshakeError, Ratchet, RatchetPolicy, aead::Cipher};
pub use handshake::{Handshake, UnknownHandshake};
#[cfg(feature = "minimalt")]
pub use minimalt;
#[cfg(feature = "noise")]
pub use noise_quic;
#[cfg(feature = "optls")]
pub use optls;
pub use protocol::ALPN;
pub use quinn;
pub use rustls::{KeyLog, KeyLogFile};
pub use server::{Request, Responder, Server, ServerBuilder};
pub use tls::Certificate;
