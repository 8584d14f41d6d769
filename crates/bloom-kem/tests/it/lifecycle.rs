//! Making, puncturing, copying and erasing a key.

use std::sync::atomic::AtomicBool;

use bloom_kem::{
    Encapsulator, Error, Opening, Params, Prepared, PublicKey, SecretKey, SharedKey, Verified,
};

use crate::{AD, rng, small};

const _: () = {
    const fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(
        SecretKey,
        PublicKey,
        Encapsulator,
        Prepared,
        Verified,
        Opening,
        SharedKey,
    )>();
};

#[test]
fn a_ciphertext_opens_once() {
    let source: &mut dyn rand_core::CryptoRng = &mut rng(1);
    let secret = SecretKey::generate(small(), source);
    let (ciphertext, key) = secret.public_key().encapsulate(AD, source);
    assert_eq!(secret.decapsulate(&ciphertext, AD, source), Ok(key));
    assert_eq!(
        secret.decapsulate(&ciphertext, AD, source),
        Err(Error::Punctured)
    );
    assert!(!secret.puncture(&ciphertext.tag()));
}

#[test]
fn a_tag_alone_punctures() {
    let source = &mut rng(2);
    let secret = SecretKey::generate(small(), source);
    let (ciphertext, _) = secret.public_key().encapsulate(AD, source);
    assert!(secret.puncture(&ciphertext.tag()));
    let rate = secret.failure_rate();
    assert!(!secret.puncture(&ciphertext.tag()));
    assert_eq!(
        secret.decapsulate(&ciphertext, AD, source),
        Err(Error::Punctured)
    );
    assert_eq!(secret.failure_rate(), rate);
}

#[test]
fn another_key_gets_another_secret() {
    let source = &mut rng(3);
    let [secret, other] = [(); 2].map(|()| SecretKey::generate(small(), source));
    let (ciphertext, key) = secret.public_key().encapsulate(AD, source);
    assert_ne!(other.decapsulate(&ciphertext, AD, source).unwrap(), key);
}

#[test]
fn erasing_spares_only_what_was_taken() {
    let source = &mut rng(4);
    let secret = SecretKey::generate(small(), source);
    let [(taken, key), (late, _)] = [(); 2].map(|()| secret.public_key().encapsulate(AD, source));
    let opening = secret.take(&taken.verify(AD).unwrap()).unwrap();
    secret.erase();
    secret.erase();
    assert_eq!(secret.failure_rate(), 1.0);
    assert_eq!(secret.decapsulate(&late, AD, source), Err(Error::Punctured));
    assert!(!secret.puncture(&late.tag()));
    drop(secret);
    assert_eq!(opening.open(source), Ok(key));
}

#[test]
fn generation_can_be_cancelled() {
    let generate =
        |cancel| SecretKey::generate_until(small(), &mut rng(5), &AtomicBool::new(cancel));
    assert!(generate(true).is_none());
    assert_eq!(generate(false).unwrap().params(), small());
}

#[test]
fn a_key_is_the_same_on_any_number_of_threads() {
    let params = Params::new(200, 0.01).unwrap();
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap();
        pool.install(|| SecretKey::generate(params, &mut rng(6)))
    });
    let (ciphertext, key) = one.public_key().encapsulate(AD, &mut rng(7));
    assert_eq!(one.public_key(), three.public_key());
    assert_eq!(three.decapsulate(&ciphertext, AD, &mut rng(8)), Ok(key));
}

#[test]
fn secrets_print_as_their_names() {
    let source = &mut rng(9);
    let secret = SecretKey::generate(small(), source);
    let public = secret.public_key();
    let prepared = public.prepare(source);
    assert_eq!(format!("{prepared:?}"), "Prepared { .. }");
    let (ciphertext, key) = prepared.finish(AD);
    let opening = secret.take(&ciphertext.verify(AD).unwrap()).unwrap();
    assert_eq!(
        format!("{key:?} {opening:?}"),
        "SharedKey { .. } Opening { .. }"
    );
    assert_eq!(
        format!("{secret:?}"),
        format!("SecretKey {{ public_key: {public:?}, .. }}")
    );
}

#[test]
#[cfg(feature = "compromise")]
fn a_stolen_key_opens_only_what_was_not_yet_taken() {
    let source = &mut rng(10);
    let secret = SecretKey::generate(small(), source);
    let (ciphertext, key) = secret.public_key().encapsulate(AD, source);
    let before = secret.duplicate();
    drop(secret.take(&ciphertext.verify(AD).unwrap()));
    let after = secret.duplicate();
    assert_eq!(after.failure_rate(), secret.failure_rate());
    assert_eq!(
        after.decapsulate(&ciphertext, AD, source),
        Err(Error::Punctured)
    );
    assert_eq!(before.decapsulate(&ciphertext, AD, source), Ok(key));
}
