//! Key generation, in time independent of the master secrets `γ` and `g`. Neither outlives it.

use std::sync::atomic::{AtomicBool, Ordering};

use rand_core::CryptoRng;
use rayon::prelude::*;
use zeroize::Zeroizing;

use crate::curve::{Field, Fp, Fp2, Fp12, Scalar};
use crate::memory::Region;
use crate::params::Shape;
use crate::slots::{SLOT_LEN, Slots};
use crate::{PublicKey, hash};

pub(crate) fn generate(
    shape: Shape,
    rng: &mut (impl CryptoRng + ?Sized),
    cancel: &AtomicBool,
) -> Option<(PublicKey, Slots)> {
    let gamma = Scalar::random(rng);
    let g = Zeroizing::new(Fp::generator().multiply(&Scalar::random(rng)));
    let h = Fp2::generator().multiply(&Scalar::random(rng));
    let powers = std::iter::successors(Some(h), |power| Some(power.multiply(&gamma)));
    let v = Fp12::miller_loop(&g, &h).final_exponentiation();
    let key = PublicKey::new(
        shape,
        g.multiply(&gamma),
        v,
        powers.take(shape.hashes + 2).collect(),
    );
    let mut region = Region::new(shape.slots().saturating_mul(SLOT_LEN));
    region
        .as_chunks_mut()
        .0
        .par_iter_mut()
        .enumerate()
        .try_for_each(|(index, slot)| {
            let exponent = (Scalar::one() + hash::slot_scalar(index) * *gamma).invert();
            *slot = g.multiply(&exponent).encode();
            (!cancel.load(Ordering::Relaxed)).then_some(())
        })?;
    Some((key, Slots::new(shape, region)))
}
