//! Key files, as people save them.

use std::fs;

use noise_quic::{KeyError, PrivateKey, PublicKey};

/// Alice's keys from RFC 7748.
const PRIVATE: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
const PUBLIC: &str = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=";

fn load(contents: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    PrivateKey::load(&file)
        .map(|key| key.public_key().to_string())
        .map_err(|error| error.to_string())
}

#[test]
fn the_stored_format_is_stable() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    let private = PrivateKey::load(format!("{folder}/alice.key")).unwrap();
    let public = PublicKey::load(format!("{folder}/alice.pub")).unwrap();
    assert_eq!(private.public_key(), public);
}

#[test]
fn a_key_loads_however_it_was_saved() {
    for text in [
        "KEY",
        "KEY\n",
        "KEY\r\n",
        "\u{feff}KEY\r\n",
        "\n  KEY \t\n\n",
        "# the server\nKEY # since May\n",
    ] {
        assert_eq!(
            load(text.replace("KEY", PRIVATE)).as_deref(),
            Ok(PUBLIC),
            "{text:?}"
        );
    }
    let utf16: Vec<_> = format!("\u{feff}{PRIVATE}\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(load(utf16).as_deref(), Ok(PUBLIC));
    assert_eq!(
        format!("\u{feff}{PUBLIC}\r\n")
            .parse::<PublicKey>()
            .unwrap()
            .to_string(),
        PUBLIC
    );
}

#[test]
fn a_bad_file_is_named_by_line_and_cause_and_its_key_is_not_repeated() {
    for (text, cause) in [
        (String::new(), "no key"),
        (format!("\n{}\n", &PRIVATE[1..]), "44 characters"),
        (format!("{PRIVATE}\n{PRIVATE}\n"), "one key"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(
            error.contains(cause) && !error.contains(&PRIVATE[1..20]),
            "{error}"
        );
        assert!(text.is_empty() || error.contains("line 2"), "{error}");
    }
}

#[test]
fn a_saved_key_comes_back_and_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    PRIVATE
        .parse::<PrivateKey>()
        .unwrap()
        .save_new(&path)
        .unwrap();
    assert!(PrivateKey::generate().save_new(&path).is_err());
    assert_eq!(fs::read_to_string(&path).unwrap(), format!("{PRIVATE}\n"));
}

#[test]
fn the_all_zero_key_is_refused_in_any_spelling() {
    let mut clamped_away = [0; 32];
    clamped_away[0] = 7;
    for bytes in [[0; 32], clamped_away] {
        assert_eq!(PrivateKey::from_bytes(&bytes).unwrap_err(), KeyError::Dummy);
    }
}

#[test]
fn debug_output_shows_the_public_half_alone() {
    assert_eq!(
        format!("{:?}", PRIVATE.parse::<PrivateKey>().unwrap()),
        format!("PrivateKey(for {PUBLIC})")
    );
}
