use std::fs;

use firstflight_dns::{Publisher, Rfc2136, TsigKey, ZonePublisher};

use crate::scenarios::{assert_says, record};
use crate::{API, fixture, server};

#[test]
fn the_files_of_both_tools_load_and_print_no_secret() {
    for name in ["tsig-keygen.key", "keymgr.key"] {
        let key = TsigKey::load(fixture(name)).unwrap();
        assert_eq!(format!("{key:?}"), r#"TsigKey("node")"#);
    }
    TsigKey::parse("key k { algorithm hmac-sha256; secret \"//8=\"; }; // a comment").unwrap();
}

#[tokio::test]
async fn each_way_of_saving_a_key_gives_one_that_the_server_accepts() {
    let server = server().await;
    let secret = server.key_file().split('"').nth(3).unwrap().to_owned();
    let bind = format!("key \"mock\" {{\n\talgorithm hmac-sha256;\n\tsecret \"{secret}\";\n}};\n");
    let short = format!("hmac-sha256:mock:{secret}");
    let knot = format!(
        "# {short}\nkey:\n  - id: mock.\n    algorithm: hmac-sha256\n    secret: {secret}\n"
    );
    let dir = tempfile::tempdir().unwrap();
    for text in [
        format!("/* key \"old\" {{\n}}; */ // note\n# note\n{bind}"),
        bind.replace("hmac-sha256", "HMAC-SHA256")
            .replace("\"mock\"", "Mock"),
        bind,
        knot,
        short,
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.clone().into_bytes(), windows.into_bytes(), utf16] {
            fs::write(dir.path().join("key"), bytes).unwrap();
            let store = Rfc2136::new(
                server.address(),
                TsigKey::load(dir.path().join("key")).unwrap(),
            );
            ZonePublisher::new(API, store)
                .unwrap()
                .publish(&record(1, 1))
                .await
                .expect(&text);
        }
    }
}

#[test]
fn a_bad_file_is_named_by_line_and_cause() {
    let good = fs::read_to_string(fixture("tsig-keygen.key")).unwrap();
    for (text, words) in [
        (String::new(), "empty"),
        ("# nothing".into(), "no name"),
        (
            good.replace("sha256", "md5"),
            "line 2: the algorithm must be",
        ),
        (
            good.replace("=\"", "\""),
            "line 3: the secret is not base64",
        ),
        (good.lines().take(2).collect(), "no secret"),
        (good.repeat(2), "line 5: this is a second key"),
        (
            fs::read_to_string(fixture("ed25519.pem")).unwrap(),
            "line 1: this is not a TSIG key",
        ),
    ] {
        assert_says(TsigKey::parse(&text), words);
    }
}
