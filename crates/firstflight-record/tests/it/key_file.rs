use std::fs;
use std::io::ErrorKind;
use std::sync::Barrier;

use base64ct::{Base64, Encoding};
use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::EncodePrivateKey;
use firstflight_record::Identity;
use firstflight_record::file::{Access, write_atomic};

use crate::{as_people_save, assert_says, fixture, identity};

fn text(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

#[test]
fn a_key_is_written_as_openssl_writes_it() {
    let key = Identity::load(fixture("ed25519.pem")).unwrap();
    assert_eq!(*key.to_pem(), text("ed25519.pem"));
}

#[test]
fn an_openssh_key_has_the_id_of_its_public_file() {
    let public = Base64::decode_vec(text("openssh.pub").split(' ').nth(1).unwrap()).unwrap();
    let key = Identity::load(fixture("openssh")).unwrap();
    assert!(public.ends_with(key.id().as_bytes()));
}

#[test]
fn keys_load_as_people_save_them() {
    for name in ["ed25519.pem", "openssh"] {
        let (pem, id) = (text(name), Identity::load(fixture(name)).unwrap().id());
        let mut forms = as_people_save(&pem);
        forms.extend([
            ("prose", format!("My key:\n{pem}Keep it safe.").into()),
            ("one line", pem.replace('\n', " ").into()),
            ("escaped", format!("KEY={pem:?}").into()),
            ("with certificates", (text("chain.pem") + &pem).into()),
            (
                "old key commented out",
                format!("# {}\n{pem}", identity(2).to_pem().replace('\n', "\n# ")).into(),
            ),
        ]);
        for (form, bytes) in forms {
            assert_eq!(
                Identity::parse(&bytes).map(|key| key.id()),
                Ok(id),
                "{name}: {form}"
            );
        }
    }
}

#[test]
fn der_and_version_2_load_unless_the_halves_differ() {
    let der = SigningKey::from_bytes(&[1; 32]).to_pkcs8_der().unwrap();
    let mut der = der.as_bytes().to_vec();
    assert_eq!(Identity::parse(&der).unwrap().id(), identity(1).id());
    der[20] ^= 1;
    assert_says(Identity::parse(&der), "does not match");
}

#[test]
fn other_files_are_named_for_what_they_are() {
    for (name, words) in [
        ("rsa.pem", "line 1: this is an RSA key"),
        ("openssh-rsa", "line 1: this is an RSA key"),
        ("p256.pem", "line 1: this is an ECDSA key"),
        ("x25519.pem", "line 1: this is an X25519 key"),
        ("public.pem", "line 1: this is the public half"),
        ("openssh.pub", "line 1: this is the public half"),
        ("encrypted.pem", "line 1: the key is encrypted"),
        ("openssh-encrypted", "line 1: the key is encrypted"),
        ("root.pem", "line 1: this is a certificate"),
    ] {
        assert_says(Identity::load(fixture(name)), &format!("{name}: {words}"));
    }
    let pem = text("ed25519.pem");
    for (contents, words) in [
        (String::new(), "empty"),
        ("hello".into(), "no -----BEGIN PRIVATE KEY----- line"),
        (format!("\n{}", identity(1).id()), "line 2: this is an id"),
        (
            format!("\n\n{}", &pem[..60]),
            "line 3: the block has no END line",
        ),
        (pem.replace("MC4C", "MC?C"), "line 2: '?' is not a base64"),
        (pem.replace("MC4C", "MC4"), "characters are missing"),
        (pem.repeat(2), "line 4: this is a second private key"),
    ] {
        assert_says(Identity::parse(contents.as_bytes()), words);
    }
}

#[test]
fn a_cut_key_never_loads_as_another_or_shows_in_the_error() {
    for name in ["ed25519.pem", "openssh"] {
        let (pem, id) = (text(name), Identity::load(fixture(name)).unwrap().id());
        let secret = &pem.lines().nth(1).unwrap()[30..40];
        for start in 0..pem.len() {
            for end in [start + 1, start + 4, start + 6, pem.len()] {
                let cut = [&pem[..start], pem.get(end..).unwrap_or_default()].concat();
                match Identity::parse(cut.as_bytes()) {
                    Ok(key) => assert_eq!(key.id(), id),
                    Err(error) => assert!(!error.to_string().contains(secret)),
                }
            }
        }
    }
}

#[test]
fn a_key_file_is_private_and_never_overwritten() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("key");
    identity(1).save_new(&path).unwrap();
    assert_eq!(
        identity(2).save_new(&path).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    assert_eq!(Identity::load(&path).unwrap().id(), identity(1).id());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(&path).unwrap()) & 0o777,
        0o600
    );

    fs::write(&path, "precious").unwrap();
    assert!(Identity::load_or_generate(&path).is_err());
    assert_eq!(fs::read(&path).unwrap(), b"precious");
}

#[test]
fn racing_first_starts_agree_on_one_key() {
    let dir = tempfile::tempdir().unwrap();
    for round in 0..5 {
        let (path, barrier) = (dir.path().join(format!("{round}/key")), Barrier::new(8));
        let start = || {
            barrier.wait();
            Identity::load_or_generate(&path).unwrap().id()
        };
        let ids = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(start))
                .map(|t| t.join().unwrap())
        });
        assert_eq!(ids, [Identity::load(&path).unwrap().id(); 8]);
    }
}

#[test]
fn an_oversized_file_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let file = fs::File::create(dir.path().join("key")).unwrap();
    file.set_len(1 << 30).unwrap();
    assert_says(
        Identity::load(dir.path().join("key")),
        "larger than the limit",
    );
}

#[cfg(unix)]
#[test]
fn writing_follows_links_and_replaces_only_regular_files() {
    let dir = tempfile::tempdir().unwrap();
    let [real, link, socket] = ["real", "link", "socket"].map(|name| dir.path().join(name));
    fs::write(&real, "old").unwrap();
    std::os::unix::fs::symlink(&real, &link).unwrap();
    write_atomic(&link, b"new", Access::Public).unwrap();
    assert_eq!(fs::read(&real).unwrap(), b"new");

    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_says(
        write_atomic(&socket, b"new", Access::Public),
        "not a regular file",
    );
}
