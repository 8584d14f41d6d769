//! The protection that needs no handshake: Initial keys and Retry tags (RFC 9001, 5.2 and 5.8).
//!
//! Both are public. They only tie a packet to its version and connection id.

use quinn_proto::{Side, crypto::Keys};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::{
    Secret, Secrets, Version,
    aead::{self, Cipher, TAG_LEN},
    codec::Put,
    kdf,
};

/// The constants that a QUIC version defines.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Constants {
    salt: [u8; 20],
    retry_key: [u8; 16],
    retry_nonce: [u8; 12],
}

impl Constants {
    /// Every custom version takes its constants from a hash of its number.
    pub(crate) fn of(version: Version) -> Self {
        fn derive<const N: usize>(label: &str, version: Version) -> [u8; N] {
            let hash = kdf::hash(label, &[&version.0.to_be_bytes()]);
            std::array::from_fn(|i| hash[i])
        }
        Self {
            salt: derive("firstflight initial salt", version),
            retry_key: derive("firstflight retry key", version),
            retry_nonce: derive("firstflight retry nonce", version),
        }
    }

    pub(crate) fn secrets(&self, destination: &[u8]) -> Secrets {
        let initial = kdf::extract(&self.salt, &[destination]);
        let derive = |label| Secret::filled_by(|secret| initial.expand_quic(label, secret));
        Secrets {
            cipher: Cipher::Aes128Gcm,
            client: derive("client in"),
            server: derive("server in"),
        }
    }

    pub(super) fn keys(&self, destination: &[u8], side: Side) -> Keys {
        self.secrets(destination).keys(side)
    }

    /// The tag of the Retry packet made of `parts`, which answers an Initial sent to `original`.
    pub(super) fn retry_tag(&self, original: &[u8], parts: &[&[u8]]) -> [u8; TAG_LEN] {
        let mut pseudo_packet = vec![original.len() as u8];
        pseudo_packet.put(original);
        parts.iter().for_each(|part| pseudo_packet.put(part));
        aead::Key::from_parts(
            Cipher::Aes128Gcm,
            &self.retry_key,
            Zeroizing::new(self.retry_nonce),
        )
        .seal(0u64, &pseudo_packet, &mut [])
    }

    pub(super) fn is_valid_retry(&self, original: &[u8], header: &[u8], payload: &[u8]) -> bool {
        payload
            .split_last_chunk::<TAG_LEN>()
            .is_some_and(|(token, tag)| {
                self.retry_tag(original, &[header, token]).ct_eq(tag).into()
            })
    }
}
