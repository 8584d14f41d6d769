//! Pins each undocumented behaviour of quinn that the adapter, the ratchet or early data relies on.
//!
//! A failure here after an upgrade of quinn means that the code which a test names needs a new
//! look.

mod early_data;
mod flow;
mod keys;
mod spy;
mod toy;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use firstflight_testkit::{Link, Network, Pair, Setup};
use quinn::Endpoint;

use self::toy::Toy;

const DELAY: Duration = Duration::from_millis(50);
const ROUND_TRIP: Duration = Duration::from_millis(100);
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 4433);

fn setup(toy: Toy) -> Setup {
    Setup::new(toy.clone(), toy)
}

fn pair(setup: Setup) -> Pair {
    Pair::new(1, Link::new(DELAY), setup)
}

/// Whole round trips until the reply to a request of `len` bytes.
fn round_trips(pair: &mut Pair, len: usize) -> u128 {
    pair.request(&vec![1; len], b"reply").unwrap().as_millis() / ROUND_TRIP.as_millis()
}

/// A network, a client and a server.
fn endpoints(setup: Setup) -> (Network, Endpoint, Endpoint) {
    let net = Network::new(1, Link::new(DELAY));
    let server = net.endpoint(SERVER, setup.endpoint.clone(), Some(setup.server));
    let mut client = net.endpoint("10.0.0.2:0".parse().unwrap(), setup.endpoint, None);
    client.set_default_client_config(setup.client);
    (net, client, server)
}
