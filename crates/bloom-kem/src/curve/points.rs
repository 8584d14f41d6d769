//! `G1` and `G2`: their encodings, their endomorphisms, and additions that share an inversion.

use super::lookup::Limbs;
use super::table::Group;
use super::{Affine, Field, Fp, Fp2, Jacobian, Scalar, invert_each};
use crate::secret::{Scratch, declassify};

/// The field of a group's coordinates, with the map on them that multiplies a point by `u` or `u²`.
pub(crate) trait Coordinate: Field + Limbs {
    const PARTS: usize;

    fn endomorphism(point: &Affine<Self>) -> Affine<Self>;
}

impl Coordinate for Fp {
    const PARTS: usize = 2;

    fn endomorphism(point: &Affine<Self>) -> Affine<Self> {
        /// A cube root of unity.
        const BETA: Fp = Fp([
            0x30f1_361b_798a_64e8,
            0xf3b8_ddab_7ece_5a2a,
            0x16a8_ca3a_c615_77f7,
            0xc26a_2ff8_74fd_029b,
            0x3636_b766_6070_1c6e,
            0x051b_a4ab_241b_6160,
        ]);
        Affine {
            x: point.x * BETA,
            y: -point.y,
        }
    }
}

impl Coordinate for Fp2 {
    const PARTS: usize = 4;

    /// The negative of the Frobenius map, carried over to the twist.
    fn endomorphism(point: &Affine<Self>) -> Affine<Self> {
        /// `(1 + i)^((1 − p)/3)` is this times `i`.
        const X: Fp = Fp([
            0x890d_c9e4_8675_45c3,
            0x2af3_2253_3285_a5d5,
            0x5088_0866_309b_7e2c,
            0xa20d_1b8c_7e88_1024,
            0x14e4_f04f_e2db_9068,
            0x14e5_6d3f_1564_853a,
        ]);
        /// `−(1 + i)^((1 − p)/2)`.
        const Y: Fp2 = Fp2(
            Fp([
                0x7bcf_a7a2_5aa3_0fda,
                0xdc17_dec1_2a92_7e7c,
                0x2f08_8dd8_6b4e_bef1,
                0xd1ca_2087_da74_d4a7,
                0x2da2_5966_96ce_bc1d,
                0x0e2b_7eed_bbfd_87d2,
            ]),
            Fp([
                0x3e2f_585d_a55c_9ad1,
                0x4294_213d_86c1_8183,
                0x3828_44c8_8b62_3732,
                0x92ad_2afd_1910_3e18,
                0x1d79_4e4f_ac7c_f0b9,
                0x0bd5_92fc_7d82_5ec8,
            ]),
        );
        Affine {
            x: Fp2(point.x.1 * X, point.x.0 * X),
            y: Fp2(point.y.0, -point.y.1) * Y,
        }
    }
}

impl<F: Coordinate> Affine<F> {
    /// Decodes a point of the prime-order subgroup other than the identity.
    pub(crate) fn decode(bytes: &F::Compressed) -> Option<Self> {
        Self::decode_on_curve(bytes).filter(F::in_subgroup)
    }

    /// Decodes a point other than the identity, which may lie outside the subgroup.
    pub(crate) fn decode_on_curve(bytes: &F::Compressed) -> Option<Self> {
        F::decompress(bytes).filter(|point| !declassify(point.is_zero()))
    }

    pub(crate) fn encode(&self) -> F::Compressed {
        F::compress(self)
    }

    pub(crate) fn multiply(&self, scalar: &Scalar) -> Self {
        F::multiply(&F::to_jacobian(self), scalar).to_affine()
    }
}

impl<F: Coordinate> Jacobian<F> {
    fn to_affine(self) -> Affine<F> {
        self.scale(self.z.invert())
    }

    fn scale(&self, z_inverse: F) -> Affine<F> {
        let square = z_inverse.square();
        Affine {
            x: self.x * square,
            y: self.y * square * z_inverse,
        }
    }
}

impl<F: Coordinate> Group for Affine<F> {
    const PARTS: usize = F::PARTS;

    fn endomorphism(&self) -> Self {
        F::endomorphism(self)
    }

    #[inline(always)]
    fn negate_if(&mut self, negate: bool) {
        self.y.negate_if(negate);
    }

    fn add_each(sums: &mut [Self], terms: &[Self]) {
        let mut runs = Scratch::<F>::new(sums.len());
        let mut identity = false;
        for ((run, sum), term) in runs.iter_mut().zip(&*sums).zip(terms) {
            run.set_difference(&term.x, &sum.x);
            identity |= sum.y.is_zero() | term.y.is_zero();
        }
        let mut inverses = invert_each(&runs);
        // The chord formula fails for equal points, opposite points and the identity. Tables of an
        // honest key meet those with negligible probability. The maker of a dishonest key can
        // arrange them, and learns from the timing only about secrets that were meant for it.
        if declassify(identity | inverses.first().is_some_and(F::is_zero)) {
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = Self::horner(&[*sum, *term], 0);
            }
            return;
        }
        for ((sum, term), slope) in sums.iter_mut().zip(terms).zip(inverses.iter_mut()) {
            let Affine { x, y } = sum;
            y.subtract(&term.y);
            slope.multiply_by(y);
            // `slope` is the chord's slope, negated, and `y` is free to hold its square.
            y.set_square(slope);
            y.subtract(x);
            x.set_difference(y, &term.x);
            y.set_difference(x, &term.x);
            y.multiply_by(slope);
            y.subtract(&term.y);
        }
    }

    fn horner(terms: &[Self], shift: usize) -> Self {
        let Some((last, rest)) = terms.split_last() else {
            return Self::default();
        };
        let step =
            |sum, term| F::add_point(&(0..shift).fold(sum, |sum, _| F::double_point(&sum)), term);
        rest.iter()
            .rev()
            .fold(F::to_jacobian(last), step)
            .to_affine()
    }

    fn doublings(bases: &[Self], count: usize) -> Scratch<Self> {
        let mut last = Jacobian::default();
        let points = Scratch::from_fn(bases.len() * count, |i| {
            last = if i % count == 0 {
                F::to_jacobian(&bases[i / count])
            } else {
                F::double_point(&last)
            };
            last
        });
        let inverses = invert_each(&Scratch::from_fn(points.len(), |i| points[i].z));
        Scratch::from_fn(points.len(), |i| points[i].scale(inverses[i]))
    }
}
