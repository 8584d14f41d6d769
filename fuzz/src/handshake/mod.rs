//! Runs a few connections between one client and one server, of which either may be hostile.
//!
//! Beyond the absence of panics and hangs, it checks that:
//! - a side learns no identity but its peer's real one;
//! - two honest sides that finish agree on their exporter and on the fate of early data;
//! - no changed byte on the wire goes unnoticed by both;
//! - a replayed hello never has its early data accepted again.

mod choices;
mod direct;
mod liar;
mod wire;

use std::{sync::Arc, time::Duration};

use firstflight_record::Id;
use firstflight_session::{
    ClientHandshake, ErrorKind, HandshakeError, PeerIdentity, ServerHandshake, Side,
};
use firstflight_testkit::{Link, Pair, Setup, TestClock};

pub use self::{
    choices::Choices,
    liar::Liar,
    wire::{End, Wire},
};
use crate::{
    Input,
    hostile::Script,
    tally,
    world::{SERVER, USER},
};

const MAX_CONNECTIONS: usize = 4;

/// The two sides' settings, which remember tickets and records from one connection to the next.
struct Subject {
    client: Arc<dyn ClientHandshake>,
    server: Arc<dyn ServerHandshake>,
    clock: TestClock,
}

impl Subject {
    fn run(&self, input: &mut Input<'_>) {
        for _ in 0..MAX_CONNECTIONS {
            self.connect(input);
            if input.is_empty() {
                break;
            }
            self.clock.suspend(input.duration());
        }
    }

    fn connect(&self, input: &mut Input<'_>) {
        let [server_lies, seals_lie, replays, ..] = input.flags();
        let scripts = [(); 2].map(|()| Script::default());
        let script = &scripts[usize::from(server_lies)];
        (0..input.below(4)).for_each(|_| script.add_field(input));
        if seals_lie {
            script.add_plaintext(input);
        }
        let client = Arc::new(Liar(self.client.clone(), scripts[0].clone()));
        let server = Arc::new(Liar(self.server.clone(), scripts[1].clone()));
        if input.below(16) == 1 {
            let link = Link::new(Duration::from_millis(10));
            let mut pair = Pair::new(1, link, Setup::shared(client, server));
            if pair.connect().is_ok() {
                tally::count("connected under quinn");
            }
        } else {
            direct::run(client, server, &scripts, replays, input);
        }
    }
}

/// Checks who `side` believes its peer to be.
pub fn check_peer(side: Side, peer: &PeerIdentity) {
    let real = if side.is_client() { &SERVER } else { &USER }.id();
    match peer {
        PeerIdentity::Ed25519(id) if side.is_client() => assert_eq!(id, real.as_bytes()),
        // Whoever holds a key also holds its negative, and X25519 cannot tell the two apart.
        PeerIdentity::Ed25519(id) => {
            assert_eq!(Id::from_bytes(*id).unwrap().to_x25519(), real.to_x25519());
        }
        PeerIdentity::X25519(key) => assert_eq!(*key, real.to_x25519().0),
        PeerIdentity::Name(name) => assert_eq!(name, Setup::SERVER_NAME),
        PeerIdentity::PreShared(label) => assert_eq!(label, b"label"),
        other => panic!("{side:?} met {other:?}"),
    }
}

fn kind_of(error: quinn_proto::TransportError) -> Option<ErrorKind> {
    HandshakeError::from_quinn(&error.into()).map(|error| error.kind())
}
