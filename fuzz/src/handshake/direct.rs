//! One connection between two adapters, over a [`Wire`].

use std::sync::Arc;

use firstflight_session::{
    ClientHandshake, PeerIdentity, ServerHandshake, Side,
    adapter::{ClientAdapter, Handshakes, Negotiated},
};
use firstflight_testkit::Setup;
use quinn_proto::crypto::{ClientConfig, ServerConfig};

use super::{End, Wire, check_peer, kind_of};
use crate::{Input, hostile::Script, tally, world};

fn took_early_data(end: &End) -> bool {
    let data = end.session.handshake_data();
    data.is_some_and(|data| data.downcast::<Negotiated>().unwrap().early_accepted)
}

/// Checks and counts how an honest side fared.
fn review(end: &End, was_lied_to: bool) {
    if let Some(peer) = end.session.peer_identity() {
        check_peer(end.side, &peer.downcast::<PeerIdentity>().unwrap());
    }
    let outcome = match (end.exporter(), end.failure.clone().and_then(kind_of)) {
        (Some(_), _) if took_early_data(end) => "finished with early data".into(),
        (Some(_), _) => "finished".into(),
        (_, Some(kind)) => format!("{kind:?}"),
        _ => return,
    };
    let after = if was_lied_to { " after a lie" } else { "" };
    tally::count(&format!("{:?} {outcome}{after}", end.side));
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
    let wire = Wire::run(&mut ends, input);

    let lied = scripts.each_ref().map(Script::has_lied);
    for index in (0..2).filter(|&index| !lied[index]) {
        review(&ends[index], lied[1 - index]);
    }
    let [client, server] = &ends;
    if let [Some(ours), Some(theirs)] = [client.exporter(), server.exporter()]
        && lied == [false; 2]
    {
        assert_eq!(ours, theirs);
        assert_eq!(took_early_data(client), took_early_data(server));
        // noise-quic authenticates a hello's route and the one Noise message that the server reads.
        // The messages for other keys, and the encoding of the lengths, can change to no effect.
        assert!(wire.is_intact() || (version == noise_quic::VERSION.0 && wire.edited_flight == 1));
    }
    if replays && took_early_data(server) && wire.received[0].starts_with(&hello) {
        let mut again = accept();
        again.read(&hello, usize::MAX);
        // A lying server also lies to itself, in the hashes that it remembers.
        let is_fair = !took_early_data(&again) || scripts[1].has_lied();
        assert!(is_fair, "early data was accepted twice");
        tally::count("hello replayed");
    }
}
