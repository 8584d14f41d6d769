//! The binary formats: the codec, limits, verdicts, delegations, records and OPTLS credentials.
//!
//! What is signed is signed again after its edits.

#![no_main]

use std::{fmt::Debug, sync::LazyLock};

use firstflight_fuzz::{
    Input, fixture,
    samples::{AUTHORITY, PERIOD, RECORDS, ROOTS, TRUST, blocks, dh_key},
    tally::parsed,
    world,
};
use firstflight_record::{Chain, Delegation, Record, Signature};
use firstflight_session::{
    Limits,
    aead::Cipher,
    codec::{Put, Reader},
    delivery::Verdict,
};
use firstflight_testkit::{Setup, TestClock};
use optls::{Credential, Curve, Issuer, Role};

static CREDENTIALS: LazyLock<Vec<Credential>> = LazyLock::new(|| {
    let issuers = [
        world::credential(false).into(),
        world::credential(true).into(),
    ];
    let mut credentials = Vec::new();
    for curve in [Curve::X25519, Curve::P256] {
        let key = dh_key(curve).public_key();
        let delegate = |issuer: &Issuer| issuer.delegate(key, Role::Server, *PERIOD).unwrap();
        credentials.extend(issuers.iter().map(delegate));
        credentials.push(
            AUTHORITY
                .certify(key, &[Setup::SERVER_NAME], Role::Server, *PERIOD)
                .unwrap(),
        );
    }
    let stored = &blocks(fixture!("optls", "delegation.pem"))[0];
    credentials.push(Credential::from_bytes(stored).unwrap());
    credentials
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    input.pick(&[codec, small_formats, chain, record, credential])(input);
});

/// Whatever `decode` accepts must encode to something that decodes to the same.
fn round_trip<T: Debug + PartialEq, E: ToString>(
    what: &str,
    bytes: &[u8],
    decode: impl Fn(&mut Reader<'_>) -> Result<T, E>,
    encode: impl Fn(&T, &mut Vec<u8>),
) -> Option<Vec<u8>> {
    let value = parsed(what, decode(&mut Reader::new(bytes)))?;
    let mut encoded = Vec::new();
    encode(&value, &mut encoded);
    let mut reader = Reader::new(&encoded);
    assert_eq!(decode(&mut reader).ok(), Some(value));
    assert!(reader.is_empty());
    Some(encoded)
}

fn codec(input: &mut Input<'_>) {
    round_trip(
        "varint",
        input.0,
        |r| r.varint(""),
        |n, out| out.put_varint(*n),
    );
    let vectors = |r: &mut Reader<'_>| {
        let vectors = r.option("", |r| r.vectors(40, ""));
        vectors.map(|list| list.map(|list| list.into_iter().map(Vec::from).collect::<Vec<_>>()))
    };
    round_trip("vectors", input.0, vectors, |list, out| {
        out.put_option(list.as_ref(), |list, out| out.put_vectors(list));
    });
}

fn small_formats(input: &mut Input<'_>) {
    round_trip("cipher", input.0, Cipher::decode, |cipher, out| {
        cipher.encode(out)
    });
    round_trip("verdict", input.0, Verdict::decode, |verdict, out| {
        verdict.encode(out)
    });
    round_trip("limits", input.0, Limits::decode, Limits::encode);
    let mut parameters = Vec::new();
    world::parameters().write(&mut parameters);
    if let Some(limits) = parsed(
        "parameters",
        Limits::from_parameters(&input.edited(&parameters)),
    ) {
        let mut encoded = Vec::new();
        limits.encode(&mut encoded);
        assert_eq!(Limits::decode(&mut Reader::new(&encoded)), Ok(limits));
    }
}

fn chain(input: &mut Input<'_>) {
    let mut sample = Vec::new();
    input.pick(&*RECORDS).0.chain().encode(&mut sample);
    let bytes = input.edited(&sample);
    if let Some(encoded) = round_trip("chain", &bytes, Chain::decode, Chain::encode) {
        assert!(bytes.starts_with(&encoded), "a chain has two encodings");
    }

    sample.clear();
    RECORDS[1].1.delegation().unwrap().encode(&mut sample);
    let bytes = input.edited(&sample);
    if let Some(encoded) = round_trip("delegation", &bytes, Delegation::decode, Delegation::encode)
    {
        assert_eq!(encoded, sample, "a delegation was forged");
    }
}

fn record(input: &mut Input<'_>) {
    let (sample, signer) = input.pick(&*RECORDS);
    let mut bytes = input.edited(sample.as_bytes());
    if let Ok(record) = Record::verify(&bytes, &[sample.id()]) {
        assert_eq!(record, *sample, "a record was forged");
    }
    bytes.truncate(bytes.len().saturating_sub(Signature::LEN));
    let signature = signer.sign("service record", &bytes).unwrap();
    bytes.put(signature.as_bytes());
    let Some(record) = parsed("record", Record::inspect(&bytes)) else {
        return;
    };
    parsed(
        "name",
        record.check_name("api.example.test", &ROOTS, TestClock::START),
    );
    assert!(!format!("{record:?} {}", firstflight_record::Utc(record.not_after())).is_empty());

    let builder = world::rebuild(&record, <[u8]>::to_vec);
    if let Some(again) = parsed("record rebuilt", builder.sign(signer)) {
        assert!(again.sections().eq(record.sections()));
        assert_eq!(
            (again.alpns(), again.limits()),
            (record.alpns(), record.limits())
        );
    }
}

fn credential(input: &mut Input<'_>) {
    let samples = &*CREDENTIALS;
    let sample = input.pick(samples);
    let bytes = input.edited(sample.as_bytes());
    let Some(credential) = parsed("credential", Credential::from_bytes(&bytes)) else {
        return;
    };
    assert_eq!(credential.as_bytes(), bytes);
    assert!(
        credential
            .period()
            .is_none_or(|period| !period.to_string().is_empty())
    );
    let peer = TRUST.verify_server(&credential, Setup::SERVER_NAME, TestClock::START);
    if parsed("credential trusted", peer).is_some() {
        let terms = |credential: &Credential| (credential.public_key(), credential.period());
        assert!(
            samples
                .iter()
                .any(|sample| terms(sample) == terms(&credential))
        );
    }
}
