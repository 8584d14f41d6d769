//! One connection between two adapters with no quinn, over a wire that cuts and edits flights.

use std::sync::Arc;

use firstflight_session::{
    ClientHandshake, ErrorKind, PeerIdentity, ServerHandshake, Side,
    adapter::{ClientAdapter, Handshakes, Negotiated},
};
use firstflight_testkit::Setup;
use quinn_proto::crypto::{self, ClientConfig, ServerConfig};

use super::{check_peer, kind_of};
use crate::{Input, hostile::Script, tally, world};

struct End {
    side: Side,
    session: Box<dyn crypto::Session>,
    /// What it has written and the peer has yet to read: one entry for each encryption level.
    flights: Vec<Vec<u8>>,
    failure: Option<Option<ErrorKind>>,
}

impl End {
    fn new(side: Side, session: Box<dyn crypto::Session>) -> Self {
        let mut end = Self {
            side,
            session,
            flights: Vec::new(),
            failure: None,
        };
        end.write();
        end
    }

    fn write(&mut self) {
        loop {
            let mut flight = Vec::new();
            let keys = self.session.write_handshake(&mut flight);
            self.flights.extend((!flight.is_empty()).then_some(flight));
            if keys.is_none() {
                break;
            }
        }
    }

    fn read(&mut self, flight: &[u8], fragment_len: usize) {
        for fragment in flight.chunks(fragment_len) {
            if self.failure.is_none() {
                self.failure = self.session.read_handshake(fragment).err().map(kind_of);
                self.write();
            }
        }
    }

    fn exporter(&self) -> Option<[u8; 16]> {
        let mut bytes = [0; 16];
        (self.failure.is_none() && !self.session.is_handshaking()).then(|| {
            self.session
                .export_keying_material(&mut bytes, b"fuzz", b"")
                .unwrap();
            bytes
        })
    }

    fn took_early_data(&self) -> bool {
        let data = self.session.handshake_data();
        data.is_some_and(|data| data.downcast::<Negotiated>().unwrap().early_accepted)
    }

    /// Checks and counts how an honest side fared.
    fn review(&self, was_lied_to: bool) {
        if let Some(peer) = self.session.peer_identity() {
            check_peer(self.side, &peer.downcast::<PeerIdentity>().unwrap());
        }
        let outcome = match (self.exporter(), self.failure) {
            (Some(_), _) if self.took_early_data() => "finished with early data".into(),
            (Some(_), _) => "finished".into(),
            (_, Some(Some(kind))) => format!("{kind:?}"),
            _ => return,
        };
        let after = if was_lied_to { " after a lie" } else { "" };
        tally::count(&format!("{:?} {outcome}{after}", self.side));
    }
}

pub(super) fn run(
    client: Arc<dyn ClientHandshake>,
    server: Arc<dyn ServerHandshake>,
    scripts: &[Script; 2],
    replays: bool,
    input: &mut Input<'_>,
) {
    let (version, parameters) = (client.version().0, world::parameters());
    let handshakes = Arc::new(Handshakes::new().with(server));
    let accept = || {
        End::new(
            Side::Server,
            handshakes.clone().start_session(version, &parameters),
        )
    };
    let client = Arc::new(ClientAdapter::new(client));
    let Ok(session) = client.start_session(version, Setup::SERVER_NAME, &parameters) else {
        return;
    };
    let mut ends = [End::new(Side::Client, session), accept()];
    let hello = ends[0].flights[0].clone();

    let fragment_len = *input.pick(&[usize::MAX, 1000, 31, 1]);
    let (edited_flight, mut count) = (input.below(16), 0);
    let (mut sent, mut received) = ([vec![], vec![]], [vec![], vec![]]);
    while let Some(from) = ends.iter().position(|end| !end.flights.is_empty()) {
        let mut flight = ends[from].flights.remove(0);
        sent[from].extend_from_slice(&flight);
        count += 1;
        if count == edited_flight {
            flight = input.edited(&flight);
        }
        received[from].extend_from_slice(&flight);
        ends[1 - from].read(&flight, fragment_len);
    }

    let lied = scripts.each_ref().map(Script::has_lied);
    for index in (0..2).filter(|&index| !lied[index]) {
        ends[index].review(lied[1 - index]);
    }
    let [client, server] = &ends;
    if let [Some(ours), Some(theirs)] = [client.exporter(), server.exporter()]
        && lied == [false; 2]
    {
        assert_eq!(ours, theirs);
        assert_eq!(client.took_early_data(), server.took_early_data());
        // Bytes after a side's last message may still be waiting for the rest of their frame.
        let is_intact = (0..2).all(|from| received[from].starts_with(&sent[from]));
        // noise-quic authenticates a hello's route and the one Noise message that the server reads.
        // The messages for other keys, and the encoding of the lengths, can change to no effect.
        assert!(is_intact || (version == noise_quic::VERSION.0 && edited_flight == 1));
    }
    if replays && server.took_early_data() && received[0].starts_with(&hello) {
        let mut again = accept();
        again.read(&hello, usize::MAX);
        // A lying server also lies to itself, in the hashes that it remembers.
        let is_fair = !again.took_early_data() || scripts[1].has_lied();
        assert!(is_fair, "early data was accepted twice");
        tally::count("hello replayed");
    }
}
