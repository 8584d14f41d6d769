//! The `firstflight` crate against hostile peers: first flights, calls, close codes and HTTP/3, and
//! the frames of the command's TCP tunnel.

#![no_main]

mod acceptor;
/// The crates keep these two private. What they need of their parents is below.
#[path = "../../../crates/firstflight-cli/src/tunnel/frame.rs"]
mod frame;
mod frames;
#[allow(dead_code)]
#[path = "../../../crates/firstflight/src/http3/framing.rs"]
mod framing;
mod http3;
mod replies;
mod requests;
mod site;

use firstflight_fuzz::{Input, Tape, world::block_on};

const MAX_FIELD_SECTION: u64 = 32 << 10;

#[derive(Debug)]
enum Fault {
    Malformed,
    Transport(#[allow(dead_code)] firstflight::Error),
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    match input.below(7) {
        0 => frames::http3(input),
        1 => block_on(frames::tunnel(input)),
        2 => block_on(requests::run(input)),
        3 => block_on(replies::run(Tape::new(input))),
        4 => block_on(http3::requests(input)),
        5 => block_on(http3::responses(input)),
        _ => block_on(acceptor::run(Tape::new(input))),
    }
});
