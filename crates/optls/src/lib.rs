//! Handshakes with no signature in them.
//!
//! A server holds a certified Diffie-Hellman key `s`. It proves who it is with a MAC keyed from
//! `DH(x, s)`, where `x` is the client's ephemeral key. So its signing key can stay offline, and a
//! transcript proves nothing to a third party. This crate has the idea in two forms:
//!
//! - OPTLS (Krawczyk and Wee, *The OPTLS Protocol and TLS 1.3*), as a handshake for quinn:
//!   [`ClientConfig`] and [`ServerConfig`].
//! - `draft-ietf-tls-semistatic-dh`, as a plug-in to unmodified rustls: the `tls` module.
//!
//! Both use the same credentials. An [`Issuer`] makes a [`Credential`] for a [`PrivateKey`], the two
//! together are a [`CertifiedKey`], and the peer checks it against its [`Trust`].
//!
//! Nothing here has been audited. OPTLS's early data can be replayed and is not forward secret, so
//! it is off unless both sides ask for it. The `bloom-quic` crate has early data with neither fault.
//!
//! ```
//! use std::time::Duration;
//!
//! use optls::{CertifiedKey, ClientConfig, Curve, Identity, Issuer, Period, PrivateKey, Role};
//! use optls::{ServerConfig, client_endpoint, server_endpoint};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // Offline, once a day.
//! let (identity, key) = (Identity::generate(), PrivateKey::generate(Curve::X25519));
//! let period = Period::from_now(Duration::from_secs(2 * 86_400));
//! let credential = Issuer::from(&identity).delegate(key.public_key(), Role::Server, period)?;
//!
//! // The server, which never sees the identity's private key.
//! let config = ServerConfig::new(CertifiedKey::new(credential, key)?);
//! let server = server_endpoint("127.0.0.1:0".parse()?, config)?;
//!
//! let client = client_endpoint("127.0.0.1:0".parse()?, ClientConfig::new([identity.id()]))?;
//! let connecting = client.connect(server.local_addr()?, "localhost")?;
//! let accepting = async { server.accept().await.expect("the endpoint is open").await };
//! tokio::try_join!(connecting, accepting)?;
//! # Ok(()) }
//! ```
//!
//! # Features
//! All are on by default. Without them, OPTLS works with keys delegated by a firstflight identity.
//!
//! - `x509`: certificates, and delegation by the holder of a certificate.
//! - `tls`: the rustls plug-in, and P-256.
//! - `fast-x25519`: curve arithmetic from graviola.

#![forbid(unsafe_code)]

mod credential;
mod error;
mod issuer;
mod key;
mod period;
mod session;
#[cfg(feature = "tls")]
pub mod tls;
mod trust;
#[cfg(feature = "x509")]
pub mod x509;

// What a user of any of the handshakes needs, under the same names in each crate.
#[doc(no_inline)]
pub use firstflight_record::{Id, Identity, Record, Roots};
#[doc(no_inline)]
pub use firstflight_session::{
    ErrorKind, HandshakeError, PeerIdentity, Ratchet, RatchetPolicy,
    adapter::{Negotiated, client_endpoint, endpoint_config, server_endpoint},
    aead::Cipher,
};

pub use self::credential::{CertifiedKey, Credential, Role};
pub use self::error::Error;
pub use self::issuer::Issuer;
pub use self::key::{Curve, PrivateKey, PublicKey};
pub use self::period::Period;
pub use self::session::{
    Cache, ClientConfig, Details, Mode, Psk, ServerConfig, ServerKey, VERSION,
};
pub use self::trust::Trust;
