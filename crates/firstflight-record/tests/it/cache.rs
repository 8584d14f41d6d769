use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use firstflight_record::{Record, RecordCache};

use crate::{address, builder, fixture, identity, record};

fn get(cache: &RecordCache, port: u16) -> Option<Record> {
    cache.get(&[identity(1).id()], address(port))
}

fn open(dir: &Path) -> RecordCache {
    RecordCache::on_disk(dir).unwrap()
}

fn files(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn the_stored_format_is_stable() {
    let dir = tempfile::tempdir().unwrap();
    for file in files(&fixture("cache-v1")) {
        fs::copy(&file, dir.path().join(file.file_name().unwrap())).unwrap();
    }
    let cache = open(dir.path());
    let stored = cache.get(&[identity(1).id()], "192.0.2.1:4433".parse().unwrap());
    assert_eq!(
        stored,
        Some(Record::inspect_file(fixture("record-v1.pem")).unwrap())
    );
}

#[test]
fn a_newer_serial_or_another_node_wins() {
    let dir = tempfile::tempdir().unwrap();
    let memory = RecordCache::in_memory();
    // On disk, each step is a new process.
    let caches: [&dyn Fn() -> RecordCache; 2] = [&|| memory.clone(), &|| open(dir.path())];
    for cache in caches {
        for ((node, serial), held) in [
            ((1, 5), (1, 5)),
            ((1, 4), (1, 5)),
            ((1, 6), (1, 6)),
            ((2, 3), (2, 3)),
        ] {
            cache().insert(address(1), record(node, serial));
            assert_eq!(get(&cache(), 1), Some(record(held.0, held.1)));
        }
        cache().replace(address(1), record(2, 1));
        assert_eq!(get(&cache(), 1), Some(record(2, 1)));
        assert_eq!(
            cache().peek("[::ffff:192.0.2.1]:1".parse().unwrap()),
            Some(record(2, 1))
        );
        assert_eq!(get(&cache(), 2), None);
        cache().remove(address(1));
        assert_eq!(get(&cache(), 1), None);
    }
}

#[test]
fn a_strangers_record_is_not_returned_and_blocks_nothing() {
    let cache = RecordCache::in_memory();
    cache.insert(
        address(1),
        builder(1, u64::MAX).sign(&identity(2).into()).unwrap(),
    );
    assert_eq!(get(&cache, 1), None);
    cache.insert(address(1), record(1, 1));
    assert_eq!(get(&cache, 1), Some(record(1, 1)));
}

#[test]
fn memory_drops_the_entry_used_least_recently() {
    let cache = RecordCache::in_memory().with_capacity(2);
    cache.insert(address(1), record(1, 1));
    cache.insert(address(2), record(2, 1));
    get(&cache, 1);
    cache.insert(address(3), record(3, 1));
    assert_eq!(
        [1, 2, 3].map(|port| get(&cache, port).is_some()),
        [true, false, true]
    );
}

#[test]
fn the_disk_is_bounded_and_other_files_are_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let [notes, abandoned] = ["notes", ".firstflight-tmp-x"].map(|name| dir.path().join(name));
    for path in [&notes, &abandoned] {
        fs::File::create(path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
    }
    for port in 0..40 {
        open(dir.path())
            .with_capacity(16)
            .insert(address(port), record(1, 1));
        assert!(files(dir.path()).len() <= 17);
        assert!(get(&open(dir.path()), port).is_some());
    }
    assert!(notes.exists() && !abandoned.exists());
}

#[test]
fn a_damaged_entry_is_a_miss_and_a_memory_hit_reads_no_file() {
    let dir = tempfile::tempdir().unwrap();
    let (warm, good) = (open(dir.path()), record(1, 1));
    warm.insert(address(1), good.clone());
    let path = files(dir.path()).remove(0);
    let mut flipped = good.as_bytes().to_vec();
    flipped[40] ^= 1;
    for damaged in [&[][..], &good.as_bytes()[..100], &flipped, &[0; 100_000]] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(get(&open(dir.path()), 1), None);
        assert_eq!(get(&warm, 1), Some(good.clone()));
        open(dir.path()).insert(address(1), good.clone());
        assert_eq!(get(&open(dir.path()), 1), Some(good.clone()));
    }
}

#[test]
fn a_reader_never_misses_while_others_write() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    open(dir).insert(address(1), record(0, 0));
    std::thread::scope(|scope| {
        for node in 1..5 {
            scope.spawn(move || {
                for serial in 0..100 {
                    open(dir).insert(address(1), record(node, serial));
                    assert!(get(&open(dir), 1).is_some());
                }
            });
        }
    });
    assert_eq!(files(dir).len(), 1);
}
