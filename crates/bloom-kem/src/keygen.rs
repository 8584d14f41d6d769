//! Key generation, in time independent of the master secrets `γ` and `g`. Neither outlives it, and
//! nor does anything from which an erased slot could be rebuilt.

use std::iter::successors;
use std::sync::atomic::{AtomicBool, Ordering};

use rand_core::CryptoRng;
use rayon::prelude::*;

use crate::curve::{Field, Fp, Fp2, G1, Scalar, Table, invert_each, miller_loop};
use crate::memory::LockedBytes;
use crate::params::Shape;
use crate::secret::{Scratch, declassify, scrubbed};
use crate::slots::{SLOT_LEN, Slot, Slots};
use crate::{PublicKey, hash};

/// Slots that share their inversions. It is also the work done between looks at the cancel flag.
const BATCH: usize = 256;

/// Returns `None` if `cancel` was set.
pub(crate) fn generate(
    shape: Shape,
    rng: &mut (impl CryptoRng + ?Sized),
    cancel: &AtomicBool,
) -> Option<(PublicKey, Slots)> {
    scrubbed(|| {
        let gamma = Scalar::random(rng);
        let g = Fp::generator().multiply(&Scalar::random(rng));
        let h = declassify(Fp2::generator().multiply(&Scalar::random(rng)));

        let w = declassify(g.multiply(&gamma));
        let v = miller_loop([(&g, &h)])
            .expect("the generator returned zero")
            .final_exponentiation();
        let powers = successors(Some(h), |power| Some(declassify(power.multiply(&gamma))));
        let key = PublicKey::new(
            shape,
            w,
            declassify(v),
            powers.take(shape.hashes + 2).collect(),
        );

        let g = Table::new(&[g], 7);
        let mut region = LockedBytes::new(shape.slots().saturating_mul(SLOT_LEN));
        let batches = region.as_chunks_mut().0.par_chunks_mut(BATCH);
        batches.enumerate().try_for_each(|(batch, slots)| {
            let wanted = !cancel.load(Ordering::Relaxed);
            wanted.then(|| scrubbed(|| fill(slots, batch * BATCH, &gamma, &g)))
        })?;
        Some((key, Slots::new(shape, region)))
    })
}

/// Sets slot `i` to `g^(1/(1 + aᵢγ))`, for `i` from `first` on.
fn fill(slots: &mut [Slot], first: usize, gamma: &Scalar, g: &Table<G1>) {
    let one = Scalar::one();
    let denominators =
        Scratch::from_fn(slots.len(), |i| one + hash::slot_scalar(first + i) * *gamma);
    let exponents = invert_each(&denominators);
    for (slot, point) in slots.iter_mut().zip(g.multiply_each(&exponents).iter()) {
        *slot = point.encode();
    }
}
