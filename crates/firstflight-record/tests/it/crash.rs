//! A process dies, or finds no room, while it writes. Each test runs itself as that process.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use firstflight_record::{Identity, Record, RecordCache, StateDir, StateError};

use crate::{address, identity, record};

const CHILD_DIR: &str = "FIRSTFLIGHT_TEST_CHILD_DIR";

/// This test again, in a process that first runs `setup` in a shell.
fn child(setup: &str, dir: &Path) -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("{setup} exec \"$0\" \"$@\"")])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .current_dir(dir)
        .env(CHILD_DIR, dir);
    command
}

fn child_dir() -> Option<PathBuf> {
    env::var_os(CHILD_DIR).map(PathBuf::from)
}

fn cache(dir: &Path) -> RecordCache {
    RecordCache::on_disk(dir.join("cache")).unwrap()
}

/// Writes one file of each kind, and returns a check that they are all still good.
fn prepare(dir: &Path) -> impl Fn() {
    identity(1).save_new(dir.join("key")).unwrap();
    record(1, 0).save(dir.join("record")).unwrap();
    cache(dir).insert(address(1), record(1, 0));
    let node = StateDir::open(dir.join("state")).unwrap().node_id();
    move || {
        let id = Identity::load(dir.join("key")).unwrap().id();
        Record::load(dir.join("record"), &[id]).unwrap();
        assert!(cache(dir).get(&[id], address(1)).is_some());
        assert_eq!(StateDir::open(dir.join("state")).unwrap().node_id(), node);
    }
}

/// A first start, with nothing on the disk yet or with whatever a failed one left.
fn first_start(dir: &Path) {
    Identity::load_or_generate(dir.join("key")).unwrap();
    StateDir::open(dir.join("state")).unwrap();
}

#[test]
fn kill_9_while_writing_loses_nothing() {
    if let Some(dir) = child_dir() {
        let _held = StateDir::open(dir.join("state")).unwrap();
        println!("writing");
        for serial in 1..10_000 {
            first_start(&dir.join(format!("new/{serial}")));
            record(1, serial).save(dir.join("record")).unwrap();
            cache(&dir).replace(address(1), record(1, serial));
        }
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let check = prepare(dir);
    for round in 0..25 {
        let mut writer = child("", dir).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("writing")));
        let locked = StateDir::open(dir.join("state"));
        thread::sleep(Duration::from_micros(round * 370));
        writer.kill().unwrap();
        assert_eq!(writer.wait().unwrap().code(), None);
        assert!(matches!(locked, Err(StateError::Locked(_))));

        check();
        for new in fs::read_dir(dir.join("new")).into_iter().flatten() {
            let new = new.unwrap().path();
            first_start(&new);
            fs::remove_dir_all(new).unwrap();
        }
    }
}

/// The system kills the writer inside its first `write`, the worst moment for each kind of file.
#[test]
fn death_in_the_middle_of_each_write_loses_nothing() {
    if let Some(dir) = child_dir() {
        match &*env::var("KIND").unwrap() {
            "key" => drop(Identity::load_or_generate(dir.join("new/key"))),
            "state" => drop(StateDir::open(dir.join("new/state"))),
            "record" => drop(record(1, 1).save(dir.join("record"))),
            _ => cache(&dir).insert(address(1), record(1, 1)),
        }
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let check = prepare(dir.path());
    for kind in ["key", "state", "record", "cache"] {
        let mut writer = child("ulimit -c 0; ulimit -f 0;", dir.path());
        assert_eq!(
            writer.env("KIND", kind).output().unwrap().status.code(),
            None
        );
        check();
    }
    first_start(&dir.path().join("new"));
}

/// A file size limit of zero stands in for the full disk: files are created, and writes fail.
#[test]
fn a_full_disk_loses_nothing() {
    if let Some(dir) = child_dir() {
        first_start(&dir);
        assert!(Identity::load_or_generate(dir.join("new/key")).is_err());
        assert!(matches!(
            StateDir::open(dir.join("new/state")),
            Err(StateError::File(_))
        ));
        assert!(record(1, 1).save(dir.join("record")).is_err());
        let cache = cache(&dir);
        cache.insert(address(1), record(1, 1));
        assert_eq!(cache.peek(address(1)), Some(record(1, 1)));
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let check = prepare(dir);
    let output = child("trap '' XFSZ; ulimit -f 0;", dir).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{output:?}"
    );
    check();
    assert_eq!(cache(dir).peek(address(1)), Some(record(1, 0)));
    assert_eq!(fs::read_dir(dir.join("cache")).unwrap().count(), 1);
    first_start(&dir.join("new"));
}
