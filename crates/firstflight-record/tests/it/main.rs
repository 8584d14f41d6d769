//! Tests of the public API. The keys under `tests/fixtures` were made for these tests alone.

mod allow;
mod cache;
#[cfg(unix)]
mod crash;
mod delegation;
mod id;
mod key_file;
mod names;
mod record;
mod state;
mod target;

use std::net::SocketAddr;
use std::path::PathBuf;

use firstflight_record::{Identity, Record, RecordBuilder};
use firstflight_session::UnixTime;
use firstflight_session::delivery::NodeId;

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "fixtures", name]
        .iter()
        .collect()
}

fn identity(seed: u8) -> Identity {
    Identity::from_seed(&[seed; 32])
}

fn at(seconds: u64) -> UnixTime {
    UnixTime::from_secs(seconds)
}

fn address(port: u16) -> SocketAddr {
    ([192, 0, 2, 1], port).into()
}

fn builder(node: u8, serial: u64) -> RecordBuilder {
    Record::builder(NodeId([node; 16]), serial, at(1000), at(2000))
}

/// A record of `identity(1)`.
fn record(node: u8, serial: u64) -> Record {
    builder(node, serial).sign(&identity(1).into()).unwrap()
}

/// The same text, as different editors and shells save it.
fn as_people_save(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| {
        let text = format!("{mark}{}", text.replace('\n', "\r\n"));
        text.encode_utf16().flat_map(bytes).collect()
    };
    vec![
        ("as written", text.into()),
        ("no last line end", text.trim_end().into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("mark", format!("\u{feff}{text}").into()),
        ("UTF-16LE", utf16("\u{feff}", u16::to_le_bytes)),
        ("UTF-16BE", utf16("\u{feff}", u16::to_be_bytes)),
        ("UTF-16LE, no mark", utf16("", u16::to_le_bytes)),
        (
            "indented",
            format!("\t{}", text.replace('\n', "\n  ")).into(),
        ),
        ("trailing spaces", text.replace('\n', " \u{a0}\n").into()),
        ("blank lines", text.replace('\n', "\n\n").into()),
        ("comments", format!("# one\n{text}\n# two\n").into()),
        (
            "Latin-1 comment",
            [b"# caf\xe9\n", text.as_bytes()].concat(),
        ),
    ]
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
