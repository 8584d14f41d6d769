//! Arithmetic on BLS12-381. A function takes time independent of its scalars unless its name says
//! otherwise.

mod ffi;
pub(crate) mod gt;

use rand_core::CryptoRng;
use zeroize::Zeroizing;

pub(crate) use ffi::{Affine, Field, Fp, Fp2, Fp12, Jacobian, Scalar};

pub(crate) type G1 = Affine<Fp>;
pub(crate) type G2 = Affine<Fp2>;

impl Scalar {
    pub(crate) fn one() -> Self {
        Self::from_limbs([1, 0, 0, 0])
    }

    pub(crate) fn random(rng: &mut (impl CryptoRng + ?Sized)) -> Zeroizing<Self> {
        let mut bytes = Zeroizing::new([0; 64]);
        rng.fill_bytes(&mut *bytes);
        Zeroizing::new(Self::reduce(&bytes))
    }
}

impl<F: Field> Affine<F> {
    /// Decodes a point of the prime-order subgroup other than the identity.
    pub(crate) fn decode(bytes: &F::Compressed) -> Option<Self> {
        F::decompress(bytes).filter(|point| *point != Self::default() && F::in_subgroup(point))
    }

    pub(crate) fn encode(&self) -> F::Compressed {
        F::compress(self)
    }

    pub(crate) fn multiply(&self, scalar: &Scalar) -> Self {
        F::to_affine(&F::multiply(self, scalar))
    }
}

/// The sum of `scalars[i]·points[i]`.
pub(crate) fn combine<F: Field>(points: &[Affine<F>], scalars: &[Scalar]) -> Affine<F> {
    let terms = points
        .iter()
        .zip(scalars)
        .map(|(point, scalar)| F::multiply(point, scalar));
    F::to_affine(&terms.fold(Jacobian::default(), |sum, term| F::add_points(&sum, &term)))
}
