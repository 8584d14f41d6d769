//! Whole systems in virtual time: a fleet, its clients, and a network and clocks that misbehave.
//!
//! A seed decides all of a run. Each run checks that a request is delivered at most once and never
//! after `NotDelivered`, that all answers about a request id agree, that bytes arrive intact, that every operation ends, that the system works
//! once it is healed, and that tasks and memory return to their level.
//!
//! `cargo test --test sim` runs a quick set, and `cargo xtask sim` any range of seeds.

#![deny(unsafe_code)]

mod dice;
mod fleet;
mod journal;
mod memory;
mod plug;
mod receipts;
mod run;
mod tcp;
mod user;
mod weather;

use std::{
    env,
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

use firstflight::Handshake;

use self::journal::Tally;

/// In the last third of these, and of each later 48, the nodes share a store. Every third seed has TCP.
const QUICK: Range<u64> = 0..48;

/// Memory is counted for the whole process, so runs take turns.
static TURN: Mutex<()> = Mutex::new(());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn setting(name: &str) -> Option<u64> {
    let value = env::var(name).ok()?;
    Some(value.parse().expect("the setting is a number"))
}

#[test]
fn every_promise_holds() {
    let _turn = lock(&TURN);
    let seeds = match (setting("SIM_FROM").unwrap_or(0), setting("SIM_SEEDS")) {
        (from, Some(count)) => from..from.saturating_add(count),
        (_, None) => QUICK,
    };
    let (mut tally, mut failed, mut slow) = (Tally::default(), Vec::new(), Vec::new());
    for (done, seed) in (1..).zip(seeds.clone()) {
        let report = run::run(seed);
        if env::var_os("SIM_EVENTS").is_some() {
            report.events.iter().for_each(|event| println!("{event}"));
        }
        for violation in &report.violations {
            println!("seed {seed}: {violation}");
        }
        failed.extend((!report.violations.is_empty()).then_some(seed));
        slow.extend(report.tally.contains_key(run::SLOW_TO_REST).then_some(seed));
        for (kind, count) in report.tally {
            *tally.entry(kind).or_default() += count;
        }
        if done % 100 == 0 {
            println!("{done} seeds run, {} failed", failed.len());
        }
    }
    println!("seeds {seeds:?}: {tally:#?}");
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; `cargo xtask sim --seeds 1 --from SEED --events` shows one"
    );
    assert!(
        slow.len() <= 2 + seeds.clone().count() / 5000,
        "seeds {slow:?} were slow to rest, which is too many"
    );

    if seeds == QUICK {
        let reached = [
            "early: accepted",
            "early: resent",
            "over TCP",
            "early over TCP",
            "TCP: reset",
            "TCP: silenced",
            "not delivered",
            "outcome unknown",
            "idempotent and run again",
            "id: result fetched again",
            "id: barred",
            "id: declined",
            "id: interrupted",
            "id: journal lost",
            "key replaced",
            "start with the paper's KEM alone",
            "killed",
            "paused",
            "shut down",
            "store: fails over",
            "store: restarts",
        ];
        let handshakes = Handshake::ALL.iter().map(|handshake| handshake.name());
        for kind in handshakes.chain(reached) {
            assert!(tally.contains_key(kind), "no quick seed reaches `{kind}`");
        }
    }
}

/// The store loses its memory while its clock is behind, and the clock is then put right. A member that
/// took the jump for time that the store remembers would have a request resent that has run.
#[test]
fn a_jump_of_the_stores_clock_does_not_lengthen_its_horizon() {
    let _turn = lock(&TURN);
    let report = run::run(69_066);
    assert!(report.tally.contains_key("store: clock jumps"));
    assert_eq!(report.violations, [""; 0]);
}

#[test]
fn a_seed_reproduces_its_events() {
    let _turn = lock(&TURN);
    let mut previous = Vec::new();
    for seed in (0..setting("SIM_SEEDS").unwrap_or(8)).chain([32, 33]) {
        let (first, second) = (run::run(seed).events, run::run(seed).events);
        for (first, second) in first.iter().zip(&second) {
            assert_eq!(first, second, "seed {seed}");
        }
        assert_eq!(first.len(), second.len(), "seed {seed}");
        assert_ne!(first, previous);
        previous = first;
    }
}
