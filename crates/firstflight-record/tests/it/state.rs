use std::fs;

use firstflight_record::{StateDir, StateError};
use firstflight_session::delivery::NodeId;

use crate::{assert_says, fixture};

#[test]
fn state_survives_a_restart_and_differs_between_folders() {
    let dir = tempfile::tempdir().unwrap();
    let open = |name| StateDir::open(dir.path().join(name));
    let (first, other) = (open("a/b").unwrap(), open("c").unwrap());
    assert!(matches!(open("a/b"), Err(StateError::Locked(_))));
    let kept = (first.node_id(), first.reset_secret().clone());
    assert!(other.node_id() != kept.0 && *other.reset_secret() != kept.1);
    drop(first);
    let again = open("a/b").unwrap();
    assert_eq!((again.node_id(), again.reset_secret().clone()), kept);
}

#[test]
fn the_stored_format_is_stable_and_its_secret_is_not_printed() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(fixture("state-v1"), dir.path().join("node")).unwrap();
    let state = StateDir::open(dir.path()).unwrap();
    assert_eq!(
        (state.node_id(), state.reset_secret().expose()),
        (NodeId([1; 16]), &[2; 32])
    );
    assert!(!format!("{state:?}").contains("2, 2"));
}

#[test]
fn damaged_state_is_reported_and_left_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    let good = fs::read(fixture("state-v1")).unwrap();
    for index in 0..good.len() {
        let mut flipped = good.clone();
        flipped[index] ^= 2;
        for damaged in [&flipped, &good[..index]] {
            fs::write(dir.path().join("node"), damaged).unwrap();
            assert_says(StateDir::open(dir.path()), "node: the state");
            assert_eq!(fs::read(dir.path().join("node")).unwrap(), damaged);
        }
    }
}
