//! The ratchet's key schedule. An epoch's keys reveal neither the epoch before nor the one after.

use std::ops::Deref;

use quinn_proto::Side;
use ring::aead::quic;

use crate::{
    Secret, Secrets,
    aead::{self, Cipher, TAG_LEN},
    kdf,
};

/// One side's keys for one epoch.
#[cfg_attr(test, derive(Clone))]
pub(super) struct Epoch {
    pub(super) send: Key,
    pub(super) receive: Key,
    chain: Secret,
}

impl Epoch {
    /// Epoch 0, which uses the handshake's traffic secrets as they are.
    pub(super) fn first(side: Side, secrets: &Secrets) -> Self {
        let chain = kdf::extract(
            b"firstflight ratchet",
            &[secrets.client.expose(), secrets.server.expose()],
        );
        Self::new(side, secrets, chain)
    }

    /// The epoch that follows an exchange whose result is `shared`.
    pub(super) fn next(&self, side: Side, shared: &Secret) -> Self {
        let step = kdf::extract(self.chain.expose(), &[shared.expose()]);
        let secrets = Secrets {
            cipher: self.send.cipher,
            client: step.expand("ratchet client", &[]),
            server: step.expand("ratchet server", &[]),
        };
        Self::new(side, &secrets, step.expand("ratchet chain", &[]))
    }

    fn new(side: Side, secrets: &Secrets, chain: Secret) -> Self {
        let keys = secrets.pair(side, Key::new);
        Self {
            send: keys.local,
            receive: keys.remote,
            chain,
        }
    }
}

/// One direction's packet key.
pub(super) struct Key {
    key: aead::Key,
    cipher: Cipher,
    /// Lets a test copy the key, as a thief would.
    #[cfg(test)]
    secret: Secret,
}

impl Key {
    fn new(cipher: Cipher, secret: &Secret) -> Self {
        Self {
            key: aead::Key::new(cipher, secret),
            cipher,
            #[cfg(test)]
            secret: secret.clone(),
        }
    }
}

#[cfg(test)]
impl Clone for Key {
    fn clone(&self) -> Self {
        Self::new(self.cipher, &self.secret)
    }
}

impl Deref for Key {
    type Target = aead::Key;

    fn deref(&self) -> &aead::Key {
        &self.key
    }
}

/// Hides the control byte. Like QUIC's header keys, it lasts as long as the connection.
pub(super) struct Mask(quic::HeaderProtectionKey);

impl Mask {
    pub(super) fn new(first: &Epoch) -> Self {
        let algorithm = match first.send.cipher {
            Cipher::Aes128Gcm => &quic::AES_128,
            Cipher::ChaCha20Poly1305 => &quic::CHACHA20,
        };
        let key = first.chain.expand("ratchet mask", &[]);
        let key = quic::HeaderProtectionKey::new(algorithm, &key.expose()[..algorithm.key_len()]);
        Self(key.expect("the key has the cipher's length"))
    }

    /// The mask for the control byte that follows `tag`.
    pub(super) fn after(&self, tag: &[u8; TAG_LEN]) -> u8 {
        self.0.new_mask(tag).expect("a tag is as long as a sample")[0]
    }
}
