//! What a server does with a packet that belongs to no tunnel.
//!
//! Under load it keeps nothing for a first packet until that shows a solved puzzle. Whatever it sends
//! from here is shorter than the packet that asked for it.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use firstflight_session::{Table, codec::Put, x25519::PublicKey};

use super::{Job, Responder, Route};
use crate::tunnel::{Header, MIN_CLIENT_PACKET_LEN, Notice, Shared, Tid};

/// The most exchanges that wait for a worker. At half of it, puzzles start.
const MAX_EXCHANGES: usize = 1024;
/// The most packets that wait for one exchange, after the one that started it.
const MAX_FOLLOWERS: usize = 9;
/// How many buffers of finished exchanges are kept for the next.
const SPARE_BUFFERS: usize = 128;
const MAX_NOTICES: usize = 1024;
const PUZZLE_LIFETIME: Duration = Duration::from_secs(10);
/// How many solutions are remembered, so that each pays for one exchange.
const SPENT_SOLUTIONS: usize = 1 << 16;

#[derive(Debug)]
pub(super) struct Gate {
    /// The rest of each first flight whose exchange is under way.
    exchanges: HashMap<Tid, Vec<(Route, Vec<u8>)>>,
    notices: VecDeque<(Route, Notice)>,
    spent: Table<[u8; 16], ()>,
    spare: Vec<Vec<u8>>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            exchanges: HashMap::new(),
            notices: VecDeque::new(),
            spent: Table::new(SPENT_SOLUTIONS),
            spare: Vec::new(),
        }
    }
}

impl Gate {
    pub(super) fn receive(
        &mut self,
        now: Instant,
        shared: &mut Shared,
        responder: &mut Responder,
        crowded: bool,
        (from, header, packet): (Route, &Header, &[u8]),
    ) {
        let Some(share) = header.share else {
            if packet.len() >= MIN_CLIENT_PACKET_LEN {
                self.turn_away(from, header);
            }
            return;
        };
        if packet.len() < shared.settings.first_packet_len {
            return;
        }
        if let Some(followers) = self.exchanges.get_mut(&header.tid) {
            if followers.len() < MAX_FOLLOWERS {
                followers.push((from, packet.to_vec()));
            }
            return;
        }
        if let Some(bits) = responder
            .load
            .on_demand(now, crowded || self.exchanges.len() >= MAX_EXCHANGES / 2)
        {
            let context = context(from, header, &share);
            // The difficulty may have risen while the client worked.
            let solution = header.solution.filter(|solution| {
                solution.bits >= bits - 2
                    && responder
                        .puzzler
                        .verify(now, solution, PUZZLE_LIFETIME, &context)
                    && self.spent.get(&solution.answer).is_none()
            });
            let Some(solution) = solution else {
                let puzzle = Some(responder.puzzler.pose(now, bits, &context));
                return self.notify(
                    from,
                    Notice {
                        tid: header.tid,
                        nonce: header.nonce,
                        puzzle,
                    },
                );
            };
            self.spent.insert(solution.answer, ());
        }
        responder.load.on_work();
        if self.exchanges.len() < MAX_EXCHANGES {
            self.exchanges.insert(header.tid, Vec::new());
            let mut copy = self.spare.pop().unwrap_or_default();
            packet.clone_into(&mut copy);
            shared.jobs.push_back(Job::exchange(
                from,
                *header,
                copy,
                responder,
                &shared.settings.env,
            ));
        }
    }

    /// The packets that waited for an exchange, which is now over.
    pub(super) fn release(&mut self, tid: Tid) -> Vec<(Route, Vec<u8>)> {
        self.exchanges.remove(&tid).unwrap_or_default()
    }

    pub(super) fn recycle(&mut self, mut packet: Vec<u8>) {
        if self.spare.len() < SPARE_BUFFERS {
            // It holds a request in the clear.
            packet.fill(0);
            self.spare.push(packet);
        }
    }

    /// Says that there is no key for a packet. A stale key, a replay and a failed rekey all look like this.
    pub(super) fn turn_away(&mut self, to: Route, header: &Header) {
        self.notify(
            to,
            Notice {
                tid: header.tid,
                nonce: header.nonce,
                puzzle: None,
            },
        );
    }

    fn notify(&mut self, to: Route, notice: Notice) {
        if self.notices.len() < MAX_NOTICES {
            self.notices.push_back((to, notice));
        }
    }

    pub(super) fn has_notice(&self) -> bool {
        !self.notices.is_empty()
    }

    pub(super) fn poll_notice(&mut self, out: &mut Vec<u8>) -> Option<Route> {
        let (route, notice) = self.notices.pop_front()?;
        notice.encode(out);
        Some(route)
    }

    /// How many entries are held on behalf of first packets.
    #[cfg(test)]
    pub(super) fn entries(&self) -> usize {
        self.exchanges.len() + self.spent.len()
    }
}

/// A solution is good for one tunnel, from one address.
fn context(from: Route, header: &Header, share: &PublicKey) -> Vec<u8> {
    let ip = match from.remote.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut context = Vec::with_capacity(58);
    context.put_u64(header.tid.bits());
    context.put(share.as_bytes());
    context.put(&ip.octets());
    context.put_u16(from.remote.port());
    context
}
