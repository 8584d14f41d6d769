//! The network, and all that goes wrong on it.
//!
//! Node `n` has the addresses `10.0.n.1` and `10.0.n.2`, and client `c` those in `10.1.c.0/24`.

use std::{
    collections::{BTreeSet, VecDeque},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight::Transport;
use firstflight_testkit::{Datagram, Link, Network, Segment, Verdict};

use crate::{dice::Dice, journal::Journal, lock};

const FIRST_PORT: u16 = 4000;
/// How many of the latest handshake datagrams are kept for replay.
const RECORDED: usize = 24;

/// What node `node` binds. It has a port to itself, so a wildcard gives it both its addresses.
pub(crate) fn node_socket(node: usize) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, FIRST_PORT + node as u16).into()
}

pub(crate) fn node_addresses(node: usize) -> [SocketAddr; 2] {
    [1, 2].map(|host| ([10, 0, node as u8, host], node_socket(node).port()).into())
}

pub(crate) fn client_address(client: usize, host: u8) -> SocketAddr {
    ([10, 1, client as u8, host], 0).into()
}

fn octets(address: SocketAddr) -> [u8; 4] {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets(),
        IpAddr::V6(_) => unreachable!("the simulated network is IPv4"),
    }
}

/// Which of a client's datagrams a firewall drops.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blocked {
    Requests,
    Answers,
    Both,
}

/// All but the last apply to UDP and TCP alike.
#[derive(Clone, Copy, Debug)]
enum Trouble {
    /// Nothing reaches this client, or leaves it.
    ClientCut(usize),
    /// The same, for one of a node's addresses.
    AddressCut(SocketAddr),
    /// Requests reach this node, and its answers are lost.
    Mute(usize),
    /// What goes to this node is held up.
    Slow(usize, Duration),
    /// What is meant for one node reaches another, as when an anycast route moves.
    Misrouted { meant: usize, reached: usize },
    /// This client's UDP is dropped, and its TCP passes.
    UdpBlocked(usize, Blocked),
}

#[derive(Default)]
struct State {
    /// Each with the time at which it ends.
    troubles: Vec<(Duration, Trouble)>,
    recorded: VecDeque<Datagram>,
    /// The client's end of each TCP connection that has been misrouted.
    misrouted: BTreeSet<SocketAddr>,
}

pub(crate) struct Weather {
    pub(crate) network: Network,
    calm: Link,
    state: Arc<Mutex<State>>,
    journal: Journal,
}

impl Weather {
    pub(crate) fn new(dice: &Dice, journal: &Journal) -> Self {
        let calm = Link::new(Duration::from_millis(dice.pick(&[1, 10, 40, 150])));
        let network = Network::new(dice.seed(), calm);
        let state = Arc::<Mutex<State>>::default();
        network.set_filter({
            let (state, journal) = (state.clone(), journal.clone());
            move |datagram| {
                journal.saw(datagram);
                lock(&state).route(datagram)
            }
        });
        network.set_tcp_filter({
            let (state, journal) = (state.clone(), journal.clone());
            move |segment| {
                journal.saw_segment(segment);
                lock(&state).route_segment(segment)
            }
        });
        journal.note(format_args!("round trip {:?}", calm.round_trip()));
        Self {
            network,
            calm,
            state,
            journal: journal.clone(),
        }
    }

    pub(crate) fn change_link(&self, dice: &Dice) {
        let [loss, reordering, duplication, corruption] =
            [0.3, 0.3, 0.3, 0.1].map(|worst| worst * dice.pick(&[0.0, 0.0, 0.2, 1.0]));
        let link = self
            .calm
            .with_jitter(dice.millis(&[0, 30]))
            .with_loss(loss)
            .with_reordering(reordering)
            .with_duplication(duplication)
            .with_corruption(corruption);
        self.journal.note(format_args!("{link:?}"));
        self.network.set_link(link);
    }

    pub(crate) fn start_trouble(&self, dice: &Dice, nodes: usize, clients: usize) {
        let node = dice.below(nodes);
        let trouble = match dice.below(6) {
            0 => Trouble::ClientCut(dice.below(clients)),
            1 => Trouble::AddressCut(dice.pick(&node_addresses(node))),
            2 | 3 => Trouble::Mute(node),
            4 => Trouble::Slow(node, dice.millis(&[400, 4000, 70_000])),
            _ => Trouble::Misrouted {
                meant: node,
                reached: dice.below(nodes),
            },
        };
        self.cause(trouble, dice.millis(&[500, 3000, 8000, 70_000]));
    }

    /// Loses every node's answers for a few round trips, and returns how long that is.
    pub(crate) fn mute_all(&self, dice: &Dice, nodes: usize) -> Duration {
        let length = self.calm.round_trip() + dice.millis(&[50, 1500]);
        (0..nodes).for_each(|node| self.cause(Trouble::Mute(node), length));
        length
    }

    pub(crate) fn block_udp(&self, client: usize, blocked: Blocked, length: Duration) {
        self.cause(Trouble::UdpBlocked(client, blocked), length);
    }

    /// Resets a client's TCP connections, or makes them silent. Healing does not bring them back.
    pub(crate) fn cut_tcp(&self, dice: &Dice, client: usize) {
        let chosen = |from, _| usize::from(octets(from)[2]) == client;
        let (kind, count) = match dice.one_in(2) {
            true => ("TCP: reset", self.network.reset_tcp(chosen)),
            false => ("TCP: silenced", self.network.silence_tcp(chosen)),
        };
        if count > 0 {
            self.journal.count(kind);
            self.journal
                .note(format_args!("{kind}, {count} of client {client}"));
        }
    }

    fn cause(&self, trouble: Trouble, length: Duration) {
        self.journal
            .note(format_args!("{trouble:?} for {length:?}"));
        let end = self.network.elapsed() + length;
        lock(&self.state).troubles.push((end, trouble));
    }

    /// Sends recent first flights again, as they were or from somewhere else.
    pub(crate) fn replay(&self, dice: &Dice) {
        let is_moved = dice.one_in(2);
        self.journal.note(format_args!("replay, moved: {is_moved}"));
        for mut datagram in lock(&self.state).recorded.iter().cloned() {
            if is_moved {
                datagram.source.set_port(9);
            }
            self.network.inject(datagram);
        }
    }

    /// A misrouted TCP connection is reset, as when the route moves back. It would otherwise stay with
    /// the wrong node, so that two nodes still answered at one address.
    pub(crate) fn heal(&self) {
        self.network.set_link(self.calm);
        let State { misrouted, .. } = std::mem::take(&mut *lock(&self.state));
        self.network.reset_tcp(|from, _| misrouted.contains(&from));
    }
}

/// Who a datagram or a segment is between, and which way it goes.
struct Path {
    is_answer: bool,
    /// The address that the client named, and the node that it belongs to.
    address: SocketAddr,
    named: usize,
    client: usize,
}

impl Path {
    fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        let is_answer = octets(source)[1] == 0;
        let (address, client) = match is_answer {
            true => (source, destination),
            false => (destination, source),
        };
        Self {
            is_answer,
            address,
            named: usize::from(octets(address)[2]),
            client: usize::from(octets(client)[2]),
        }
    }
}

impl State {
    fn route(&mut self, datagram: &mut Datagram) -> Verdict {
        let path = Path::new(datagram.source, datagram.destination);
        if path.is_answer {
            // A node answers from the address that was asked for, even if that is another's.
            datagram.source.set_port(node_socket(path.named).port());
        } else if datagram.payload[0] & 0x80 != 0 {
            if self.recorded.len() == RECORDED {
                self.recorded.pop_front();
            }
            self.recorded.push_back(datagram.clone());
        }
        let destination = &mut datagram.destination;
        self.judge(datagram.time, Transport::Udp, &path, destination)
    }

    fn route_segment(&mut self, segment: &Segment) -> Verdict {
        let path = Path::new(segment.source, segment.destination);
        let mut destination = segment.destination;
        match self.judge(segment.time, Transport::Tcp, &path, &mut destination) {
            Verdict::Pass if destination != segment.destination => {
                self.misrouted.insert(segment.source);
                Verdict::Redirect(destination)
            }
            verdict => verdict,
        }
    }

    /// Applies the troubles that last at `time`, which may change `destination`.
    fn judge(
        &mut self,
        time: Duration,
        transport: Transport,
        path: &Path,
        destination: &mut SocketAddr,
    ) -> Verdict {
        let Path {
            is_answer,
            address,
            named,
            client,
        } = *path;
        self.troubles.retain(|(end, _)| time < *end);
        let mut verdict = Verdict::Pass;
        for (_, trouble) in &self.troubles {
            match *trouble {
                Trouble::ClientCut(cut) if cut == client => return Verdict::Drop,
                Trouble::AddressCut(cut) if cut.ip() == address.ip() => return Verdict::Drop,
                Trouble::Mute(mute) if mute == named && is_answer => return Verdict::Drop,
                Trouble::Slow(slow, delay) if slow == named && !is_answer => {
                    verdict = Verdict::Delay(delay);
                }
                Trouble::Misrouted { meant, reached } if meant == named && !is_answer => {
                    destination.set_port(node_socket(reached).port());
                }
                Trouble::UdpBlocked(behind, blocked)
                    if behind == client
                        && transport == Transport::Udp
                        && blocked.covers(is_answer) =>
                {
                    return Verdict::Drop;
                }
                _ => {}
            }
        }
        verdict
    }
}

impl Blocked {
    fn covers(self, is_answer: bool) -> bool {
        match self {
            Self::Requests => !is_answer,
            Self::Answers => is_answer,
            Self::Both => true,
        }
    }
}
