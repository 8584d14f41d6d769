use firstflight_record::{
    Credential, Delegation, Identity, NameError, Record, Roots, load_certificates,
};
use firstflight_session::codec::Put;

use crate::{assert_says, at, builder, fixture, identity};

/// A day after the fixtures' certificates start. The first of the chain lasts a year.
const NOW: u64 = 1798273891;
const NAME: &str = "api.example.test";

fn service() -> Identity {
    Identity::load(fixture("ed25519.pem")).unwrap()
}

fn certified(credential: Credential) -> Result<Record, NameError> {
    let chain = load_certificates(fixture("chain.pem")).unwrap();
    Ok(builder(1, 1)
        .sign(&credential.with_certificates(chain)?)
        .unwrap())
}

fn roots(name: &str) -> Roots {
    Roots::load(fixture(name)).unwrap()
}

#[test]
fn a_chain_binds_its_name_to_the_identity_and_its_nodes() {
    let delegation = Delegation::issue(&service(), identity(2).id(), at(0), at(NOW)).unwrap();
    let node = Credential::from(identity(2))
        .with_delegation(delegation)
        .unwrap();
    for credential in [service().into(), node] {
        let record = certified(credential).unwrap();
        for name in [NAME, "API.example.test."] {
            let found = Record::verify_name(record.as_bytes(), name, &roots("root.pem"), at(NOW));
            assert_eq!(found.unwrap().id(), service().id());
        }
    }
}

#[test]
fn each_refusal_names_its_cause() {
    let record = certified(service().into()).unwrap();
    let verify =
        |name, root, now| Record::verify_name(record.as_bytes(), name, &roots(root), at(now));
    assert_says(
        verify("www.example.test", "root.pem", NOW),
        "not for the name www.",
    );
    assert_says(
        verify(NAME, "other-root.pem", NOW),
        "not from a trusted root",
    );
    assert_says(verify(NAME, "root.pem", 0), "clock says 1970");
    assert_says(verify(NAME, "root.pem", NOW + 366 * 86_400), "expired at");
    assert_says(
        crate::record(1, 1).check_name(NAME, &roots("root.pem"), at(NOW)),
        "no certificate",
    );
    assert_says(
        Roots::load(fixture("public.pem")),
        "no -----BEGIN CERTIFICATE",
    );
}

#[test]
fn a_copied_chain_binds_nothing() {
    assert_says(certified(identity(1).into()), "not for the key");

    let plain = crate::record(1, 1);
    let mut bytes = plain.as_bytes()[..plain.as_bytes().len() - 65].to_vec();
    bytes.put_vectors(&load_certificates(fixture("chain.pem")).unwrap());
    let signature = Credential::from(identity(1)).sign("service record", &bytes);
    bytes.put(signature.unwrap().as_bytes());
    assert_says(
        Record::verify_name(&bytes, NAME, &roots("root.pem"), at(NOW)),
        "not for the key",
    );
}
