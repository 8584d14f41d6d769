//! Valid things for the parsers' targets to edit.

use std::sync::LazyLock;

use firstflight_record::{CertificateDer, Credential, Identity, Record, Roots, armor};
use firstflight_session::{Version, delivery::NodeId};
use firstflight_testkit::{SeededRandom, TestClock};
use optls::{Curve, Period, PrivateKey, Trust, x509::Signer};

use crate::{
    Input,
    world::{ALPNS, DAY, SERVER, address, credential},
};

/// A file of another crate's `tests/fixtures`.
#[macro_export]
macro_rules! fixture {
    ($crate_name:literal, $file:literal) => {
        include_bytes!(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../crates/",
            $crate_name,
            "/tests/fixtures/",
            $file
        )) as &[u8]
    };
}

/// The contents of each PEM block in `file`.
pub fn blocks(file: &[u8]) -> Vec<Vec<u8>> {
    let blocks = armor::blocks(str::from_utf8(file).unwrap()).unwrap();
    blocks
        .iter()
        .map(|b| b.decode().unwrap().to_vec())
        .collect()
}

pub fn certificates(file: &[u8]) -> Vec<CertificateDer<'static>> {
    blocks(file).into_iter().map(Into::into).collect()
}

/// Edits a PEM file: either its text, or the bytes inside its first block.
pub fn edited_pem(file: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    let blocks = str::from_utf8(file).map(armor::blocks);
    match blocks {
        Ok(Ok(blocks)) if !blocks.is_empty() && input.below(2) == 1 => {
            let bytes = input.edited(&blocks[0].decode().unwrap());
            armor::encode(blocks[0].label, &bytes).into_bytes()
        }
        _ => input.edited(file),
    }
}

/// Records of an identity, a delegated node and a certified key, with whoever signed each.
pub static RECORDS: LazyLock<[(Record, Credential); 3]> = LazyLock::new(|| {
    let certified = Identity::parse(fixture!("firstflight-record", "ed25519.pem")).unwrap();
    let certified = Credential::from(certified)
        .with_certificates(certificates(fixture!("firstflight-record", "chain.pem")))
        .unwrap();
    [credential(false), credential(true), certified].map(|credential| {
        let now = TestClock::START;
        let record = Record::builder(NodeId([7; 16]), 1, now, now + DAY)
            .addresses([address(1), "[2001:db8::1]:443".parse().unwrap()])
            .alpns(ALPNS)
            .section(Version(5), *b"five")
            .section(Version(6), *b"six")
            .sign(&credential);
        (record.unwrap(), credential)
    })
});

/// They vouch for the last of [`RECORDS`].
pub static ROOTS: LazyLock<Roots> = LazyLock::new(|| {
    Roots::new(&certificates(fixture!("firstflight-record", "root.pem"))).unwrap()
});

/// When OPTLS's credentials are valid.
pub static PERIOD: LazyLock<Period> = LazyLock::new(|| Period::starting(TestClock::START, DAY));

/// A certificate authority with the key of [`SERVER`].
pub static AUTHORITY: LazyLock<Signer> =
    LazyLock::new(|| Signer::root("root", &SERVER, *PERIOD).unwrap());

/// Trust in [`SERVER`] and [`AUTHORITY`].
pub static TRUST: LazyLock<Trust> = LazyLock::new(|| {
    Trust::new([SERVER.id()]).with_roots(Roots::new(AUTHORITY.certificates()).unwrap())
});

pub fn dh_key(curve: Curve) -> PrivateKey {
    PrivateKey::generate_with(curve, &SeededRandom::new(1))
}
