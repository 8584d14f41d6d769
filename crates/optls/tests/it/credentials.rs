//! Issuing and checking the three kinds of credential.

use firstflight_session::{ErrorKind, PeerIdentity};
use firstflight_testkit::TestClock;
use optls::{
    CertifiedKey, ClientConfig, Credential, Curve, Error, Issuer, Period, PrivateKey, Role, Roots,
    ServerConfig, ServerKey, Trust,
};

use crate::support::*;

fn certificate(seed: u8, names: &[&str], role: Role) -> Credential {
    authority(seed)
        .certify(key(1).public_key(), names, role, period(90 * DAY))
        .unwrap()
}

fn certificate_holder(name: &str) -> Issuer {
    authority(1)
        .certify_signer(&identity(5), &[name], Role::Server, period(90 * DAY))
        .unwrap()
        .into()
}

fn delegation(issuer: &Issuer, role: Role) -> Credential {
    issuer
        .delegate(key(1).public_key(), role, period(DAY))
        .unwrap()
}

fn trust() -> Trust {
    Trust::new([identity(1).id()]).with_roots(Roots::new(authority(1).certificates()).unwrap())
}

fn verify(credential: &Credential) -> Result<PeerIdentity, Error> {
    trust().verify_server(credential, NAME, TestClock::START)
}

fn ends(key: impl Into<ServerKey>) -> (ClientConfig, ServerConfig) {
    let clock = TestClock::new();
    (
        ClientConfig::for_trust(trust()).with_env(clock.env(1)),
        ServerConfig::new(key).with_env(clock.env(2)),
    )
}

fn paired(credential: Credential) -> CertifiedKey {
    CertifiedKey::new(credential, key(1)).unwrap()
}

#[test]
fn every_kind_of_credential_authenticates() {
    let (name, id) = (
        PeerIdentity::Name(NAME.into()),
        PeerIdentity::from(identity(1).id()),
    );
    let mut cases = vec![(
        ServerKey::from(paired(certificate(
            1,
            &["*.example.net", NAME],
            Role::Server,
        ))),
        &name,
    )];
    for (issuer, peer) in [(identity(1).into(), &id), (certificate_holder(NAME), &name)] {
        cases.push((paired(delegation(&issuer, Role::Server)).into(), peer));
        cases.push((ServerKey::Renewing(issuer.clone()), peer));
        cases.push((ServerKey::PerNonce(issuer), peer));
    }
    for (key, peer) in cases {
        let (client, server) = ends(key);
        assert_eq!(call(&client, &server).server.as_ref(), Some(peer));
    }
}

#[test]
fn a_wrong_name_issuer_or_role_is_named() {
    let wrong_name = Error::WrongName { name: NAME.into() };
    let cases = [
        (
            certificate(1, &["other.test"], Role::Server),
            wrong_name.clone(),
        ),
        (
            delegation(&certificate_holder("other.test"), Role::Server),
            wrong_name,
        ),
        (certificate(2, &[NAME], Role::Server), Error::BadSignature),
        (
            delegation(&identity(2).into(), Role::Server),
            Error::WrongIdentity(identity(2).id()),
        ),
        (
            certificate(1, &[NAME], Role::Client),
            Error::WrongRole(Role::Server),
        ),
        (
            delegation(&identity(1).into(), Role::Client),
            Error::WrongRole(Role::Server),
        ),
    ];
    for (credential, error) in cases {
        let (client, server) = ends(paired(credential));
        assert_eq!(refusal(&client, &server), error.into());
    }
    let certificate = certificate(1, &[NAME], Role::Server);
    assert_eq!(
        Trust::default().verify_server(&certificate, NAME, TestClock::START),
        Err(Error::UnknownIssuer)
    );
}

#[test]
fn a_wrong_key_usage_is_named() {
    let clock = TestClock::new();
    let trust = Trust::default().with_roots(Roots::load(fixture("root.pem")).unwrap());
    let client = || ClientConfig::for_trust(trust.clone()).with_env(clock.env(1));
    let server =
        |name| ServerConfig::new(CertifiedKey::load(fixture(name), fixture("x25519.key")).unwrap());
    call(&client(), &server("x25519.pem"));
    for name in ["x25519-signing-usage.pem", "x25519-no-usage.pem"] {
        assert_eq!(
            refusal(&client(), &server(name)),
            Error::KeyUsage("lacks keyAgreement").into()
        );
    }

    let both = Credential::load(fixture("p256-both-usages.pem")).unwrap();
    let error = Error::KeyUsage("has digitalSignature beside keyAgreement");
    assert_eq!(
        trust.verify_server(&both, NAME, TestClock::START),
        Err(error)
    );
}

#[test]
fn a_certificate_must_opt_in_to_delegation() {
    let plain =
        optls::x509::Signer::load(fixture("p256-both-usages.pem"), fixture("p256.key")).unwrap();
    let error = Error::KeyUsage("lacks DelegationUsage");
    assert_eq!(
        Issuer::from(plain.clone())
            .delegate(key(1).public_key(), Role::Server, period(DAY))
            .as_ref(),
        Err(&error)
    );

    // The same key has a second certificate that does opt in. A forger swaps the two.
    let opted =
        optls::x509::Signer::load(fixture("p256-delegating.pem"), fixture("p256.key")).unwrap();
    let trust = Trust::default().with_roots(Roots::load(fixture("root.pem")).unwrap());
    let good = delegation(&opted.clone().into(), Role::Server);
    assert!(trust.verify_server(&good, NAME, TestClock::START).is_ok());
    let (bytes, old, new) = (
        good.as_bytes(),
        &opted.certificates()[0],
        &plain.certificates()[0],
    );
    let at = bytes
        .windows(old.len())
        .position(|window| window == &old[..])
        .unwrap();
    let length = (0x4000 | new.len() as u16).to_be_bytes();
    let swapped = Credential::from_bytes(
        &[&bytes[..at - 2], &length, new, &bytes[at + old.len()..]].concat(),
    );
    assert_eq!(
        trust.verify_server(&swapped.unwrap(), NAME, TestClock::START),
        Err(error)
    );
}

#[test]
fn no_changed_or_cut_credential_is_accepted() {
    let issuers = [identity(1).into(), certificate_holder(NAME)];
    let delegations = issuers
        .iter()
        .map(|issuer| delegation(issuer, Role::Server));
    let trust = trust();
    let accepts = |bytes: &[u8]| {
        Credential::from_bytes(bytes)
            .and_then(|c| trust.verify_server(&c, NAME, TestClock::START))
            .is_ok()
    };
    for credential in delegations.chain([certificate(1, &[NAME], Role::Server)]) {
        let bytes = credential.as_bytes();
        assert!(accepts(bytes));
        for i in 0..bytes.len() {
            let mut changed = bytes.to_vec();
            changed[i] ^= 1 << (i % 8);
            assert!(!accepts(&changed) && !accepts(&bytes[..i]), "byte {i}");
        }
    }
}

#[test]
fn an_issuer_refuses_what_no_peer_would_accept() {
    let (issuer, public) = (Issuer::from(identity(1)), key(1).public_key());
    assert_eq!(
        issuer.delegate(public, Role::Server, period(8 * DAY)),
        Err(Error::TooLong { seconds: 691_200 })
    );
    let backwards = Period::new(TestClock::START, TestClock::START - HOUR);
    assert_eq!(
        issuer.delegate(public, Role::Server, backwards),
        Err(Error::EmptyPeriod)
    );
    assert_eq!(
        authority(1).certify(public, &[NAME], Role::Server, backwards),
        Err(Error::EmptyPeriod)
    );
    for names in [&[][..], &["no spaces.test"], &["bücher.test"], &[""]] {
        assert!(matches!(
            authority(1).certify(public, names, Role::Server, period(DAY)),
            Err(Error::Invalid(_))
        ));
    }
    let leaf = authority(1)
        .certify_signer(&identity(5), &[NAME], Role::Server, period(DAY))
        .unwrap();
    assert!(matches!(
        leaf.certify(public, &[NAME], Role::Server, period(DAY)),
        Err(Error::KeyUsage(_))
    ));
    assert_eq!(
        CertifiedKey::new(delegation(&issuer, Role::Server), key(2)).err(),
        Some(Error::KeyMismatch)
    );
}

#[test]
fn only_the_issuer_of_a_credential_renews_it() {
    let end = certificate(1, &[NAME], Role::Server)
        .period()
        .unwrap()
        .not_after();
    let (later, next) = (end + HOUR, Period::starting(end, DAY));
    let old = certificate(1, &["192.0.2.1", NAME], Role::Server);
    assert!(matches!(
        trust().verify_server(&old, NAME, later),
        Err(Error::Expired { .. })
    ));
    let new = authority(1).renew(&old, next).unwrap();
    assert!(
        [NAME, "192.0.2.1"]
            .iter()
            .all(|name| trust().verify_server(&new, name, later).is_ok())
    );
    assert!(authority(2).renew(&old, next).is_err());
    let for_client = authority(1)
        .renew(&certificate(1, &["a.test"], Role::Client), next)
        .unwrap();
    assert_eq!(
        trust().verify_client(&for_client, later),
        Ok(PeerIdentity::Name("a.test".into()))
    );

    for issuer in [identity(1).into(), certificate_holder(NAME)] {
        let old = delegation(&issuer, Role::Server);
        assert!(verify(&issuer.renew(&old, period(7 * DAY)).unwrap()).is_ok());
        assert!(Issuer::from(identity(2)).renew(&old, next).is_err());

        let mut swapped = old.as_bytes().to_vec();
        let at = swapped
            .windows(32)
            .position(|window| window == key(1).public_key().as_bytes())
            .unwrap();
        swapped[at..][..32].copy_from_slice(key(2).public_key().as_bytes());
        assert_eq!(
            issuer.renew(&Credential::from_bytes(&swapped).unwrap(), next),
            Err(Error::BadSignature)
        );
    }
}

#[test]
fn a_credential_that_has_run_out_is_not_renewed() {
    let gap = |old: &Credential, seconds| {
        let start = old.period().unwrap().not_after() + std::time::Duration::from_secs(seconds);
        Period::new(start, start + DAY)
    };
    let issuer = Issuer::from(identity(1));
    let (delegation, certificate) = (
        delegation(&issuer, Role::Server),
        certificate(1, &[NAME], Role::Server),
    );
    let renew = |seconds| {
        [
            issuer.renew(&delegation, gap(&delegation, seconds)),
            authority(1).renew(&certificate, gap(&certificate, seconds)),
        ]
    };
    assert!(renew(0).iter().all(Result::is_ok));
    for result in renew(1) {
        assert!(result.unwrap_err().to_string().contains("it expired at"));
    }
}

#[test]
fn optls_refuses_a_p256_key_by_name() {
    let key = PrivateKey::generate(Curve::P256);
    let credential = Issuer::from(identity(1))
        .delegate(key.public_key(), Role::Server, period(DAY))
        .unwrap();
    let (client, server) = ends(CertifiedKey::new(credential, key).unwrap());
    let error = refusal(&client, &server);
    assert!(
        error.kind() == ErrorKind::Unsupported && error.detail().contains("P-256"),
        "{error}"
    );
    assert_eq!(server.record_section(), Err(Error::WrongCurve(Curve::P256)));
}

/// The fixture's intermediate expires 16 hours after the test clock starts.
#[test]
fn a_cached_certificate_does_not_outlast_its_intermediate() {
    let authority =
        optls::x509::Signer::load(fixture("intermediate.pem"), fixture("p256.key")).unwrap();
    let credential = authority
        .certify(key(1).public_key(), &[NAME], Role::Server, period(90 * DAY))
        .unwrap();
    assert_eq!(
        credential.certificates().unwrap()[1..],
        authority.certificates()[..1]
    );

    let clock = TestClock::new();
    let trust = Trust::default().with_roots(Roots::new(&authority.certificates()[1..]).unwrap());
    let (client, server) = (
        ClientConfig::for_trust(trust).with_env(clock.env(1)),
        ServerConfig::new(paired(credential)),
    );
    assert_eq!(
        [(); 2].map(|()| call(&client, &server).how()),
        [WITH_CREDENTIAL, RESUMED]
    );
    clock.suspend(17 * HOUR);
    assert_eq!(refusal(&client, &server).kind(), ErrorKind::Expired);
}

/// The fixture's intermediate is an authority, and its key usage is `digitalSignature` alone.
#[test]
fn an_intermediate_that_may_not_sign_certificates_vouches_for_nobody() {
    let chain = fixture("intermediate-no-cert-sign.pem");
    let authority = optls::x509::Signer::load(chain, fixture("p256.key")).unwrap();
    let credential = authority.certify(key(1).public_key(), &[NAME], Role::Server, period(DAY));
    let trust = Trust::default().with_roots(Roots::new(&authority.certificates()[1..]).unwrap());
    assert_eq!(
        trust.verify_server(&credential.unwrap(), NAME, TestClock::START),
        Err(Error::KeyUsage(
            "is from an authority that lacks keyCertSign"
        ))
    );
}
