//! Keys and credentials on disk. The fixtures were made and signed with OpenSSL.

use std::fs;

use firstflight_testkit::TestClock;
use optls::{CertifiedKey, Credential, Curve, Issuer, PrivateKey, PublicKey, Role, Trust};

use crate::support::*;

#[test]
fn keys_round_trip_and_are_never_overwritten_or_printed() {
    let dir = tempfile::tempdir().unwrap();
    for curve in [Curve::X25519, Curve::P256] {
        let (key, path) = (
            PrivateKey::generate(curve),
            dir.path().join(curve.to_string()),
        );
        key.save_new(&path).unwrap();
        assert!(PrivateKey::generate(curve).save_new(&path).is_err());
        assert_eq!(PrivateKey::load(&path).unwrap().to_pem(), key.to_pem());
        #[cfg(unix)]
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&fs::metadata(&path).unwrap()) & 0o777,
            0o600
        );
        assert!(format!("{key:?}").contains("Secret(..)"));

        key.public_key().save(&path).unwrap();
        assert_eq!(PublicKey::load(&path).unwrap(), key.public_key());
    }
}

#[test]
fn keys_are_written_as_openssl_writes_them() {
    for name in ["x25519.key", "p256.key"] {
        let text = fs::read_to_string(fixture(name)).unwrap().replace('\r', "");
        assert_eq!(*PrivateKey::load(fixture(name)).unwrap().to_pem(), text);
    }
    assert_eq!(
        PublicKey::load(fixture("x25519.pub")).unwrap(),
        PrivateKey::load(fixture("x25519.key"))
            .unwrap()
            .public_key()
    );
    let sec1 = PrivateKey::load(fixture("p256-sec1.key")).unwrap();
    assert_eq!(
        sec1.public_key(),
        PrivateKey::load(fixture("p256.key")).unwrap().public_key()
    );
}

#[test]
fn the_stored_delegation_format_is_stable() {
    let stored = Credential::load(fixture("delegation.pem")).unwrap();
    let key = PrivateKey::load(fixture("x25519.key")).unwrap();
    assert_eq!(
        Ok(&stored),
        Issuer::from(identity(1))
            .delegate(key.public_key(), Role::Server, period(DAY))
            .as_ref()
    );
    assert_eq!(
        (stored.id(), stored.period()),
        (Some(identity(1).id()), Some(period(DAY)))
    );
    assert!(
        Trust::new([identity(1).id()])
            .verify_server(&stored, NAME, TestClock::START)
            .is_ok()
    );
}

#[test]
fn files_load_as_people_save_them() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("both.pem");
    for name in ["delegation.pem", "x25519.pem"] {
        let expected = Credential::load(fixture(name)).unwrap();
        expected.save(&path).unwrap();
        let text = fs::read_to_string(&path).unwrap()
            + &fs::read_to_string(fixture("x25519.key")).unwrap();
        let windows = format!("\u{feff}a note\n\n{text}\n").replace('\n', " \r\n\t");
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for contents in [
            text.trim_end().as_bytes().to_vec(),
            windows.into_bytes(),
            utf16,
        ] {
            fs::write(&path, contents).unwrap();
            assert_eq!(
                CertifiedKey::load(&path, &path).unwrap().credential(),
                &expected
            );
        }
    }
}

#[test]
fn a_wrong_file_gets_a_message_with_its_name_and_the_cause() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("wrong.pem");
    let read = |name| fs::read_to_string(fixture(name)).unwrap();
    let check = |text: String, load: &dyn Fn() -> String, cause: &str| {
        fs::write(&path, text).unwrap();
        let message = load();
        assert!(
            message.contains("wrong.pem") && message.contains(cause),
            "{message}"
        );
    };

    let as_key = || PrivateKey::load(&path).unwrap_err().to_string();
    check(
        identity(1).to_pem().to_string(),
        &as_key,
        "line 1: this is an Ed25519 signing key",
    );
    check(key(1).public_key().to_pem(), &as_key, "found PUBLIC KEY");
    check(
        read("x25519.key").repeat(2),
        &as_key,
        "line 4: this is a second private key",
    );
    check(
        read("x25519.key").replace("PRIVATE", "ENCRYPTED PRIVATE"),
        &as_key,
        "encrypted",
    );
    check(String::new(), &as_key, "empty");

    let as_credential = || {
        CertifiedKey::load(&path, fixture("p256.key"))
            .unwrap_err()
            .to_string()
    };
    check(read("x25519.key"), &as_credential, "found PRIVATE KEY");
    check(
        read("root.pem"),
        &as_credential,
        "this is an Ed25519 signing key",
    );
    check(
        read("delegation.pem").repeat(2),
        &as_credential,
        "second credential",
    );
    check(
        read("delegation.pem").replacen("\nAQ", "\nAg", 1),
        &as_credential,
        "does not know format 2",
    );
    check(
        read("delegation.pem"),
        &as_credential,
        "for another key than",
    );
}
