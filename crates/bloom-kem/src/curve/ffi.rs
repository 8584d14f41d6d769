//! Safe wrappers over blst's field, curve and pairing functions. Every call into C is here.
//!
//! Each type has the layout of its blst counterpart and consists of `u64` limbs alone, so any bit
//! pattern is a valid value. Each C function reads and writes exactly one value through each
//! pointer, writes its whole output and allows it to alias an input. Arithmetic is constant-time.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::{Add, Mul, Neg, Sub};
use std::ptr::{from_mut, from_ref};

use blst::*;
use zeroize::DefaultIsZeroes;

/// Calls a blst function whose first parameter is its output, and returns that output.
macro_rules! call {
    ($function:ident($($input:expr),* $(; $($plain:expr),*)?) -> $output:ty) => {{
        let mut output = MaybeUninit::<$output>::uninit();
        // SAFETY: the pointers come from references to values with the layouts that the function
        // expects, and it initialises the whole output.
        unsafe {
            $function(output.as_mut_ptr().cast(), $(from_ref($input).cast()),* $(, $($plain),*)?);
            output.assume_init()
        }
    }};
}

/// Calls a blst predicate.
macro_rules! check {
    ($function:ident($input:expr)) => {
        // SAFETY: the pointer comes from a reference to a value with the expected layout.
        unsafe { $function(from_ref($input).cast()) }
    };
}

macro_rules! operator {
    ($type:ty: $($trait:ident $method:ident $function:ident),*) => {$(
        impl $trait for &$type {
            type Output = $type;
            #[inline(always)]
            fn $method(self, other: Self) -> $type {
                call!($function(self, other) -> $type)
            }
        }
        impl $trait for $type {
            type Output = $type;
            #[inline(always)]
            fn $method(self, other: Self) -> $type {
                call!($function(&self, &other) -> $type)
            }
        }
    )*};
}

/// An integer modulo the group order `r`, in Montgomery form.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Scalar([u64; 4]);

/// An element of the base field, in Montgomery form.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Fp([u64; 6]);

/// `a + b·u`, where `u² = −1`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Fp2(pub(crate) Fp, pub(crate) Fp);

/// `a + b·w`, where `a` and `b` are polynomials in `v`, `w² = v` and `v³ = 1 + u`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Fp12(pub(crate) [Fp2; 3], pub(crate) [Fp2; 3]);

/// A point of the curve over `Fp`, or of its twist over `Fp2`. The identity is `(0, 0)`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Affine<F> {
    pub(crate) x: F,
    pub(crate) y: F,
}

/// A point in Jacobian coordinates. The default is the identity.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Jacobian<F> {
    pub(crate) x: F,
    pub(crate) y: F,
    pub(crate) z: F,
}

impl DefaultIsZeroes for Scalar {}
impl DefaultIsZeroes for Fp {}
impl DefaultIsZeroes for Fp2 {}
impl DefaultIsZeroes for Fp12 {}
impl<F: Copy + Default> DefaultIsZeroes for Affine<F> {}

operator!(Scalar: Add add blst_fr_add, Sub sub blst_fr_sub, Mul mul blst_fr_mul);
operator!(Fp: Add add blst_fp_add, Sub sub blst_fp_sub, Mul mul blst_fp_mul);
operator!(Fp2: Add add blst_fp2_add, Sub sub blst_fp2_sub, Mul mul blst_fp2_mul);
operator!(Fp12: Mul mul blst_fp12_mul);

impl Scalar {
    pub(crate) fn from_limbs(limbs: [u64; 4]) -> Self {
        call!(blst_fr_from_uint64(&limbs) -> Self)
    }

    /// The canonical value, least significant limb first.
    pub(crate) fn to_limbs(self) -> [u64; 4] {
        call!(blst_uint64_from_fr(&self) -> [u64; 4])
    }

    /// Reduces a big-endian integer.
    pub(crate) fn reduce(bytes: &[u8; 64]) -> Self {
        let reduced = call!(blst_scalar_from_be_bytes(bytes; 64) -> [u64; 4]);
        call!(blst_fr_from_scalar(&reduced) -> Self)
    }

    pub(crate) fn invert(&self) -> Self {
        call!(blst_fr_inverse(self) -> Self)
    }
}

impl Fp {
    /// Reads a big-endian integer, which must be less than the modulus.
    pub(crate) fn from_bytes(bytes: &[u8; 48]) -> Option<Self> {
        let element = call!(blst_fp_from_bendian(bytes) -> Self);
        (element.to_bytes() == *bytes).then_some(element)
    }

    pub(crate) fn to_bytes(self) -> [u8; 48] {
        call!(blst_bendian_from_fp(&self) -> [u8; 48])
    }
}

/// A field of coordinates, with the operations of the curve over it.
pub(crate) trait Field:
    DefaultIsZeroes
    + PartialEq
    + Send
    + Sync
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Neg<Output = Self>
{
    /// A compressed point, in the format of the IETF draft "Pairing-Friendly Curves".
    type Compressed;

    fn generator() -> Affine<Self>;
    fn add_points(a: &Jacobian<Self>, b: &Jacobian<Self>) -> Jacobian<Self>;
    fn multiply(point: &Affine<Self>, scalar: &Scalar) -> Jacobian<Self>;
    fn to_affine(point: &Jacobian<Self>) -> Affine<Self>;
    fn in_subgroup(point: &Affine<Self>) -> bool;
    fn compress(point: &Affine<Self>) -> Self::Compressed;
    /// Checks that the point is on the curve, and no more.
    fn decompress(bytes: &Self::Compressed) -> Option<Affine<Self>>;
}

macro_rules! field {
    ($type:ty, $len:literal, $cneg:ident, $generator:ident, $add:ident, $from_affine:ident,
     $mult:ident, $to_affine:ident, $in_subgroup:ident, $compress:ident, $uncompress:ident) => {
        impl Neg for $type {
            type Output = Self;
            fn neg(self) -> Self {
                call!($cneg(&self; true) -> Self)
            }
        }

        impl Field for $type {
            type Compressed = [u8; $len];

            fn generator() -> Affine<Self> {
                // SAFETY: the function returns a pointer to a constant of this layout.
                unsafe { *$generator().cast() }
            }

            fn add_points(a: &Jacobian<Self>, b: &Jacobian<Self>) -> Jacobian<Self> {
                call!($add(a, b) -> Jacobian<Self>)
            }

            fn multiply(point: &Affine<Self>, scalar: &Scalar) -> Jacobian<Self> {
                let point = call!($from_affine(point) -> Jacobian<Self>);
                let scalar = scalar.to_limbs().map(u64::to_le);
                call!($mult(&point, &scalar; 255) -> Jacobian<Self>)
            }

            fn to_affine(point: &Jacobian<Self>) -> Affine<Self> {
                call!($to_affine(point) -> Affine<Self>)
            }

            fn in_subgroup(point: &Affine<Self>) -> bool {
                check!($in_subgroup(point))
            }

            fn compress(point: &Affine<Self>) -> [u8; $len] {
                call!($compress(point) -> [u8; $len])
            }

            fn decompress(bytes: &[u8; $len]) -> Option<Affine<Self>> {
                let mut point = Affine::default();
                // SAFETY: the output has the expected layout, and the input the expected length.
                let status = unsafe { $uncompress(from_mut(&mut point).cast(), bytes.as_ptr()) };
                (status == BLST_ERROR::BLST_SUCCESS).then_some(point)
            }
        }
    };
}

field! {
    Fp, 48, blst_fp_cneg, blst_p1_affine_generator, blst_p1_add_or_double, blst_p1_from_affine,
    blst_p1_mult, blst_p1_to_affine, blst_p1_affine_in_g1, blst_p1_affine_compress,
    blst_p1_uncompress
}
field! {
    Fp2, 96, blst_fp2_cneg, blst_p2_affine_generator, blst_p2_add_or_double, blst_p2_from_affine,
    blst_p2_mult, blst_p2_to_affine, blst_p2_affine_in_g2, blst_p2_affine_compress,
    blst_p2_uncompress
}

impl Fp12 {
    pub(crate) fn one() -> Self {
        // SAFETY: the function returns a pointer to a constant of this layout.
        unsafe { *blst_fp12_one().cast() }
    }

    pub(crate) fn invert(&self) -> Self {
        call!(blst_fp12_inverse(self) -> Self)
    }

    /// The square of an element of the cyclotomic subgroup, which contains `Gt`.
    pub(crate) fn cyclotomic_square(&self) -> Self {
        call!(blst_fp12_cyclotomic_sqr(self) -> Self)
    }

    pub(crate) fn in_subgroup(&self) -> bool {
        check!(blst_fp12_in_group(self))
    }

    /// The Miller loop of two points, neither of them the identity.
    pub(crate) fn miller_loop(p: &Affine<Fp>, q: &Affine<Fp2>) -> Self {
        call!(blst_miller_loop(q, p) -> Self)
    }

    pub(crate) fn final_exponentiation(&self) -> Self {
        call!(blst_final_exp(self) -> Self)
    }

    pub(crate) fn to_bytes(self) -> [u8; 576] {
        call!(blst_bendian_from_fp12(&self) -> [u8; 576])
    }
}

pub(crate) fn select(a: &Fp12, b: &Fp12, choice: subtle::Choice) -> Fp12 {
    use subtle::ConditionallySelectable;
    let fp = |a: &Fp, b: &Fp| {
        Fp(std::array::from_fn(|i| {
            u64::conditional_select(&a.0[i], &b.0[i], choice)
        }))
    };
    let half = |a: &[Fp2; 3], b: &[Fp2; 3]| {
        std::array::from_fn(|i| Fp2(fp(&a[i].0, &b[i].0), fp(&a[i].1, &b[i].1)))
    };
    Fp12(half(&a.0, &b.0), half(&a.1, &b.1))
}
