//! The mistakes that an implementation of this scheme invites. Those about secrets left in memory
//! are in `erasure`, grinding is in `failure_rate`, and timing is in the crate's `constant_time`.

use std::sync::Barrier;

use bloom_kem::{Ciphertext, Encapsulator, Error, Params, PublicKey, SecretKey};
use blstrs::{G1Affine, G1Projective, G2Affine, G2Projective, Scalar};
use ed25519_dalek::SigningKey;
use ff::Field;
use group::Group;

use crate::reference::{pairings, random, sign};
use crate::{AD, keys, rng, small};

/// Points of the curves outside the subgroups, found by trying small `x`.
fn off_subgroup<const N: usize, P>(
    decode: impl Fn(&[u8; N]) -> Option<P>,
) -> impl Iterator<Item = P> {
    (1..=u8::MAX).filter_map(move |x| {
        let mut bytes = [0; N];
        (bytes[0], bytes[N - 1]) = (0x80, x);
        decode(&bytes)
    })
}

/// Encodings that are not points of order `r`, some of them close to `honest`.
pub(crate) fn bad_g1(honest: G1Projective) -> Vec<[u8; 48]> {
    let point = off_subgroup(|bytes| G1Affine::from_compressed_unchecked(bytes).into_option())
        .next()
        .unwrap();
    let torsion = times(G1Projective::from(point), ORDER);
    let points = [
        G1Projective::identity(),
        point.into(),
        torsion,
        honest + torsion,
    ];
    points
        .iter()
        .map(G1Projective::to_compressed)
        .chain([[0; 48], [0x9f; 48], [0xff; 48]])
        .collect()
}

pub(crate) fn bad_g2(honest: G2Projective) -> Vec<[u8; 96]> {
    let mut points = off_subgroup(|bytes| G2Affine::from_compressed_unchecked(bytes).into_option());
    let torsion = times(G2Projective::from(points.next().unwrap()), ORDER);
    // A point of order 13 meets an exceptional addition in the Miller loop, whose prefix 12 is −1.
    let small = times(torsion, COFACTOR_OVER_169);
    assert!(!bool::from(small.is_identity()) && bool::from(times(small, "0d").is_identity()));
    let points = [
        G2Projective::identity(),
        points.next().unwrap().into(),
        torsion,
        small,
        honest + torsion,
        honest + small,
    ];
    points
        .iter()
        .map(G2Projective::to_compressed)
        .chain([[0; 96], [0x9f; 96], [0xff; 96]])
        .collect()
}

const ORDER: &str = "73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001";
const COFACTOR_OVER_169: &str = "08d5fc7522f6c4d5a3c5663541d68b60a5f9bdc250555d81be2a9b0c648304\
    5a5b213dcb71085945e0aef29c5e8629edf4046db800a8373336b3150941cfdd";

/// Doubles and adds, which is right for points of any order.
fn times<G: Group>(point: G, factor: &str) -> G {
    let bits = hex::decode(factor)
        .unwrap()
        .into_iter()
        .flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1));
    bits.fold(G::identity(), |sum, bit| {
        if bit == 1 {
            sum.double() + point
        } else {
            sum.double()
        }
    })
}

#[test]
fn the_standard_generator_does_not_open_a_ciphertext() {
    let secret = SecretKey::generate(small(), &mut rng(1));
    let bytes = secret.public_key().as_bytes();
    let w = G1Projective::from_compressed(bytes[6..54].try_into().unwrap()).unwrap();
    let power = |j: usize| {
        G2Projective::from_compressed(bytes[342 + 96 * j..][..96].try_into().unwrap()).unwrap()
    };
    // Only the true `g` satisfies this, and whoever has it can compute `Z` from a ciphertext.
    let is_g = |g| pairings(&[(g, power(1))]) == pairings(&[(w, power(0))]);
    assert!(!is_g(G1Projective::generator()));
    assert!(is_g(keys(small(), 1).1.g));
}

#[test]
fn points_signed_again_under_a_new_tag_open_to_an_unrelated_key() {
    // The new tag even names the same slot, so only its factor in `P` tells the two apart.
    let params = Params::with_hashes(2, 0.5, 1).unwrap();
    let (secret, plain) = keys(params, 2);
    let source = &mut rng(3);
    let sent = plain.encapsulate(AD, source);
    let slots = |signer: &SigningKey| plain.indices(signer.verifying_key().as_bytes());
    let thief = std::iter::repeat_with(|| SigningKey::from_bytes(&random(source)))
        .find(|thief| slots(thief) == slots(&sent.signer))
        .unwrap();
    let forged = sign(
        &sent.c1.to_compressed(),
        &sent.c2.to_compressed(),
        &thief,
        AD,
    );

    let key = secret.decapsulate(&forged, AD, source).unwrap();
    let unchecked = plain.recover(&forged, 0, Scalar::ZERO);
    for related in [
        sent.key,
        plain.derive(&sent.z, &forged, AD),
        plain.derive(&unchecked, &forged, AD),
    ] {
        assert_ne!(key.as_bytes(), &related);
    }
}

#[test]
fn a_malformed_ciphertext_does_not_reveal_which_slot_is_live() {
    let plain = keys(small(), 4).1;
    let sent = plain.encapsulate(AD, &mut rng(5));
    let probe = sign(
        &(sent.c1 + plain.w).to_compressed(),
        &sent.c2.to_compressed(),
        &sent.signer,
        AD,
    );
    // Without the check each slot gives its own key, which the sender can work out and look for.
    let mut seen: Vec<_> = (0..small().hashes())
        .map(|j| plain.derive(&plain.recover(&probe, j, Scalar::ZERO), &probe, AD))
        .collect();
    assert_ne!(seen[0], seen[1]);
    for seed in 6..9 {
        let key = keys(small(), 4)
            .0
            .decapsulate(&probe, AD, &mut rng(seed))
            .unwrap();
        assert!(!seen.contains(key.as_bytes()));
        seen.push(*key.as_bytes());
    }
}

#[test]
fn the_key_depends_on_the_associated_data_and_the_signature() {
    let public = keys(small(), 9).0.public_key().clone();
    let (one, two) = (
        public.encapsulate(b"one", &mut rng(10)),
        public.encapsulate(b"two", &mut rng(10)),
    );
    assert_eq!(one.0.as_bytes()[..177], two.0.as_bytes()[..177]);
    assert_ne!(one.1, two.1);
}

#[test]
fn a_changed_ciphertext_is_refused_and_punctures_nothing() {
    let secret = SecretKey::generate(small(), &mut rng(11));
    let source = &mut rng(12);
    let (ciphertext, key) = secret.public_key().encapsulate(AD, source);
    for position in 1..Ciphertext::LEN {
        let mut bytes = *ciphertext.as_bytes();
        bytes[position] ^= 1 << (position % 8);
        let changed = Ciphertext::from_bytes(&bytes).unwrap();
        assert_eq!(
            secret.decapsulate(&changed, AD, source),
            Err(Error::Signature)
        );
    }
    assert_eq!(
        secret.decapsulate(&ciphertext, b"other", source),
        Err(Error::Signature)
    );
    assert_eq!(secret.failure_rate(), 0.0);
    assert_eq!(secret.decapsulate(&ciphertext, AD, source), Ok(key));
}

#[test]
fn a_tag_of_small_order_is_refused() {
    // With the identity as the key and as `R`, and `s = 0`, a lax verifier accepts any message.
    let mut bytes = [0; Ciphertext::LEN];
    (bytes[0], bytes[145], bytes[177]) = (1, 1, 1);
    assert_eq!(
        Ciphertext::from_bytes(&bytes).unwrap().verify(AD).err(),
        Some(Error::Signature)
    );
}

#[test]
fn one_of_many_racing_copies_opens() {
    const THREADS: u64 = 4;
    let secret = SecretKey::generate(Params::new(200, 1e-4).unwrap(), &mut rng(13));
    let encapsulator = Encapsulator::new(secret.public_key().clone());
    let sent: Vec<_> = (100..300)
        .map(|seed| encapsulator.encapsulate(AD, &mut rng(seed)))
        .collect();
    let barrier = Barrier::new(THREADS as usize);
    let race = |seed| {
        let open = |(ciphertext, _): &(Ciphertext, _)| {
            barrier.wait();
            secret.decapsulate(ciphertext, AD, &mut rng(seed))
        };
        sent.iter().map(open).collect::<Vec<_>>()
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|seed| scope.spawn(move || race(seed)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    for (round, (_, key)) in sent.iter().enumerate() {
        let opened: Vec<_> = results
            .iter()
            .filter_map(|results| results[round].as_ref().ok())
            .collect();
        assert_eq!(opened, [key]);
    }
}

#[test]
fn the_identity_and_points_outside_the_subgroups_are_refused() {
    let (secret, plain) = keys(Params::new(100, 0.001).unwrap(), 14);
    let source = &mut rng(15);
    let sent = plain.encapsulate(AD, source);
    let (c1, c2) = (sent.c1.to_compressed(), sent.c2.to_compressed());
    let cases = bad_g1(sent.c1)
        .into_iter()
        .map(|c1| (c1, c2, "the ciphertext's C1"));
    let cases = cases.chain(
        bad_g2(sent.c2)
            .into_iter()
            .map(|c2| (c1, c2, "the ciphertext's C2")),
    );
    // Two identities would make `Z` the identity, whatever `ρ` and the slot.
    let identities = (
        bad_g1(sent.c1)[0],
        bad_g2(sent.c2)[0],
        "the ciphertext's C1",
    );
    for (c1, c2, name) in cases.chain([identities]) {
        for split in [false, true] {
            let ciphertext = sign(&c1, &c2, &SigningKey::from_bytes(&random(source)), AD);
            let opening = secret.take(&ciphertext.verify(AD).unwrap()).unwrap();
            let result = if split {
                opening.open_split(source)
            } else {
                opening.open(source)
            };
            assert_eq!(
                result,
                Err(Error::Element(name)),
                "{}",
                hex::encode(ciphertext.as_bytes())
            );
        }
    }
}

#[test]
fn a_degenerate_public_key_causes_no_panic() {
    // Every power is the same point, as if `γ` were 1, so the tables' sums collide.
    let mut bytes = keys(small(), 16).1.public;
    for offset in (438..bytes.len()).step_by(96) {
        bytes.copy_within(342..438, offset);
    }
    let public = PublicKey::from_bytes(&bytes).unwrap();
    let cold = public.encapsulate(AD, &mut rng(17));
    assert_eq!(
        Encapsulator::new(public).encapsulate(AD, &mut rng(17)),
        cold
    );
}
