//! The polynomials in `γ` that tie a ciphertext to its tag and its slots. All are public.

use crate::curve::Scalar;
use crate::hash;

/// The coefficients of `(1 + H(tag)·X) · ∏(1 + aᵢX)` over `indices`, lowest first.
pub(crate) fn product(tag: &[u8; 32], indices: impl IntoIterator<Item = usize>) -> Vec<Scalar> {
    let start = vec![Scalar::one(), hash::tag_scalar(tag)];
    indices.into_iter().fold(start, times_slot)
}

/// Multiplies by `1 + aᵢX`.
pub(crate) fn times_slot(mut coefficients: Vec<Scalar>, index: usize) -> Vec<Scalar> {
    let a = hash::slot_scalar(index);
    coefficients.push(Scalar::default());
    for j in (1..coefficients.len()).rev() {
        coefficients[j] = coefficients[j] + a * coefficients[j - 1];
    }
    coefficients
}
