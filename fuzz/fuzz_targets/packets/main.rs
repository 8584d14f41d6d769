//! The QUIC packets that the project reads itself: first flights at the gate, and the ratchet's.

#![no_main]

mod gate;
mod ratchet;

use firstflight_fuzz::Input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    input.pick(&[gate::run, ratchet::run])(input);
});
