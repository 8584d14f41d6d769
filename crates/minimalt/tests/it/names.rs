//! The directory's configuration file.

use minimalt::directory::Names;

use crate::world::identity;

#[test]
fn the_stored_sample_still_loads() {
    let names = Names::load(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/names.txt"
    ))
    .unwrap();
    let expected = [
        ("kv.example", identity(1).id()),
        ("log.example", identity(2).id()),
    ];
    assert_eq!(names.iter().collect::<Vec<_>>(), expected);
}

#[test]
fn a_file_loads_as_people_save_it() {
    let (id, dir) = (identity(1).id(), tempfile::tempdir().unwrap());
    let upper = id.to_string().to_uppercase();
    let text = format!(
        "\u{feff}# names\r\n\r\n\t KV.Example.  = {upper}  # storage\r\nkv.example\u{a0}{id}"
    );
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let path = dir.path().join("names");
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(
            Names::load(&path).unwrap().iter().collect::<Vec<_>>(),
            [("kv.example", id)]
        );
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_cause() {
    let (id, other) = (identity(1).id(), identity(2).id());
    for (line, cause) in [
        ("kv".to_owned(), "one name and one id"),
        (format!("b {id} {other}"), "one name and one id"),
        (format!("{id} b"), "the name comes first"),
        (format!("b {}", &id.to_string()[..60]), "61 characters"),
        (format!("A {other}"), "a is already bound"),
        (format!("b/c {id}"), "'/'"),
        (format!("\x1b[32mb {id}"), "control character"),
        (format!(". {id}"), "1 to 255"),
    ] {
        let error = Names::parse(&format!("a {id}\n{line}\n")).unwrap_err();
        assert!(
            error.line() == Some(2) && error.to_string().contains(cause),
            "{error}"
        );
    }
}
