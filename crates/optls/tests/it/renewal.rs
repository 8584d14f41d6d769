//! New keys and credentials on a running server, and clocks that are wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use firstflight_record::{Delegation, Id, Identity, SignError, Signature, Signer};
use firstflight_session::{Clock, ErrorKind, UnixTime};
use firstflight_testkit::TestClock;
use optls::{CertifiedKey, Issuer, Mode, Period, ServerConfig};

use crate::support::*;

/// A signer that counts its signatures and can be unplugged.
#[derive(Debug)]
struct Device {
    key: Identity,
    signatures: AtomicUsize,
    unplugged: AtomicBool,
}

impl Signer for Device {
    fn id(&self) -> Id {
        self.key.id()
    }

    fn sign(&self, message: &[u8]) -> Result<Signature, SignError> {
        if self.unplugged.load(Relaxed) {
            return Err(SignError::new("unplugged"));
        }
        self.signatures.fetch_add(1, Relaxed);
        Signer::sign(&self.key, message)
    }
}

fn server_on_device(clock: &TestClock) -> (ServerConfig, Arc<Device>) {
    let device = Arc::new(Device {
        key: identity(1),
        signatures: 0.into(),
        unplugged: false.into(),
    });
    (
        ServerConfig::new(firstflight_record::Credential::new(device.clone()))
            .with_env(clock.env(1)),
        device,
    )
}

#[test]
fn a_renewing_server_signs_twice_a_day_and_honours_the_key_before() {
    let clock = TestClock::new();
    let (server, device) = server_on_device(&clock);
    let returning = client(&clock).with_mode(Mode::SemiStatic);
    let mut credentials = 0;
    for _ in 0..48 {
        assert_eq!(call(&client(&clock), &server).how(), WITH_CREDENTIAL);
        credentials += usize::from(call(&returning, &server).sent_credential);
        clock.suspend(HOUR);
    }
    assert_eq!((device.signatures.load(Relaxed), credentials), (4, 4));
}

#[test]
fn a_signer_that_fails_is_named_and_tried_again() {
    let clock = TestClock::new();
    let (server, device) = server_on_device(&clock);
    device.unplugged.store(true, Relaxed);
    let error = refusal(&client(&clock), &server);
    assert!(
        error.kind() == ErrorKind::Internal && error.detail() == "the signer failed",
        "{error}"
    );
    device.unplugged.store(false, Relaxed);
    call(&client(&clock), &server);

    // The last key serves for as long as it is valid.
    device.unplugged.store(true, Relaxed);
    clock.suspend(13 * HOUR);
    call(&client(&clock), &server);
}

#[test]
fn an_expired_delegation_is_named_and_a_renewed_one_is_swapped_in() {
    let clock = TestClock::new();
    let old = delegated(1, period(DAY));
    let server = ServerConfig::new(old.clone()).with_env(clock.env(1));
    let (running, client) = (server.clone(), client(&clock));
    call(&client, &running);

    clock.suspend(DAY);
    let error = refusal(&client, &running);
    assert!(
        error.kind() == ErrorKind::Expired && error.detail().contains("has expired"),
        "{error}"
    );

    let renewed =
        Issuer::from(identity(1)).renew(old.credential(), Period::starting(clock.wall(), DAY));
    server.replace_key(CertifiedKey::new(renewed.unwrap(), key(1)).unwrap());
    assert_eq!(call(&client, &running).how(), WITH_CREDENTIAL);
}

#[test]
fn replacing_a_key_retires_it_and_its_tickets() {
    let clock = TestClock::new();
    let (client, server) = (client(&clock), server(&clock));
    call(&client, &server);
    server.replace_key(identity(2));
    assert_eq!(refusal(&client, &server).kind(), ErrorKind::WrongServer);
}

#[test]
fn a_node_follows_the_renewal_of_its_own_delegation() {
    let clock = TestClock::new();
    let until = |end| {
        Delegation::issue(
            &identity(1),
            identity(9).id(),
            TestClock::START - HOUR,
            TestClock::START + end,
        )
    };
    let node = firstflight_record::Credential::from(identity(9))
        .with_delegation(until(HOUR).unwrap())
        .unwrap();
    let (client, server) = (
        client(&clock),
        ServerConfig::new(node.clone()).with_env(clock.env(1)),
    );
    assert_eq!(call(&client, &server).server, Some(identity(1).id().into()));

    clock.suspend(2 * HOUR);
    assert_eq!(refusal(&client, &server).kind(), ErrorKind::Expired);
    node.renew(until(DAY).unwrap()).unwrap();
    assert_eq!(call(&client, &server).how(), WITH_CREDENTIAL);
}

#[test]
fn a_client_with_a_wrong_clock_connects_or_is_told_of_its_clock() {
    for wrong in [
        UnixTime::default(),
        TestClock::START + 365 * DAY,
        UnixTime::from_secs(u64::MAX / 2),
    ] {
        let (ours, theirs) = (TestClock::new(), TestClock::new());
        ours.set_wall(wrong);
        assert_eq!(call(&client(&ours), &server(&theirs)).round_trips, 2);

        let offline = ServerConfig::new(delegated(1, period(DAY))).with_env(theirs.env(1));
        let error = refusal(&client(&ours), &offline);
        assert!(
            error.kind() == ErrorKind::Expired && error.detail().contains("clock"),
            "{error}"
        );
        assert!(!error.detail().contains(char::is_numeric), "{error}");
    }
}
