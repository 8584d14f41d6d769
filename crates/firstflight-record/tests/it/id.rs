use curve25519_dalek::constants::EIGHT_TORSION;
use curve25519_dalek::{EdwardsPoint, Scalar};
use ed25519_dalek::{Verifier, VerifyingKey};
use firstflight_record::{Chain, Credential, Id, IdError, Identity, Signer};
use firstflight_session::codec::Reader;
use proptest::prelude::*;
use sha2::{Digest, Sha512};

use crate::{fixture, identity};

#[test]
fn signatures_match_rfc_8032() {
    let key = Identity::load(fixture("ed25519.pem")).unwrap();
    assert_eq!(
        hex::encode(key.id().as_bytes()),
        "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"
    );
    let signature = key.sign(b"").unwrap();
    assert_eq!(
        hex::encode(signature),
        "e5564300c360ac729086e2cc806e828a84877f1eb8e5d974d873e06522490155\
         5fb8821590a33bacc61e39701cf9b46bd25bf5f0595bbe24655141438e7a100b"
    );
    key.id().verify_raw(b"", &signature).unwrap();
}

#[test]
fn every_one_character_typo_is_caught() {
    let text = identity(1).id().to_string();
    assert_eq!(text.to_uppercase().parse(), Ok(identity(1).id()));
    for index in 0..text.len() {
        for wrong in ('a'..='z')
            .chain('0'..='9')
            .map(String::from)
            .chain([String::new()])
        {
            let mut typo = text.clone();
            typo.replace_range(index..=index, &wrong);
            assert_eq!(typo.parse::<Id>().is_ok(), typo == text, "{typo}");
        }
    }
}

#[test]
fn weak_keys_are_refused() {
    let small = EIGHT_TORSION.map(|point| point.compress().0);
    let unreduced = (0xed..=0xff).map(|low| {
        let mut y = [0xff; 32];
        y[0] = low;
        y
    });
    for mut bytes in small.into_iter().chain(unreduced) {
        for _ in 0..2 {
            bytes[31] ^= 0x80;
            assert_eq!(Id::from_bytes(bytes), Err(IdError::Weak));
            assert!(Chain::decode(&mut Reader::new(&[&[0], &bytes[..]].concat())).is_err());
        }
    }
}

#[test]
fn bytes_off_the_curve_verify_nothing_and_agree_on_nothing() {
    let mut wire = [0; 33];
    wire[1] = 2;
    let bytes = wire[1..].try_into().unwrap();
    assert_eq!(Id::from_bytes(bytes), Err(IdError::NotAKey));
    let key = Chain::decode(&mut Reader::new(&wire))
        .unwrap()
        .signing_key();
    let signature = identity(1).sign(b"").unwrap();
    assert!(key.verify_raw(b"", &signature).is_err());
    assert!(identity(1).to_x25519().agree(&key.to_x25519()).is_err());
}

#[test]
fn a_commitment_of_small_order_is_refused() {
    let secret = Scalar::from(12345u64);
    let public = EdwardsPoint::mul_base(&secret).compress().0;
    let neutral = EIGHT_TORSION[0].compress().0;
    let hash = Sha512::digest([&neutral[..], &public, b"message"].concat());
    let response = Scalar::from_bytes_mod_order_wide(&hash.into()) * secret;
    let signature: [u8; 64] = [neutral, response.to_bytes()].concat().try_into().unwrap();

    let lax = VerifyingKey::from_bytes(&public).unwrap();
    lax.verify(b"message", &signature.into()).unwrap();
    let id = Id::from_bytes(public).unwrap();
    assert!(id.verify_raw(b"message", &signature.into()).is_err());
}

#[test]
fn a_signature_is_good_in_its_own_context_alone() {
    let (credential, id) = (Credential::from(identity(1)), identity(1).id());
    let signature = credential.sign("ab", b"c").unwrap();
    id.verify("ab", b"c", &signature).unwrap();
    for (context, message) in [("a", "bc"), ("abc", ""), ("", "abc"), ("ba", "c")] {
        assert!(id.verify(context, message.as_bytes(), &signature).is_err());
    }
    assert!(identity(2).id().verify("ab", b"c", &signature).is_err());

    let tls = format!("{:64}TLS 1.3, server CertificateVerify\0hash", "");
    for split in 0..=tls.len() {
        let (context, message) = tls.split_at(split);
        let signature = credential.sign(context, message.as_bytes()).unwrap();
        assert!(id.verify_raw(tls.as_bytes(), &signature).is_err());
    }
}

#[test]
fn debug_shows_the_id_alone() {
    let key = identity(1);
    assert_eq!(format!("{key:?}"), format!("Identity({})", key.id()));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn signatures_equal_those_of_the_portable_code(seed: [u8; 32], message: Vec<u8>) {
        let portable = ed25519_dalek::Signer::sign(&ed25519_dalek::SigningKey::from_bytes(&seed), &message);
        let ours = Identity::from_seed(&seed).sign(&message).unwrap();
        prop_assert_eq!(*ours.as_bytes(), portable.to_bytes());
    }

    #[test]
    fn both_halves_convert_to_the_same_x25519_key(seed: [u8; 32]) {
        let key = Identity::from_seed(&seed);
        prop_assert_eq!(key.to_x25519().public_key(), key.id().to_x25519());
        prop_assert_eq!(key.id().to_string().parse(), Ok(key.id()));
    }
}
