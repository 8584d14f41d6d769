//! Encapsulation, with and without tables. Both give the same result from the same randomness, in
//! time independent of the secret `t`.

use std::fmt;

use ed25519_dalek::SigningKey;
use rand_core::CryptoRng;
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::curve::{self, Fp12, G1, G2, Scalar, gt};
use crate::hash::{self, Digest};
use crate::{Ciphertext, PublicKey, SharedKey, polynomial};

impl PublicKey {
    /// Makes a fresh shared key and its ciphertext, both bound to the associated data `ad`.
    pub fn encapsulate(
        &self,
        ad: &[u8],
        rng: &mut (impl CryptoRng + ?Sized),
    ) -> (Ciphertext, SharedKey) {
        self.prepare(rng).finish(ad)
    }

    /// Does all of an encapsulation that does not depend on the associated data.
    pub fn prepare(&self, rng: &mut (impl CryptoRng + ?Sized)) -> Prepared {
        let key = &self.0;
        Prepared::new(self, rng, |t, p| {
            let c2 = curve::combine(&key.powers, p).multiply(t);
            (key.w.multiply(t), c2, gt::power(&key.v, t))
        })
    }
}

/// A public key with tables that make encapsulation several times faster.
#[derive(Debug)]
pub struct Encapsulator {
    key: PublicKey,
}

impl Encapsulator {
    /// Builds the tables.
    pub fn new(key: PublicKey) -> Self {
        Self { key }
    }

    /// The key that this encapsulates to.
    pub fn public_key(&self) -> &PublicKey {
        &self.key
    }

    /// Like [`PublicKey::encapsulate`].
    pub fn encapsulate(
        &self,
        ad: &[u8],
        rng: &mut (impl CryptoRng + ?Sized),
    ) -> (Ciphertext, SharedKey) {
        self.prepare(rng).finish(ad)
    }

    /// Like [`PublicKey::prepare`].
    pub fn prepare(&self, rng: &mut (impl CryptoRng + ?Sized)) -> Prepared {
        self.key.prepare(rng)
    }
}

/// An encapsulation that lacks only its associated data. It is zeroed on drop.
pub struct Prepared(Box<Parts>);

struct Parts {
    key_id: Digest,
    c1: [u8; 48],
    c2: [u8; 96],
    z: Zeroizing<Fp12>,
    signer: SigningKey,
}

impl Prepared {
    /// `raise` maps `t` and the coefficients of `P` to `w^t`, `h^(t·P(γ))` and `v^t`.
    fn new(
        key: &PublicKey,
        rng: &mut (impl CryptoRng + ?Sized),
        raise: impl FnOnce(&Scalar, &[Scalar]) -> (G1, G2, Fp12),
    ) -> Self {
        let mut seed = Zeroizing::new([0; 32]);
        rng.fill_bytes(&mut *seed);
        let signer = SigningKey::from_bytes(&seed);
        let tag = signer.verifying_key().to_bytes();
        let p = polynomial::product(&tag, key.indices(&tag));
        let (mut c1, c2, z) = raise(&Scalar::random(rng), &p);
        c1.y = -c1.y;
        Self(Box::new(Parts {
            key_id: key.0.id,
            c1: c1.encode(),
            c2: c2.encode(),
            z: Zeroizing::new(z),
            signer,
        }))
    }

    /// Binds the encapsulation to `ad`, at the cost of one Ed25519 signature.
    pub fn finish(self, ad: &[u8]) -> (Ciphertext, SharedKey) {
        let parts = &self.0;
        let signed = Ciphertext::sign(&parts.c1, &parts.c2, &parts.signer, ad);
        let key = hash::shared_key(&parts.key_id, &parts.z, &signed.ciphertext, &signed.message);
        (signed.ciphertext, key)
    }
}

impl ZeroizeOnDrop for Prepared {}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").finish_non_exhaustive()
    }
}
