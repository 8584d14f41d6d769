//! Whatever is loaded from a path: keys, credentials, certificates, the state and the cache.

#![no_main]

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use firstflight_fuzz::{
    Input, fixture,
    samples::{RECORDS, edited_pem},
    tally::parsed,
    world::address,
};
use firstflight_record::{
    Delegation, Identity, Record, RecordCache, Roots, StateDir,
    file::{self, Access},
    load_certificates,
};
use sha2::{Digest, Sha256};

/// A folder of this process's own. A static is never dropped, so it stays behind in `TMPDIR`.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| tempfile::tempdir().unwrap().keep());

/// The one file of a cache.
static CACHED: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = FOLDER.join("cache");
    RecordCache::on_disk(&folder)
        .unwrap()
        .insert(address(1), RECORDS[0].0.clone());
    fs::read_dir(folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    input.pick(&[pem, pem, pem, state, cache])(input);
});

/// Writes a file that only its owner can read, with no wait for the disk after the first time.
fn write(path: &Path, bytes: &[u8]) {
    if !path.exists() {
        file::write_new(path, b"", Access::Private).unwrap();
    }
    let mut file = fs::File::options().write(true).open(path).unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file.set_len(bytes.len() as u64).unwrap();
}

fn pem(input: &mut Input<'_>) {
    let samples = [
        fixture!("firstflight-record", "chain.pem"),
        fixture!("firstflight-record", "delegation-v1.pem"),
        fixture!("firstflight-record", "ed25519.pem"),
        fixture!("firstflight-record", "public.pem"),
        fixture!("firstflight-record", "record-v1.pem"),
        fixture!("optls", "delegation.pem"),
        fixture!("optls", "intermediate.pem"),
        fixture!("optls", "p256-delegating.pem"),
        fixture!("optls", "p256-sec1.key"),
        fixture!("optls", "p256.key"),
        fixture!("optls", "x25519.key"),
        fixture!("optls", "x25519.pem"),
        b"# key\nCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk=\n",
    ];
    let path = &FOLDER.join("file");
    write(path, &edited_pem(input.pick::<&[u8]>(&samples), input));
    parsed("identity", Identity::load(path));
    parsed("certificates", load_certificates(path));
    parsed("roots", Roots::load(path));
    parsed("noise private key", noise_quic::PrivateKey::load(path));
    parsed("noise public key", noise_quic::PublicKey::load(path));

    if let Some(record) = parsed("record", Record::inspect_file(path)) {
        write(path, record.to_pem().as_bytes());
        assert_eq!(Record::inspect_file(path).unwrap(), record);
    } else if let Some(delegation) = parsed("delegation", Delegation::load(path)) {
        write(path, delegation.to_pem().as_bytes());
        assert_eq!(Delegation::load(path).unwrap(), delegation);
    } else if let Some(credential) = parsed("credential", optls::Credential::load(path)) {
        write(path, credential.to_pem().as_bytes());
        assert_eq!(optls::Credential::load(path).unwrap(), credential);
    } else if let Some(key) = parsed("DH key", optls::PrivateKey::load(path)) {
        write(path, key.to_pem().as_bytes());
        assert_eq!(
            optls::PrivateKey::load(path).unwrap().public_key(),
            key.public_key()
        );
        write(
            path,
            &edited_pem(key.public_key().to_pem().as_bytes(), input),
        );
        parsed("DH public key", optls::PublicKey::load(path));
    }
}

fn state(input: &mut Input<'_>) {
    let mut bytes = input.edited(fixture!("firstflight-record", "state-v1"));
    if input.below(2) == 1
        && let Some((body, check)) = bytes.split_last_chunk_mut::<8>()
    {
        check.copy_from_slice(&Sha256::digest(body)[..8]);
    }
    let path = FOLDER.join("node");
    write(&path, &bytes);
    parsed("state", StateDir::open(&*FOLDER));
    assert_eq!(fs::read(path).unwrap(), bytes, "the state was overwritten");
}

fn cache(input: &mut Input<'_>) {
    let record = &input.pick(&*RECORDS).0;
    write(&CACHED, &input.edited(record.as_bytes()));
    let cache = RecordCache::on_disk(CACHED.parent().unwrap()).unwrap();
    if let Some(found) = parsed("cached record", cache.peek(address(1)).ok_or("none")) {
        assert_eq!(found, *record);
    }
}
