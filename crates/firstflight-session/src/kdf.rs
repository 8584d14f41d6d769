//! HKDF, HMAC and transcripts on SHA-256. Every derivation has a label, and every input a length.
//!
//! ```
//! use firstflight_session::{Version, kdf::{self, Transcript}};
//!
//! let mut transcript = Transcript::new("example", Version(7));
//! transcript.add(b"hello");
//! let key = kdf::extract(&transcript.hash(), &[&[1; 32]]).expand("finished", &[]);
//! assert!(key.verify_mac(b"message", &key.mac(b"message")));
//! ```

use hkdf::{Hkdf, HkdfExtract};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use zeroize::Zeroize;

use crate::{Secret, Version, codec::Put};

/// A SHA-256 hash.
pub type Hash = [u8; 32];

/// The most bytes that one expansion gives.
pub const MAX_EXPANSION: usize = 255 * 32;

/// HKDF-Extract over the concatenation of `inputs`, which must each have a fixed length.
pub fn extract(salt: &[u8], inputs: &[&[u8]]) -> Secret {
    let mut extract = HkdfExtract::<Sha256>::new(Some(salt));
    inputs.iter().for_each(|input| extract.input_ikm(input));
    let (mut key, _) = extract.finalize();
    let secret = Secret::filled_by(|bytes| bytes.copy_from_slice(&key));
    key.as_mut_slice().zeroize();
    secret
}

/// SHA-256 of `label` and each of `parts`, all written as vectors.
pub fn hash(label: &str, parts: &[&[u8]]) -> Hash {
    let mut transcript = Transcript(Sha256::new());
    transcript.add(label.as_bytes());
    parts.iter().for_each(|part| transcript.add(part));
    transcript.0.finalize().into()
}

impl Secret {
    /// A new secret, by [`expand_into`](Self::expand_into).
    pub fn expand(&self, label: &str, context: &[u8]) -> Self {
        Self::filled_by(|bytes| self.expand_into(label, context, bytes))
    }

    /// TLS 1.3's HKDF-Expand-Label, with the prefix `ff1 ` in place of `tls13 `.
    ///
    /// # Panics
    /// If `label` is over 200 bytes, `context` over 255, or `output` over [`MAX_EXPANSION`].
    pub fn expand_into(&self, label: &str, context: &[u8], output: &mut [u8]) {
        self.expand_label("ff1 ", label, context, output);
    }

    /// HKDF-Expand-Label as QUIC uses it for packet protection.
    pub(crate) fn expand_quic(&self, label: &str, output: &mut [u8]) {
        self.expand_label("tls13 ", label, &[], output);
    }

    fn expand_label(&self, prefix: &str, label: &str, context: &[u8], output: &mut [u8]) {
        let info: [&[u8]; 6] = [
            &(output.len() as u16).to_be_bytes(),
            &[u8::try_from(prefix.len() + label.len()).expect("the label is too long")],
            prefix.as_bytes(),
            label.as_bytes(),
            &[u8::try_from(context.len()).expect("the context is too long")],
            context,
        ];
        Hkdf::<Sha256>::from_prk(self.expose())
            .expect("a secret is as long as a hash")
            .expand_multi_info(&info, output)
            .expect("the output is too long");
    }

    /// HMAC of `message` under this secret.
    pub fn mac(&self, message: &[u8]) -> Hash {
        let mac = Hmac::<Sha256>::new_from_slice(self.expose()).expect("HMAC takes any key");
        mac.chain_update(message).finalize().into_bytes().into()
    }

    /// Whether `tag` is the HMAC of `message`, compared in constant time.
    #[must_use]
    pub fn verify_mac(&self, message: &[u8], tag: &[u8]) -> bool {
        self.mac(message).as_slice().ct_eq(tag).into()
    }
}

/// A running hash of a handshake.
#[derive(Clone, Debug)]
pub struct Transcript(Sha256);

impl Transcript {
    /// Starts with two vectors: the protocol's name, and the QUIC version in 4 bytes.
    pub fn new(protocol: &str, version: Version) -> Self {
        let mut transcript = Self(Sha256::new());
        transcript.add(protocol.as_bytes());
        transcript.add(&version.0.to_be_bytes());
        transcript
    }

    /// Appends `part` as a vector.
    pub fn add(&mut self, part: &[u8]) {
        Hashing(&mut self.0).put_vector(part);
    }

    /// The hash of everything so far.
    pub fn hash(&self) -> Hash {
        self.0.clone().finalize().into()
    }
}

struct Hashing<'a>(&'a mut Sha256);

impl Put for Hashing<'_> {
    fn put(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }
}
