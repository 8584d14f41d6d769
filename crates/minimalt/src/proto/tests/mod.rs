//! Two endpoints on a modelled link, in virtual time, for the tests that must look inside them.

mod chaos;
mod ending;
mod flood;
mod misbehaviour;
mod rekey;

use std::{
    net::SocketAddr,
    task::Poll,
    time::{Duration, Instant},
};

use firstflight_record::{Identity, Record};
use firstflight_testkit::{Link, TestClock, Wire};

use super::{ConnectionId, Endpoint, TunnelId};
use crate::{
    Policy, Settings,
    tunnel::{Channel, Epoch},
};

const SECOND: Duration = Duration::from_secs(1);
const RTT: Duration = Duration::from_millis(50);

fn host(number: u16) -> SocketAddr {
    ([10, 0, (number >> 8) as u8, number as u8], 4434).into()
}

struct Sim {
    start: Instant,
    elapsed: Duration,
    clock: TestClock,
    /// Each packet's source and destination.
    wire: Wire<(SocketAddr, SocketAddr)>,
    client: Endpoint,
    server: Endpoint,
    client_address: SocketAddr,
    /// The datagrams for addresses that nobody has.
    strays: Vec<(SocketAddr, Vec<u8>)>,
}

impl Sim {
    fn new() -> Self {
        Self::with(1, Link::new(RTT / 2), |settings| settings)
    }

    /// A server at host 0 with the service `any`, and a client at host 1.
    fn with(seed: u64, link: Link, tune: impl Fn(Settings) -> Settings) -> Self {
        let (start, clock) = (Instant::now(), TestClock::new());
        let settings = |side| {
            tune(
                Settings::default()
                    .with_env(clock.env(2 * seed + side))
                    .with_advertised([host(0)]),
            )
        };
        let mut server =
            Endpoint::server(start, Identity::from_seed(&[1; 32]), settings(0)).unwrap();
        server.listen("any", Policy::anonymous()).unwrap();
        Self {
            client: Endpoint::client(start, settings(1)),
            wire: Wire::new(seed, link),
            elapsed: Duration::ZERO,
            client_address: host(1),
            strays: Vec::new(),
            start,
            clock,
            server,
        }
    }

    fn now(&self) -> Instant {
        self.start + self.elapsed
    }

    /// Sends what is due, and moves to the next arrival or timer, but no further than `limit`.
    fn step(&mut self, limit: Duration) {
        let (now, mut datagram) = (self.now(), Vec::new());
        for (lane, endpoint, source) in [
            (0, &mut self.server, host(0)),
            (1, &mut self.client, self.client_address),
        ] {
            while let Some(job) = endpoint.poll_job() {
                endpoint.finish_job(now, job.run());
            }
            while let Some(transmit) = endpoint.poll_transmit(now, 4, &mut datagram) {
                for segment in datagram.chunks(transmit.segment_len) {
                    self.wire.send(
                        self.elapsed,
                        lane,
                        segment.to_vec(),
                        (source, transmit.route.remote),
                    );
                }
            }
        }
        let timers = [&self.server, &self.client]
            .map(|endpoint| endpoint.poll_timeout().map(|at| at - self.start));
        let next = timers
            .into_iter()
            .chain([self.wire.next_arrival()])
            .flatten()
            .fold(limit, Duration::min)
            .max(self.elapsed);
        self.clock.suspend(next - self.elapsed);
        self.elapsed = next;

        let now = self.now();
        while let Some((mut datagram, (source, destination))) = self.wire.receive(next) {
            match destination {
                _ if destination == host(0) => {
                    self.server.receive(now, source.into(), &mut datagram)
                }
                _ if destination == self.client_address => {
                    self.client.receive(now, source.into(), &mut datagram)
                }
                _ => self.strays.push((destination, datagram)),
            }
        }
        self.server.handle_timeout(now);
        self.client.handle_timeout(now);
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.elapsed + time;
        while self.elapsed < end {
            self.step(end);
        }
    }

    fn connect(&mut self) -> TunnelId {
        self.client
            .connect(self.now(), &self.server.record().unwrap().clone().into())
    }

    /// A new tunnel with one connection, as the client and the server name it.
    fn establish(&mut self) -> (ConnectionId, ConnectionId) {
        let tunnel = self.connect();
        let ours = self.client.open(self.now(), tunnel, "any", None).unwrap();
        self.run_for(3 * RTT);
        assert_eq!(self.client.poll_accepted(ours), Poll::Ready(Ok(())));
        (ours, self.server.accept("any").unwrap())
    }

    /// Checks that a message gets from one end of a connection to the other.
    fn assert_carries(&mut self, (ours, theirs): (ConnectionId, ConnectionId)) {
        assert_eq!(
            self.client.write(self.now(), ours, b"still here", true),
            Poll::Ready(Ok(10))
        );
        self.run_for(2 * RTT);
        let piece = self.server.read(self.now(), theirs);
        assert!(
            matches!(&piece, Poll::Ready(Ok(Some(piece))) if piece.bytes == "still here"),
            "{piece:?}"
        );
    }
}

fn channel(endpoint: &mut Endpoint, id: TunnelId) -> &mut Channel {
    endpoint.table.touch(id).unwrap().tunnel.parts().0
}

fn epoch(endpoint: &mut Endpoint, id: TunnelId) -> &mut Epoch {
    &mut channel(endpoint, id).keys.as_mut().unwrap().newest
}

/// A seeded source of small numbers.
struct Dice(firstflight_testkit::SeededRandom);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(firstflight_testkit::SeededRandom::new(seed))
    }

    fn below(&self, bound: usize) -> usize {
        u32::from_be_bytes(self.0.bytes(4).try_into().unwrap()) as usize % bound
    }

    fn bytes(&self, len: usize) -> Vec<u8> {
        self.0.bytes(len)
    }
}

fn rpc(connection: u32, function: u8, arguments: &[u8]) -> Vec<u8> {
    [
        &connection.to_be_bytes()[..],
        &[function],
        &(arguments.len() as u16).to_be_bytes(),
        arguments,
    ]
    .concat()
}

/// A packet's plaintext, `ahead` sequence numbers after the client's own.
fn plaintext(sim: &mut Sim, tunnel: TunnelId, ahead: u32, ack: u32, rest: &[u8]) -> Vec<u8> {
    let number = channel(&mut sim.client, tunnel)
        .transport
        .next_number()
        .wrapping_add(ahead);
    [&number.to_be_bytes()[..], &ack.to_be_bytes(), rest].concat()
}

fn deliver(sim: &mut Sim, tunnel: TunnelId, plaintext: &[u8]) {
    let mut packet = epoch(&mut sim.client, tunnel).seal_plaintext(plaintext);
    sim.server.receive(sim.now(), host(1).into(), &mut packet);
}

fn connect_to_long_term_key(sim: &mut Sim) -> TunnelId {
    let identity = Identity::from_seed(&[1; 32]);
    let real = sim.server.record().unwrap().clone();
    let mut section = real.section(crate::VERSION).unwrap().to_vec();
    section[1..33].copy_from_slice(identity.id().to_x25519().as_bytes());
    let record = Record::builder(real.node_id(), 1, real.not_before(), real.not_after())
        .addresses([host(0)])
        .section(crate::VERSION, section)
        .sign(&identity.into());
    sim.client.connect(sim.now(), &record.unwrap().into())
}
