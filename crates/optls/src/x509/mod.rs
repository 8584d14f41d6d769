//! X.509 certificates for Diffie-Hellman keys, and for signing keys that delegate to them.
//!
//! A [`Signer`] issues them, and [`Trust::with_roots`](crate::Trust::with_roots) accepts them.
//! Certificates from other tools work if they have the right key usage:
//!
//! | Certificate for | Needs |
//! |---|---|
//! | An X25519 key | `keyAgreement` |
//! | A P-256 Diffie-Hellman key | `keyAgreement`, and not `digitalSignature` |
//! | A key that delegates | `digitalSignature`, and RFC 9345's `DelegationUsage` extension |
//! | An intermediate authority | `keyCertSign`, if it lists any usage |
//!
//! ```
//! use std::time::Duration;
//!
//! use firstflight_record::Identity;
//! use optls::{Curve, PrivateKey, Period, Role, Roots, Trust, x509::Signer};
//!
//! let period = Period::from_now(Duration::from_secs(90 * 86_400));
//! let authority = Signer::root("Example root", &Identity::generate(), period)?;
//! let key = PrivateKey::generate(Curve::X25519);
//! let credential = authority.certify(key.public_key(), &["example.net"], Role::Server, period)?;
//!
//! let trust = Trust::default().with_roots(Roots::new(authority.certificates())?);
//! assert!(trust.verify_server(&credential, "example.net", period.not_before()).is_ok());
//! assert!(trust.verify_server(&credential, "example.org", period.not_before()).is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod build;
mod signer;
mod verify;

use rustls::SignatureScheme;
use rustls::pki_types::SignatureVerificationAlgorithm;
use x509_cert::spki::ObjectIdentifier;

pub use self::signer::Signer;
pub(crate) use self::verify::{Parsed, Use, check, check_delegation};
use crate::credential::Statement;

/// RFC 9345, section 4.2.
const DELEGATION_USAGE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.44363.44");

/// The schemes that may sign a delegation, which are those of TLS 1.3.
const DELEGATION_SCHEMES: [(SignatureScheme, &dyn SignatureVerificationAlgorithm); 4] = [
    (SignatureScheme::ED25519, webpki::ring::ED25519),
    (
        SignatureScheme::ECDSA_NISTP256_SHA256,
        webpki::ring::ECDSA_P256_SHA256,
    ),
    (
        SignatureScheme::ECDSA_NISTP384_SHA384,
        webpki::ring::ECDSA_P384_SHA384,
    ),
    (
        SignatureScheme::RSA_PSS_SHA256,
        webpki::ring::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
    ),
];

/// What a certificate's key signs to delegate. It is framed as TLS 1.3 frames all that it signs.
fn delegation_message(statement: &[u8]) -> Vec<u8> {
    [&[b' '; 64], Statement::CONTEXT.as_bytes(), &[0], statement].concat()
}
