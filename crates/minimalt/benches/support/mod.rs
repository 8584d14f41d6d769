//! A client and a server with no sockets between them, and the CPU time that each uses.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use firstflight_record::Identity;
use firstflight_testkit::bench::thread_cpu_time;
use minimalt::{Destination, Policy, Settings, proto::Endpoint};

pub(crate) const SERVICE: &str = "bench";
/// The one-way delay, in virtual time.
const DELAY: Duration = Duration::from_millis(1);

/// Settings under which no puzzle is posed.
pub(crate) fn settings() -> Settings {
    Settings::default()
        .with_exchange_rate(u32::MAX)
        .with_max_connections(1 << 16)
}

pub(crate) struct Side {
    pub(crate) endpoint: Endpoint,
    pub(crate) cpu: Duration,
    address: SocketAddr,
    /// Batches of datagrams on their way to this side, and the length of each datagram.
    inbox: Vec<(Vec<u8>, usize)>,
}

pub(crate) struct Duplex {
    pub(crate) now: Instant,
    pub(crate) client: Side,
    pub(crate) server: Side,
    pub(crate) destination: Destination,
    /// The bytes that the client has sent.
    pub(crate) bytes: usize,
    spare: Vec<Vec<u8>>,
}

impl Duplex {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        let side = |endpoint, host| Side {
            endpoint,
            cpu: Duration::ZERO,
            address: ([10, 0, 0, host], 1).into(),
            inbox: Vec::new(),
        };
        let client = side(Endpoint::client(now, settings()), 1);
        let mut server = side(
            Endpoint::server(now, Identity::generate(), settings()).unwrap(),
            2,
        );
        server
            .endpoint
            .listen(SERVICE, Policy::anonymous())
            .unwrap();
        let record = server.endpoint.record().unwrap().clone();
        let destination = Destination::from(record).with_addresses([server.address]);
        Self {
            now,
            client,
            server,
            destination,
            bytes: 0,
            spare: Vec::new(),
        }
    }

    /// One round trip. Each side takes its datagrams, lets its application act, and sends.
    pub(crate) fn round_trip(
        &mut self,
        client: impl FnOnce(&mut Endpoint, Instant),
        server: impl FnOnce(&mut Endpoint, Instant),
    ) {
        turn(
            self.now,
            &mut self.client,
            &mut self.server,
            &mut self.spare,
            client,
        );
        self.bytes += self
            .server
            .inbox
            .iter()
            .map(|(batch, _)| batch.len())
            .sum::<usize>();
        turn(
            self.now + DELAY,
            &mut self.server,
            &mut self.client,
            &mut self.spare,
            server,
        );
        self.now += 2 * DELAY;
    }

    /// Runs until neither side has anything to say for this long.
    pub(crate) fn settle(&mut self, quiet: Duration) {
        loop {
            self.round_trip(|_, _| {}, |_, _| {});
            if self.client.inbox.is_empty() {
                let timers = [&self.client, &self.server].map(|side| side.endpoint.poll_timeout());
                match timers
                    .into_iter()
                    .flatten()
                    .min()
                    .filter(|next| *next < self.now + quiet)
                {
                    Some(next) => self.now = self.now.max(next),
                    None => return,
                }
            }
        }
    }
}

fn turn(
    now: Instant,
    side: &mut Side,
    peer: &mut Side,
    spare: &mut Vec<Vec<u8>>,
    application: impl FnOnce(&mut Endpoint, Instant),
) {
    let (start, endpoint) = (thread_cpu_time(), &mut side.endpoint);
    for (mut batch, len) in side.inbox.drain(..) {
        batch
            .chunks_mut(len)
            .for_each(|datagram| endpoint.receive(now, peer.address.into(), datagram));
        spare.push(batch);
        while let Some(job) = endpoint.poll_job() {
            endpoint.finish_job(now, job.run());
        }
    }
    endpoint.handle_timeout(now);
    application(endpoint, now);
    let mut batch = spare.pop().unwrap_or_default();
    while let Some(transmit) = endpoint.poll_transmit(now, 64, &mut batch) {
        peer.inbox.push((
            std::mem::replace(&mut batch, spare.pop().unwrap_or_default()),
            transmit.segment_len,
        ));
    }
    spare.push(batch);
    while endpoint.poll_event().is_some() {}
    side.cpu += thread_cpu_time() - start;
}
