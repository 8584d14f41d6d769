use std::sync::Arc;

use firstflight_record::{
    Chain, Credential, Delegation, DelegationError, Id, SignError, Signature, Signer,
};
use firstflight_session::codec::Reader;
use firstflight_session::{ErrorKind, HandshakeError};

use crate::{assert_says, at, builder, fixture, identity};

/// From `identity(1)` to `identity(2)`.
pub(crate) fn delegation(from: u64, until: u64) -> Delegation {
    Delegation::issue(&identity(1), identity(2).id(), at(from), at(until)).unwrap()
}

pub(crate) fn delegated(from: u64, until: u64) -> Credential {
    Credential::from(identity(2))
        .with_delegation(delegation(from, until))
        .unwrap()
}

#[test]
fn the_stored_format_is_stable() {
    let stored = Delegation::load(fixture("delegation-v1.pem")).unwrap();
    assert_eq!(stored, delegation(1000, 2000));
    let dir = tempfile::tempdir().unwrap();
    stored.save(dir.path().join("d")).unwrap();
    assert_eq!(
        std::fs::read(dir.path().join("d")).unwrap(),
        std::fs::read(fixture("delegation-v1.pem")).unwrap()
    );
    assert_says(
        Delegation::load(fixture("record-v1.pem")),
        "found FIRSTFLIGHT RECORD",
    );
}

#[test]
fn a_time_outside_it_names_the_clock() {
    let chain = delegated(1000, 2000).chain();
    assert!(chain.check(at(1000)).is_ok() && chain.check(at(1999)).is_ok());
    assert_says(chain.check(at(0)), "clock says 1970-01-01T00:00:00Z");
    assert_says(chain.check(at(2000)), "expired at 1970-01-01T00:33:20Z");
    let error = HandshakeError::from(chain.check(at(u64::MAX)).unwrap_err());
    assert_eq!(error.kind(), ErrorKind::Expired);
    Chain::from(identity(1).id()).check(at(0)).unwrap();
}

#[test]
fn no_changed_or_cut_chain_decodes() {
    let (chain, mut bytes) = (delegated(1000, 2000).chain(), Vec::new());
    chain.encode(&mut bytes);
    let decode = |bytes: &[u8]| Reader::whole(bytes, "chain", Chain::decode);
    assert_eq!(
        (decode(&bytes).unwrap(), bytes.len()),
        (chain, Chain::MAX_LEN)
    );
    for index in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[index] ^= 1;
        assert!(
            decode(&changed).is_err() && decode(&bytes[..index]).is_err(),
            "{index}"
        );
    }
}

#[test]
fn a_delegation_fits_only_its_own_node_key() {
    let result = Credential::from(identity(3)).with_delegation(delegation(1000, 2000));
    assert!(matches!(result, Err(DelegationError::OtherNodeKey(_))));
}

#[test]
fn renewal_reaches_every_clone_and_changes_neither_key() {
    let credential = delegated(1000, 2000);
    let clone = credential.clone();
    credential.renew(delegation(1500, 3000)).unwrap();
    clone.chain().check(at(2500)).unwrap();

    for (issuer, node) in [(3, 2), (1, 3)] {
        let other = Delegation::issue(&identity(issuer), identity(node).id(), at(0), at(1));
        assert!(credential.renew(other.unwrap()).is_err());
    }
    assert_eq!(clone.delegation(), Some(delegation(1500, 3000)));
}

/// Claims to be `identity(1)`, and signs with the key of this seed if it has one.
#[derive(Debug)]
struct Device(Option<u8>);

impl Signer for Device {
    fn id(&self) -> Id {
        identity(1).id()
    }

    fn sign(&self, message: &[u8]) -> Result<Signature, SignError> {
        identity(self.0.ok_or(SignError::new("unplugged"))?).sign(message)
    }
}

#[test]
fn an_outside_signer_works_and_its_faults_are_caught_at_home() {
    let issue = |key| Delegation::issue(&Device(key), identity(2).id(), at(1000), at(2000));
    let sign = |key| builder(1, 1).sign(&Credential::new(Arc::new(Device(key))));
    assert_eq!(issue(Some(1)).unwrap(), delegation(1000, 2000));
    assert_eq!(sign(Some(1)).unwrap(), crate::record(1, 1));
    assert_says(issue(None), "unplugged");
    assert_says(sign(None), "unplugged");
    assert_says(issue(Some(3)), "does not match");
    assert_says(sign(Some(3)), "does not match");
}
