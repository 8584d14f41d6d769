//! QUIC with the Noise IK handshake in place of TLS, on an unmodified quinn endpoint.
//!
//! It suits long-lived links between peers that have pinned each other's keys, as in WireGuard.
//! There are no certificates and there is no early data. A Diffie-Hellman [`Ratchet`] replaces the
//! keys every two minutes, which locks out an eavesdropper who once copied them.
//!
//! ```
//! use noise_quic::{ClientConfig, PeerIdentity, PrivateKey, ServerConfig};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (server_key, client_key) = (PrivateKey::generate(), PrivateKey::generate());
//! let friend = PeerIdentity::from(client_key.public_key());
//!
//! let dial = ClientConfig::for_keys([server_key.public_key()]).with_key(client_key);
//! let accept = ServerConfig::from_key(server_key).with_allowed_clients(move |peer| *peer == friend);
//! let server = noise_quic::server_endpoint("127.0.0.1:0".parse()?, accept)?;
//! let client = noise_quic::client_endpoint("127.0.0.1:0".parse()?, dial)?;
//!
//! let connecting = client.connect(server.local_addr()?, "example.net")?;
//! let accepting = server.accept().await.ok_or("the endpoint closed")?;
//! let (outgoing, incoming) = tokio::try_join!(connecting, accepting.into_future())?;
//! outgoing.send_datagram("hello".into())?;
//! assert_eq!(incoming.read_datagram().await?, "hello");
//! # Ok(()) }
//! ```
//!
//! Those are raw X25519 keys. [`ClientConfig::new`] and [`ServerConfig::new`] take the Ed25519
//! identities that the other firstflight handshakes use.
//!
//! The design follows *nQUIC: Noise-Based QUIC Packet Protection*. Nothing here has been audited.

#![forbid(unsafe_code)]

#[cfg(test)]
mod attacks;
#[cfg(test)]
mod cacophony;
mod client;
mod key;
mod keyring;
mod noise;
mod resolver;
mod schedule;
mod server;
mod wire;

use firstflight_session::Version;
// What a user of any of the handshakes needs, under the same names in each crate.
#[doc(no_inline)]
pub use firstflight_record::{Id, Identity, Record};
#[doc(no_inline)]
pub use firstflight_session::{
    ErrorKind, HandshakeError, PeerIdentity, Ratchet, RatchetPolicy,
    adapter::{Negotiated, client_endpoint, endpoint_config, server_endpoint},
    aead::Cipher,
};

pub use self::{
    client::ClientConfig,
    key::{KeyError, PrivateKey, PublicKey},
    keyring::{Keyring, ServerKey, Slot},
    server::{ClientAuth, ServerConfig},
};

/// The QUIC version that selects this handshake.
pub const VERSION: Version = Version(0x4646_4e01);
