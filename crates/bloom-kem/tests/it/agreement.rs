//! The tuned code gives the reference's bytes.

use bloom_kem::{Encapsulator, Opening, Params, PublicKey};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{AD, keys, reference, rng, small};

fn params() -> impl Strategy<Value = Params> {
    (5..60u64, 1..=11usize)
        .prop_map(|(capacity, hashes)| Params::with_hashes(capacity, 0.05, hashes).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 16,
        ..ProptestConfig::default()
    })]

    #[test]
    fn keys_and_encapsulations_match(params in params(), key_seed: u64, seed: u64, ad: Vec<u8>) {
        let (secret, plain) = keys(params, key_seed);
        prop_assert_eq!(secret.public_key().as_bytes(), &plain.public);

        let sent = plain.encapsulate(&ad, &mut rng(seed));
        let parsed = PublicKey::from_bytes(&plain.public).unwrap();
        for (ciphertext, key) in [
            secret.public_key().encapsulate(&ad, &mut rng(seed)),
            parsed.prepare(&mut rng(seed)).finish(&ad),
            Encapsulator::new(parsed).encapsulate(&ad, &mut rng(seed)),
        ] {
            prop_assert_eq!((&ciphertext, key.as_bytes()), (&sent.ciphertext, &sent.key));
        }
    }

    /// A malformed ciphertext's key depends on `ρ` and on the slot, so this pins down both.
    #[test]
    fn decapsulations_match(params in params(), seed: u64, segment: prop::sample::Index, well_formed: bool, split: bool) {
        let (secret, plain) = keys(params, seed);
        let source = &mut rng(!seed);
        let sent = plain.encapsulate(AD, source);
        let c2 = if well_formed { sent.c2 } else { sent.c2 + plain.powers[0] };
        let ciphertext = reference::sign(&sent.c1.to_compressed(), &c2.to_compressed(), &sent.signer, AD);
        let segment = segment.index(params.hashes());
        for earlier in 0..segment {
            secret.puncture(&plain.neighbour(&ciphertext.tag(), earlier, source));
        }

        let opening = secret.take(&ciphertext.verify(AD).unwrap()).unwrap();
        let rho = &mut rng(seed ^ 1);
        let key = if split { opening.open_split(rho) } else { opening.open(rho) }.unwrap();
        prop_assert_eq!(key.as_bytes(), &plain.open(&ciphertext, AD, segment, &mut rng(seed ^ 1)));
        prop_assert_eq!(key.as_bytes() == &sent.key, well_formed);
    }
}

#[test]
fn a_batch_keeps_its_order_and_a_bad_member_spoils_no_other() {
    let (secret, plain) = keys(small(), 1);
    let source = &mut rng(2);
    let sent: Vec<_> = (0..5).map(|_| plain.encapsulate(AD, source)).collect();
    let mut ciphertexts: Vec<_> = sent.iter().map(|sent| sent.ciphertext.clone()).collect();
    ciphertexts[2] = reference::sign(&[0; 48], &[0; 96], &sent[2].signer, AD);

    let take =
        |ciphertext: &bloom_kem::Ciphertext| secret.take(&ciphertext.verify(AD).unwrap()).unwrap();
    let results = Opening::open_batch(ciphertexts.iter().map(take).collect(), source);
    let results: Vec<_> = results
        .iter()
        .map(|key| key.as_ref().ok().map(|key| *key.as_bytes()))
        .collect();
    let expected: Vec<_> = (0..5).map(|i| (i != 2).then_some(sent[i].key)).collect();
    assert_eq!(results, expected);
    assert!(Opening::open_batch(Vec::new(), source).is_empty());
}

#[test]
fn every_slot_of_a_key_opens() {
    // With one hash each ciphertext has a single slot. The key spans two batches of generation.
    let params = Params::with_hashes(190, 0.5, 1).unwrap();
    assert!(params.slots() > 256);
    let (secret, plain) = keys(params, 3);
    let encapsulator = Encapsulator::new(secret.public_key().clone());
    let mut unopened = vec![true; params.slots()];
    for seed in 0..20_000 {
        let signer = ed25519_dalek::SigningKey::from_bytes(&reference::random(&mut rng(seed)));
        if std::mem::take(&mut unopened[plain.indices(signer.verifying_key().as_bytes())[0]]) {
            let (ciphertext, key) = encapsulator.encapsulate(AD, &mut rng(seed));
            assert_eq!(
                secret.decapsulate(&ciphertext, AD, &mut rng(!seed)),
                Ok(key)
            );
        }
        if !unopened.contains(&true) {
            break;
        }
    }
    assert_eq!(secret.failure_rate(), 1.0);
}

#[test]
fn the_most_hashes_work() {
    let (secret, plain) = keys(Params::with_hashes(2, 0.01, 32).unwrap(), 4);
    let (ciphertext, key) = PublicKey::from_bytes(&plain.public)
        .unwrap()
        .encapsulate(AD, &mut rng(5));
    assert_eq!(secret.decapsulate(&ciphertext, AD, &mut rng(6)), Ok(key));
}
