//! The MinimaLT tunnel and directory: packets, bodies and RPCs from a peer that holds the keys.

#![no_main]

mod directory;
mod end;
mod tunnel;

use firstflight_fuzz::Input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    match input.below(8) {
        1 => directory::run(input),
        _ => tunnel::run(input),
    }
});
