//! Fresh ciphertexts fail as often as the parameters and the key say.

use bloom_kem::{Encapsulator, Error, Params, SecretKey};

use crate::reference::random;
use crate::{AD, keys, rng};

/// The expected failure rate after `punctures` random tags.
fn predicted(params: Params, punctures: u64) -> f64 {
    let segment = (params.slots() / params.hashes()) as f64;
    (-((-1.0 / segment).ln_1p() * punctures as f64).exp_m1()).powi(params.hashes() as i32)
}

/// Asserts that a count of rare events is within four standard deviations.
fn assert_near(count: u32, expected: f64) {
    assert!(
        (f64::from(count) - expected).abs() <= 4.0 * expected.sqrt() + 1.0,
        "{count} against {expected:.1}"
    );
}

#[test]
fn the_measured_failure_rate_follows_p_up_to_n() {
    const QUARTER: u64 = 1_000;
    for p in [0.1, 0.01, 0.001] {
        let params = Params::new(4 * QUARTER, p).unwrap();
        let source = &mut rng(1);
        let secret = SecretKey::generate(params, source);
        for quarter in 0..4 {
            let span = quarter * QUARTER..(quarter + 1) * QUARTER;
            let failures = span
                .clone()
                .filter(|_| !secret.puncture(&random(source)))
                .count();
            assert_near(
                failures as u32,
                span.clone().map(|done| predicted(params, done)).sum(),
            );
            let ratio = secret.failure_rate() / predicted(params, span.end);
            assert!(
                (0.9..1.1).contains(&ratio),
                "p = {p}: {ratio} times the prediction"
            );
        }
        assert!((0.9 * p..1.1 * p).contains(&secret.failure_rate()));
    }
}

#[test]
fn real_ciphertexts_fail_at_the_reported_rate_and_all_others_open() {
    let source = &mut rng(2);
    let secret = SecretKey::generate(Params::new(300, 0.2).unwrap(), source);
    let encapsulator = Encapsulator::new(secret.public_key().clone());
    let (mut failures, mut expected) = (0, 0.0);
    for _ in 0..600 {
        expected += secret.failure_rate();
        let (ciphertext, key) = encapsulator.encapsulate(AD, source);
        match secret.decapsulate(&ciphertext, AD, source) {
            Err(Error::Punctured) => failures += 1,
            result => assert_eq!(result, Ok(key)),
        }
    }
    assert!(expected > 100.0);
    assert_near(failures, expected);
}

#[test]
fn grinding_tags_shows_in_the_failure_rate_before_the_count() {
    let params = Params::new(300, 0.01).unwrap();
    let (secret, plain) = keys(params, 3);
    let source = &mut rng(4);
    let mut erased = vec![false; params.slots()];
    let mut punctures = 0;
    while secret.failure_rate() < 0.01 {
        let tag = random(source);
        let indices = plain.indices(&tag);
        if indices.iter().all(|&index| !erased[index]) {
            indices.iter().for_each(|&index| erased[index] = true);
            assert!(secret.puncture(&tag));
            punctures += 1;
        }
    }
    // Each puncture erased a fresh slot in all four segments of 790, and (250/790)⁴ ≥ 0.01.
    assert_eq!((params.slots(), punctures), (4 * 790, 250));
    let refused = (0..10_000).filter(|_| {
        plain
            .indices(&random(source))
            .iter()
            .all(|&index| erased[index])
    });
    assert_near(refused.count() as u32, 10_000.0 * secret.failure_rate());
}

#[test]
fn parameters_meet_their_rate_with_little_to_spare() {
    for capacity in [1, 2, 100, 172_800, 10_000_000] {
        for p in [0.999, 0.5, 0.01, 0.001, 1e-6, 1e-9] {
            let params = Params::new(capacity, p).unwrap();
            assert!(
                predicted(params, capacity) <= p * (1.0 + 1e-9),
                "{params:?}"
            );
            if capacity >= 100 && p <= 0.5 {
                let classic = -(capacity as f64) * p.ln() / 2f64.ln().powi(2);
                assert!(params.slots() as f64 <= 1.14 * classic, "{params:?}");
            }
        }
    }
    assert_eq!(Params::new(172_800, 0.001), Ok(Params::PAPER));
}

#[test]
fn parameters_out_of_range_are_refused() {
    assert_eq!(Params::new(0, 0.01), Err(Error::ZeroCapacity));
    for p in [0.0, -0.5, 1.0, 1e-10, f64::NAN, f64::INFINITY] {
        assert_eq!(Params::new(100, p), Err(Error::FailureRate));
    }
    for capacity in [1 << 30, u64::MAX] {
        assert!(matches!(Params::new(capacity, 0.01), Err(Error::Slots(_))));
    }
    for hashes in [0, 33] {
        assert_eq!(
            Params::with_hashes(100, 0.01, hashes),
            Err(Error::Hashes(hashes))
        );
    }
}
