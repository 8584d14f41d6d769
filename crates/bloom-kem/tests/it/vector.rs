//! The pinned test vector. A change to it is a change of the format's version.

use bloom_kem::{Ciphertext, PublicKey, SecretKey};

use crate::reference::random;
use crate::{keys, rng, small};

pub(crate) fn field(name: &str) -> Vec<u8> {
    let mut lines = include_str!("../fixtures/v1.txt").lines();
    hex::decode(
        lines
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(" = "))
            .unwrap(),
    )
    .unwrap()
}

#[test]
fn the_seeds_give_the_pinned_bytes() {
    assert_eq!(random::<192>(&mut rng(1))[..], field("keygen_randomness"));
    assert_eq!(random::<96>(&mut rng(2))[..], field("encap_randomness"));
    let secret = SecretKey::generate(small(), &mut rng(1));
    assert_eq!(secret.public_key().as_bytes(), field("public_key"));

    let public = PublicKey::from_bytes(&field("public_key")).unwrap();
    let (ciphertext, key) = public.encapsulate(&field("ad"), &mut rng(2));
    assert_eq!(
        Ciphertext::from_bytes(&field("ciphertext")).as_ref(),
        Ok(&ciphertext)
    );
    assert_eq!(key.as_bytes()[..], field("shared_key"));
    assert_eq!(
        secret.decapsulate(&ciphertext, &field("ad"), &mut rng(3)),
        Ok(key)
    );
}

#[test]
fn the_reference_gives_the_pinned_intermediate_values() {
    let plain = keys(small(), 1).1;
    let sent = plain.encapsulate(&field("ad"), &mut rng(2));
    let indices = plain.indices(&sent.ciphertext.tag());
    let encoded: Vec<_> = indices
        .iter()
        .flat_map(|&index| (index as u32).to_be_bytes())
        .collect();
    let slots: Vec<_> = indices
        .iter()
        .flat_map(|&index| plain.slot(index).to_compressed())
        .collect();
    assert_eq!((encoded, slots), (field("indices"), field("slots")));
    assert_eq!(sent.z.to_bendian()[..], field("z"));
}
