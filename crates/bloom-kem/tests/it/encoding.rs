//! Bad encodings get an error that names the cause.

use bloom_kem::{Ciphertext, Error, PublicKey};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::traps::{bad_g1, bad_g2};
use crate::vector::field;
use crate::{keys, small};

fn with(bytes: &[u8], offset: usize, patch: &[u8]) -> Result<PublicKey, Error> {
    let mut bytes = bytes.to_vec();
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    PublicKey::from_bytes(&bytes)
}

#[test]
fn every_other_length_is_refused() {
    let check = |name, parse: fn(&[u8]) -> Option<Error>| {
        let mut bytes = field(name);
        let len = bytes.len();
        bytes.resize(len + 100, 0);
        for actual in (0..bytes.len()).filter(|&actual| actual != len) {
            assert!(
                matches!(parse(&bytes[..actual]), Some(Error::Length { actual: a, .. }) if a == actual)
            );
        }
    };
    check("public_key", |bytes| PublicKey::from_bytes(bytes).err());
    check("ciphertext", |bytes| Ciphertext::from_bytes(bytes).err());
    let error = Ciphertext::from_bytes(&[1; 9]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the ciphertext is 9 bytes long, but should be 241"
    );
}

#[test]
fn another_version_is_named_whatever_its_length() {
    assert_eq!(
        Ciphertext::from_bytes(&[2]),
        Err(Error::Version {
            what: "ciphertext",
            version: 2
        })
    );
    assert_eq!(
        with(&field("public_key"), 0, &[0]),
        Err(Error::Version {
            what: "public key",
            version: 0
        })
    );
}

#[test]
fn a_public_keys_shape_is_bounded() {
    let bytes = field("public_key");
    assert_eq!(with(&bytes, 1, &[0]), Err(Error::Hashes(0)));
    assert_eq!(with(&bytes, 1, &[33]), Err(Error::Hashes(33)));
    assert_eq!(with(&bytes, 2, &[0; 4]), Err(Error::Slots(0)));
    assert_eq!(
        with(&bytes, 2, &[0xff; 4]),
        Err(Error::Slots(4 * 0xffff_ffff))
    );
}

#[test]
fn each_element_of_a_public_key_must_have_prime_order() {
    let plain = keys(small(), 1).1;
    let bytes = &plain.public;
    for w in bad_g1(plain.w) {
        assert_eq!(
            with(bytes, 6, &w),
            Err(Error::Element("the public key's w"))
        );
    }
    // Zeros stand for −1, and the last is not a field element.
    for v in [&[0; 288][..], &[1], &[0xff]] {
        assert_eq!(
            with(bytes, 54, v),
            Err(Error::Element("the public key's v"))
        );
    }
    for power in bad_g2(plain.powers[0]) {
        for offset in (342..bytes.len()).step_by(96) {
            assert_eq!(
                with(bytes, offset, &power),
                Err(Error::Element("a power in the public key"))
            );
        }
    }
}

#[test]
fn a_coefficient_plus_the_modulus_is_refused() {
    let modulus = "1a0111ea397fe69a4b1ba7b6434bacd764774b84f38512bf6730d2a0f6b0f6241eabfffeb153ffffb9feffffffffaaab";
    let mut bytes = field("public_key");
    let mut carry = false;
    for (byte, term) in bytes[54..102]
        .iter_mut()
        .zip(hex::decode(modulus).unwrap())
        .rev()
    {
        let sum = u16::from(*byte) + u16::from(term) + u16::from(carry);
        (*byte, carry) = (sum as u8, sum > 0xff);
    }
    assert_eq!(
        PublicKey::from_bytes(&bytes),
        Err(Error::Element("the public key's v"))
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Only the segment's size and the points' signs can change and leave a valid key.
    #[test]
    fn a_flipped_bit_gives_an_error_or_another_key(position in 0..918usize, bit in 0..8) {
        let bytes = field("public_key");
        if let Ok(key) = with(&bytes, position, &[bytes[position] ^ (1u8 << bit)]) {
            let sign = bit == 5 && (position == 6 || position >= 342 && (position - 342) % 96 == 0);
            prop_assert!(sign || (2..6).contains(&position));
            prop_assert_ne!(key, PublicKey::from_bytes(&bytes).unwrap());
        }
    }
}
