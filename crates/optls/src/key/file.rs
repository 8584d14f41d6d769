//! Keys as OpenSSL stores them: PKCS#8 and SubjectPublicKeyInfo, in PEM. No error quotes a key.

use std::path::Path;

use firstflight_record::file::{self, Access};
use firstflight_record::{FileError, TextError, armor};
use firstflight_session::Secret;
use pkcs8::der::asn1::{AnyRef, BitStringRef, OctetStringRef};
use pkcs8::der::{Decode, Encode};
use pkcs8::{
    AlgorithmIdentifierRef, LineEnding, ObjectIdentifier, PrivateKeyInfoRef, SecretDocument,
    SubjectPublicKeyInfoRef,
};
use zeroize::Zeroizing;

use super::{Curve, PrivateKey, PublicKey};
use crate::Error;

const X25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.110");
const ED25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");
const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
#[cfg(feature = "tls")]
const EC: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");
#[cfg(feature = "tls")]
const P256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7");

const MAX_FILE_LEN: usize = 64 << 10;
const ENCODES: &str = "a key of fixed size encodes";

impl Curve {
    fn algorithm(self) -> AlgorithmIdentifierRef<'static> {
        let (oid, parameters): (_, Option<&'static ObjectIdentifier>) = match self {
            Self::X25519 => (X25519, None),
            #[cfg(feature = "tls")]
            Self::P256 => (EC, Some(&P256)),
        };
        AlgorithmIdentifierRef {
            oid,
            parameters: parameters.map(AnyRef::from),
        }
    }

    fn of(algorithm: &AlgorithmIdentifierRef<'_>) -> Result<Self, Error> {
        let found = match algorithm.oids() {
            Ok((X25519, None)) => return Ok(Self::X25519),
            #[cfg(feature = "tls")]
            Ok((EC, Some(P256))) => return Ok(Self::P256),
            _ if algorithm.oid == ED25519 => "an Ed25519 signing key",
            _ if algorithm.oid == RSA => "an RSA key",
            _ => "a key of an unsupported kind",
        };
        Err(Error::Invalid(format!(
            "this is {found}, where a Diffie-Hellman key such as X25519 is needed"
        )))
    }
}

impl PublicKey {
    /// Reads a `PUBLIC KEY` file, such as `openssl pkey -pubout` writes.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        armor::load(path.as_ref(), "PUBLIC KEY", Self::from_spki)
    }

    /// Writes [`to_pem`](Self::to_pem) to a file, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), FileError> {
        file::write_atomic(path, self.to_pem().as_bytes(), Access::Public)
    }

    /// The text form: a SubjectPublicKeyInfo in PEM.
    pub fn to_pem(&self) -> String {
        armor::encode("PUBLIC KEY", &self.to_spki())
    }

    pub(crate) fn from_spki(der: &[u8]) -> Result<Self, Error> {
        let info =
            SubjectPublicKeyInfoRef::from_der(der).map_err(|e| Error::invalid("public key", e))?;
        Self::from_bytes(
            Curve::of(&info.algorithm)?,
            info.subject_public_key.as_bytes().unwrap_or_default(),
        )
    }

    pub(crate) fn to_spki(self) -> Vec<u8> {
        let subject_public_key = BitStringRef::from_bytes(self.as_bytes()).expect(ENCODES);
        let info = SubjectPublicKeyInfoRef {
            algorithm: self.curve().algorithm(),
            subject_public_key,
        };
        info.to_der().expect(ENCODES)
    }
}

impl PrivateKey {
    /// Reads a private key file, such as `openssl genpkey -algorithm x25519` writes.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        load_private(path.as_ref(), |label, der| match label {
            "PRIVATE KEY" => Self::from_pkcs8(der),
            #[cfg(feature = "tls")]
            "EC PRIVATE KEY" => Self::from_sec1(der),
            _ => Err(Error::Invalid(format!(
                "expected PRIVATE KEY, found {label}"
            ))),
        })
    }

    /// Writes the key to a new file that only its owner can read. It never overwrites.
    pub fn save_new(&self, path: impl AsRef<Path>) -> Result<(), FileError> {
        file::write_new(path, self.to_pem().as_bytes(), Access::Private)
    }

    /// The text form: PKCS#8 version 1 in PEM.
    pub fn to_pem(&self) -> Zeroizing<String> {
        let document = match self.public.curve() {
            Curve::X25519 => {
                let key = OctetStringRef::new(self.secret.expose()).expect(ENCODES);
                let key = Zeroizing::new(key.to_der().expect(ENCODES));
                let info = PrivateKeyInfoRef::new(
                    Curve::X25519.algorithm(),
                    OctetStringRef::new(&key).expect(ENCODES),
                );
                SecretDocument::encode_msg(&info).expect(ENCODES)
            }
            #[cfg(feature = "tls")]
            Curve::P256 => {
                let key = p256::SecretKey::from_slice(self.secret.expose())
                    .expect("the scalar is in range");
                pkcs8::EncodePrivateKey::to_pkcs8_der(&key).expect(ENCODES)
            }
        };
        document
            .to_pem("PRIVATE KEY", LineEnding::LF)
            .expect(ENCODES)
    }

    fn from_pkcs8(der: &[u8]) -> Result<Self, Error> {
        let info = PrivateKeyInfoRef::from_der(der).map_err(|_| damaged())?;
        let inner = info.private_key.as_bytes();
        match Curve::of(&info.algorithm)? {
            Curve::X25519 => {
                let key = <&OctetStringRef>::from_der(inner).map_err(|_| damaged())?;
                let secret = Secret::new(key.as_bytes().try_into().map_err(|_| damaged())?);
                Self::from_secret(Curve::X25519, secret).ok_or_else(damaged)
            }
            #[cfg(feature = "tls")]
            Curve::P256 => Self::from_sec1(inner),
        }
    }

    #[cfg(feature = "tls")]
    fn from_sec1(der: &[u8]) -> Result<Self, Error> {
        let key = p256::SecretKey::from_sec1_der(der).map_err(|_| {
            Error::Invalid("the key is damaged, or on a curve other than P-256".into())
        })?;
        Self::from_secret(Curve::P256, Secret::new(key.to_bytes().into())).ok_or_else(damaged)
    }
}

fn damaged() -> Error {
    Error::Invalid("the private key is damaged".into())
}

/// Hands the label and the bytes of a file's only private key to `parse`.
pub(crate) fn load_private<T>(
    path: &Path,
    parse: impl FnOnce(&str, &[u8]) -> Result<T, Error>,
) -> Result<T, FileError> {
    let text = file::read_text(path, MAX_FILE_LEN)?;
    let read = || -> Result<T, TextError> {
        let blocks = armor::blocks(&text)?;
        let mut keys = blocks
            .iter()
            .filter(|block| block.label.ends_with("PRIVATE KEY"));
        match (keys.next(), keys.next(), blocks.first()) {
            (_, Some(second), _) => {
                Err(second.error("this is a second private key; keep only one"))
            }
            (Some(key), ..) if key.label.starts_with("ENCRYPTED") => {
                Err(key.error("the key is encrypted; decrypt it with `openssl pkey`"))
            }
            (Some(key), ..) => parse(key.label, &key.decode()?).map_err(|error| key.error(error)),
            (None, _, Some(other)) => {
                Err(other.error(format!("expected PRIVATE KEY, found {}", other.label)))
            }
            (None, _, None) => Err(armor::missing(&text, "PRIVATE KEY")),
        }
    };
    read().map_err(|error| FileError::invalid(path, error))
}
