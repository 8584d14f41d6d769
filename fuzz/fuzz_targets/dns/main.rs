//! What DNS servers say: a resolver's answers to a lookup, and a primary's to a publisher.

#![no_main]

mod lookup;
mod primary;
mod zone;

use firstflight_fuzz::{Input, Tape, world};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let tape = Tape::new(&Input(bytes));
    match tape.below(2) {
        0 => world::block_on(lookup::run(tape)),
        _ => world::block_on(primary::run(tape)),
    }
});
