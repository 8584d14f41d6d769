//! Counts how far the inputs get, to show that a target reaches the logic behind the cryptography.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_secs(10);

static COUNTS: LazyLock<Mutex<(Instant, BTreeMap<String, u64>)>> =
    LazyLock::new(|| Mutex::new((Instant::now(), BTreeMap::new())));

/// Counts `event`. Now and then all counts go to standard error, in one line.
pub fn count(event: &str) {
    let (printed, counts) = &mut *COUNTS.lock().unwrap();
    *counts.entry(event.to_owned()).or_default() += 1;
    if printed.elapsed() > INTERVAL {
        *printed = Instant::now();
        eprintln!("reached: {counts:?}");
    }
}

/// Counts a value of an enum under the name of its variant.
pub fn variant(value: &impl Debug) {
    let text = format!("{value:?}");
    count(text.split(['(', ' ']).next().unwrap());
}

/// Counts a parser's success as `what`. A refusal must be able to say its cause.
pub fn parsed<T>(what: &str, result: Result<T, impl ToString>) -> Option<T> {
    match &result {
        Ok(_) => count(what),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
    result.ok()
}
