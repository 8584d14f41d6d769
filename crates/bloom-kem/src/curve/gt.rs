//! The target group: its encoding at half size, and powers with secret exponents.

use super::{Fp, Fp2, Fp12, Scalar};

pub(crate) const LEN: usize = 288;

/// Encodes `a + b·w` as `(1 + a) / b`, which determines an element of norm 1 other than ±1.
pub(crate) fn encode(element: &Fp12) -> [u8; LEN] {
    let zero = Default::default();
    let mut numerator = Fp12(element.0, zero);
    numerator.0[0] = numerator.0[0] + Fp12::one().0[0];
    let quotient = numerator * Fp12(element.1, zero).invert();
    let mut bytes = [0; LEN];
    let coefficients = quotient.0.into_iter().flat_map(|c| [c.0, c.1]);
    for (chunk, coefficient) in bytes.as_chunks_mut().0.iter_mut().zip(coefficients) {
        *chunk = coefficient.to_bytes();
    }
    bytes
}

/// Decodes `c` to `(c + w) / (c − w)`, which is never 1, and checks that its order is `r`.
pub(crate) fn decode(bytes: &[u8; LEN]) -> Option<Fp12> {
    let mut c = [Fp2::default(); 3];
    for (c, pair) in c.iter_mut().zip(bytes.as_chunks().0.chunks(2)) {
        *c = Fp2(Fp::from_bytes(&pair[0])?, Fp::from_bytes(&pair[1])?);
    }
    let w = Fp12::one().0;
    let element = Fp12(c, w) * Fp12(c, w.map(|c| -c)).invert();
    element.in_subgroup().then_some(element)
}

pub(crate) fn power(base: &Fp12, exponent: &Scalar) -> Fp12 {
    let limbs = exponent.to_limbs();
    (0..255).rev().fold(Fp12::one(), |result, bit| {
        let square = result.cyclotomic_square();
        let choice = (limbs[bit / 64] >> (bit % 64)) as u8 & 1;
        super::ffi::select(&square, &(square * *base), choice.into())
    })
}
