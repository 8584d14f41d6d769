//! The costly half of decapsulation, which runs after the key has been punctured.

use std::fmt;

use rand_core::CryptoRng;
use rayon::prelude::*;
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::curve::{self, Field, Fp, Fp12, G1, G2, Scalar};
use crate::slots::Taken;
use crate::{Error, PublicKey, SharedKey, Verified, hash, polynomial};

/// The last copy of a slot that opens one ciphertext. It is zeroed on drop.
///
/// A ciphertext that is well signed but not well formed opens to an unrelated random key, so
/// success means nothing until the key has authenticated something.
pub struct Opening {
    pub(crate) key: PublicKey,
    pub(crate) verified: Verified,
    pub(crate) indices: Vec<usize>,
    pub(crate) slot: Taken,
}

impl Opening {
    /// Checks the ciphertext's points and recovers its key, on the calling thread.
    pub fn open(self, rng: &mut (impl CryptoRng + ?Sized)) -> Result<SharedKey, Error> {
        self.open_with(&Scalar::random(rng))
    }

    /// Like [`open`](Self::open), but sooner if the current rayon pool has an idle thread.
    pub fn open_split(self, rng: &mut (impl CryptoRng + ?Sized)) -> Result<SharedKey, Error> {
        let rho = Scalar::random(rng);
        let (left, right) = rayon::join(|| self.left(&rho), || self.right(&rho));
        Ok(self.finish(left? * right?))
    }

    /// Opens each of `openings` across the current rayon pool, and keeps their order.
    pub fn open_batch(
        openings: Vec<Self>,
        rng: &mut (impl CryptoRng + ?Sized),
    ) -> Vec<Result<SharedKey, Error>> {
        let rhos: Vec<_> = openings.iter().map(|_| Scalar::random(rng)).collect();
        openings
            .into_par_iter()
            .zip(&rhos)
            .map(|(opening, rho)| opening.open_with(rho))
            .collect()
    }

    fn open_with(&self, rho: &Scalar) -> Result<SharedKey, Error> {
        Ok(self.finish(self.left(rho)? * self.right(rho)?))
    }

    fn left(&self, rho: &Scalar) -> Result<Fp12, Error> {
        let ciphertext = &self.verified.ciphertext;
        let c1 = G1::decode(&ciphertext.c1()).ok_or(Error::Element("the ciphertext's C1"))?;
        let others = self
            .indices
            .iter()
            .copied()
            .filter(|&index| index != self.slot.index);
        let q = polynomial::product(&ciphertext.tag(), others);
        let mut exponent = Zeroizing::new(polynomial::times_slot(q.clone(), self.slot.index));
        for (j, coefficient) in exponent.iter_mut().enumerate() {
            *coefficient = *coefficient * *rho + q.get(j + 1).copied().unwrap_or_default();
        }
        Ok(Fp12::miller_loop(
            &c1,
            &curve::combine(&self.key.0.powers, &exponent),
        ))
    }

    fn right(&self, rho: &Scalar) -> Result<Fp12, Error> {
        let c2 = G2::decode(&self.verified.ciphertext.c2())
            .ok_or(Error::Element("the ciphertext's C2"))?;
        let slot =
            Fp::decompress(&self.slot.bytes).ok_or(Error::Element("the secret key's slot"))?;
        Ok(Fp12::miller_loop(
            &curve::combine(&[slot, self.key.0.w], &[Scalar::one(), *rho]),
            &c2,
        ))
    }

    fn finish(&self, product: Fp12) -> SharedKey {
        let Verified {
            ciphertext,
            message,
        } = &self.verified;
        hash::shared_key(
            &self.key.0.id,
            &product.final_exponentiation(),
            ciphertext,
            message,
        )
    }
}

impl ZeroizeOnDrop for Opening {}

impl fmt::Debug for Opening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opening").finish_non_exhaustive()
    }
}
