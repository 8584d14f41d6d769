//! A 32-byte secret that cannot be printed, compares in constant time and is erased on drop.

use std::fmt;

use subtle::ConstantTimeEq;
use zeroize::{Zeroize, ZeroizeOnDrop};

use crate::Random;

/// 32 secret bytes. [`kdf`](crate::kdf) derives one from another.
///
/// The bytes stay in one place on the heap, so moving a secret leaves no copy behind.
pub struct Secret(Box<[u8; 32]>);

impl Secret {
    /// Takes over `bytes`. The caller erases any copy that it still has.
    pub fn new(mut bytes: [u8; 32]) -> Self {
        let secret = Self::filled_by(|place| *place = bytes);
        bytes.zeroize();
        secret
    }

    /// A fresh secret.
    pub fn random(random: &dyn Random) -> Self {
        Self::filled_by(|bytes| random.fill(bytes))
    }

    /// A secret that `fill` writes in place.
    pub fn filled_by(fill: impl FnOnce(&mut [u8; 32])) -> Self {
        let mut secret = Self(Box::new([0; 32]));
        fill(&mut secret.0);
        secret
    }

    /// The bytes themselves.
    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }
}

impl Clone for Secret {
    fn clone(&self) -> Self {
        Self::filled_by(|bytes| bytes.copy_from_slice(self.expose()))
    }
}

impl Zeroize for Secret {
    fn zeroize(&mut self) {
        self.0.zeroize();
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        self.zeroize();
    }
}

impl ZeroizeOnDrop for Secret {}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&*other.0).into()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
