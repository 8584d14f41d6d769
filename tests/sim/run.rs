//! One run: a system is built, battered, healed, put to work, and left to rest.

use std::{cell::Cell, panic, sync::Once, time::Duration};

use firstflight::{
    Identity, Target, Transport,
    session::{Clock, UnixTime},
};
use firstflight_testkit::{MemoryStore, SeededRandom, StoreFault, TestClock};
use tokio::{
    runtime::{Builder, Handle},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    dice::Dice,
    fleet::{Api, Directory, Node, Service},
    journal::{Journal, Report},
    memory,
    user::User,
    weather::{Blocked, Weather, node_addresses},
};

const STEPS: usize = 24;
/// Longer than any packet is held up, any connection idles, or any offer is remembered.
const REST: Duration = Duration::from_secs(180);
/// Counts the runs that need longer than that. They must be rare, or a slow leak could pass for one.
pub(crate) const SLOW_TO_REST: &str = "slow to rest";
/// What a node may keep at rest beyond what it started with: seven more keys, and its tickets.
const KEPT_BY_NODE: usize = 3 << 20;
/// What a client may: a record, tickets and a parsed key for each address.
const KEPT_BY_CLIENT: usize = 256 << 10;
/// What may be left when all is dropped: tables that are made once for the process.
const LEFT_OVER: usize = 32 << 10;

thread_local! {
    /// tokio catches a task's panic, so they are counted as they start.
    static PANICS: Cell<u32> = const { Cell::new(0) };
}

pub(crate) fn run(seed: u64) -> Report {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        let default = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANICS.set(PANICS.get() + 1);
            default(info);
        }));
        // This makes the process's own tables and threads, which a run would take for a leak.
        run_once(0);
    });
    run_once(seed)
}

fn run_once(seed: u64) -> Report {
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    PANICS.set(0);
    runtime.unwrap().block_on(async {
        let journal = Journal::new();
        let before = Level::now(&journal);
        let life = async { System::new(seed, &journal).await.live().await };
        let ended = timeout(Duration::from_secs(4 * 3600), life).await;
        journal.require(ended.is_ok(), "the run hangs");
        sleep(REST).await;
        before.require_again(&journal, LEFT_OVER, "after everything is dropped");
        journal.require(PANICS.get() == 0, "a task panicked");
        journal.report()
    })
}

struct Level {
    tasks: usize,
    bytes: usize,
}

impl Level {
    fn now(journal: &Journal) -> Self {
        Self {
            tasks: Handle::current().metrics().num_alive_tasks(),
            bytes: memory::in_use() - journal.bytes(),
        }
    }

    fn require_again(&self, journal: &Journal, allowance: usize, when: &str) {
        let now = Self::now(journal);
        journal.require(
            now.tasks == self.tasks,
            format_args!("{} tasks {when}, and {} before", now.tasks, self.tasks),
        );
        let growth = now.bytes.saturating_sub(self.bytes);
        journal.require(
            growth <= allowance,
            format_args!("{growth} more bytes {when}"),
        );
    }
}

struct System {
    dice: Dice,
    api: Api,
    weather: Weather,
    nodes: Vec<Node>,
    store: Option<MemoryStore>,
    users: Vec<User>,
    /// The whole fleet by name, and then each node by address.
    targets: Vec<Target>,
    /// The true time, which no fault changes.
    truth: TestClock,
    /// Whether clients are paused. The nodes' clocks then never jump, since the promise needs one of the two
    /// sides to keep time.
    has_pauses: bool,
    /// Whether nodes listen on TCP, and clients may use it.
    has_tcp: bool,
    errands: JoinSet<()>,
    journal: Journal,
}

impl System {
    async fn new(seed: u64, journal: &Journal) -> Self {
        let dice = Dice::new(seed);
        let api = dice.pick(&[Api::Calls, Api::Calls, Api::Streams]);
        journal.note(format_args!("seed {seed}: {api:?}"));
        let weather = Weather::new(&dice, journal);
        let (network, directory) = (&weather.network, Directory::default());
        let identity = Identity::generate_with(&SeededRandom::new(dice.seed()));
        let (id, post_quantum) = (identity.id(), dice.one_in(8));
        let store = (seed % 48 >= 32).then(MemoryStore::new);
        let has_tcp = seed.is_multiple_of(3);
        let service = Service {
            has_tcp,
            store: store.clone(),
            identity,
            api,
            post_quantum,
        };

        let mut nodes = Vec::new();
        let mut targets = vec![format!("{id}@fleet.test:1").parse().unwrap()];
        for index in 0..dice.pick(&[1, 2, 2, 3]) + usize::from(store.is_some()) {
            let mut node = Node::new(&dice, &service, network, &directory, journal);
            node.start(&dice).await;
            node.publish(!dice.one_in(5));
            nodes.push(node);
            targets.push(Target::new(id, node_addresses(index)[0]));
        }
        let all_have_tcp = nodes.iter().all(Node::has_tcp);
        let only = |index| match has_tcp {
            true => (index > 0 && all_have_tcp && dice.one_in(3)).then_some(Transport::Tcp),
            false => Some(Transport::Udp),
        };
        let users = (0..dice.pick(&[2, 2, 3]))
            .map(|index| {
                User::new(
                    &dice,
                    index,
                    post_quantum,
                    only(index),
                    network,
                    &directory,
                    journal,
                )
            })
            .collect();
        Self {
            has_pauses: dice.one_in(2),
            has_tcp,
            dice,
            api,
            weather,
            nodes,
            store,
            users,
            targets,
            truth: TestClock::new(),
            errands: JoinSet::new(),
            journal: journal.clone(),
        }
    }

    async fn live(mut self) {
        let mut at_start = Level::now(&self.journal);
        if self.has_pauses {
            self.ambush_with_pause().await;
        }
        self.weather.change_link(&self.dice);
        for _ in 0..STEPS {
            self.step().await;
            self.trouble_store();
            self.trouble_transports().await;
            let pauses = [0, 20, 100, 100, 400, 400, 2000, 2000, 40_000];
            sleep(self.dice.millis(&pauses)).await;
        }

        self.heal().await;
        while self.errands.join_next().await.is_some() {}
        for index in 0..self.users.len() {
            self.require_progress(index).await;
        }

        sleep(REST).await;
        self.weather.heal();
        let allowance = self.nodes.len() * KEPT_BY_NODE + self.users.len() * KEPT_BY_CLIENT;
        // Each endpoint has one task.
        let users = self.users.iter();
        at_start.tasks += users.filter(|user| user.has_tcp_endpoint()).count();
        if Level::now(&self.journal).tasks != at_start.tasks {
            // QUIC keeps a closed connection for three probe timeouts (RFC 9000, section 10.2), and
            // each of those can be three times a round trip that it has measured. Held packets or
            // lost acknowledgements can make that as long as the run.
            self.journal.count(SLOW_TO_REST);
            sleep(9 * self.weather.network.elapsed()).await;
        }
        at_start.require_again(&self.journal, allowance, "at rest");
    }

    async fn step(&mut self) {
        let dice = &self.dice;
        let (nodes, users) = (self.nodes.len(), self.users.len());
        let node = &mut self.nodes[dice.below(nodes)];
        // The first client always sends early data, so it gets more turns.
        let user = &mut self.users[dice.below(users + 1) % users];
        match dice.below(35) {
            0..=13 => {
                let target = &self.targets[dice.up_to(&[0, nodes])];
                self.errands.spawn(user.errand(dice, self.api, target));
            }
            14..=18 => self.weather.start_trouble(dice, nodes, users),
            19 => self.weather.change_link(dice),
            20 | 21 => self.weather.replay(dice),
            22 => user.relocate(dice),
            23 => user.restart(dice),
            24 => node.publish(true),
            25 => {
                let clock = match self.has_pauses {
                    true => &user.clock,
                    false => dice.pick(&[&node.clock, &user.clock]),
                };
                let (now, jump) = (self.truth.wall(), 1000 * dice.millis(&[100, 40_000_000]));
                let time = dice.pick(&[now + jump, now - jump, UnixTime::from_secs(0)]);
                self.journal.note(format_args!("a clock jumps to {time:?}"));
                clock.set_wall(time);
            }
            26 if self.has_pauses && dice.one_in(2) => self.pause_clients(),
            26 => self.suspend(1000 * dice.millis(&[20, 200, 100_000])),
            27..=30 if self.has_pauses && dice.one_in(2) => self.ambush_with_pause().await,
            27 => node.set_refusing(dice.one_in(2)),
            28..=30 => self.ambush().await,
            _ => {
                let was_up = node.is_up();
                match dice.one_in(3) {
                    true => node.shut_down(),
                    false => node.kill(dice).await,
                }
                if !was_up || !dice.one_in(3) {
                    node.clock.set_wall(self.truth.wall());
                    node.start(dice).await;
                }
            }
        }
    }

    /// A first flight runs and its answer is lost. Before the client tries again, the node loses its
    /// memory of it or the client's address changes. That is where a resend would deliver twice.
    async fn ambush(&mut self) {
        let dice = &self.dice;
        if dice.one_in(2) {
            // Long enough for the client to let go of its connections, and to keep its tickets.
            self.suspend(Duration::from_secs(16));
        } else {
            self.users[0].restart(dice);
        }
        let silence = self.weather.mute_all(dice, self.nodes.len());
        let errand = self.users[0].errand(dice, self.api, &self.targets[0]);
        self.errands.spawn(errand);
        sleep(silence).await;
        self.trouble_store();
        let node = &mut self.nodes[0];
        node.set_refusing(dice.one_in(4));
        match dice.below(3) {
            0 => self.users[0].relocate(dice),
            1 => {
                self.suspend(Duration::from_secs(dice.pick(&[50, 61, 100_000])));
                self.weather.replay(dice);
            }
            _ => {
                node.kill(dice).await;
                node.clock.set_wall(self.truth.wall());
                node.start(dice).await;
            }
        }
    }

    /// A first flight runs and its answer is lost. The node restarts without its ledger, and the client,
    /// whose clock may be wrong, is paused for so long that the new ledger seems to cover its offer.
    async fn ambush_with_pause(&mut self) {
        let (dice, node, user) = (&self.dice, &mut self.nodes[0], &mut self.users[0]);
        node.start(dice).await;
        node.publish(true);
        user.restart(dice);
        let (now, skew) = (self.truth.wall(), Duration::from_secs(50));
        user.clock
            .set_wall(dice.pick(&[now, now + skew, now - skew]));
        let silence = self.weather.mute_all(dice, 1);
        self.errands
            .spawn(user.errand(dice, self.api, &self.targets[0]));
        sleep(silence).await;
        node.kill(dice).await;
        node.lose_ledger();
        self.store.iter().for_each(MemoryStore::restart);
        node.start(dice).await;
        self.pause_clients();
        // The client asks for its verdict before anything else can happen.
        sleep(Duration::from_secs(3)).await;
    }

    /// UDP may be blocked for a client, or its TCP connections cut.
    async fn trouble_transports(&mut self) {
        if !self.has_tcp {
            return;
        }
        let dice = &self.dice;
        let user = dice.below(self.users.len() + 1) % self.users.len();
        match dice.below(16) {
            0..=2 => {
                let blocked = dice.pick(&[Blocked::Requests, Blocked::Answers, Blocked::Both]);
                let length = dice.millis(&[3000, 70_000, 600_000]);
                self.weather.block_udp(user, blocked, length);
            }
            3..=5 => self.weather.cut_tcp(dice, user),
            6 => self.ambush_fallback().await,
            _ => {}
        }
    }

    /// A first flight runs over UDP and its answer is lost, so the client falls back to TCP, where a
    /// resend would deliver twice. Its next first flight goes over TCP, which may be cut under it.
    async fn ambush_fallback(&mut self) {
        let dice = &self.dice;
        self.users[0].restart(dice);
        self.weather
            .block_udp(0, Blocked::Answers, Duration::from_secs(10));
        let errand = self.users[0].errand(dice, self.api, &self.targets[0]);
        self.errands.spawn(errand);
        sleep(Duration::from_secs(3)).await;
        // Long enough for the client to let go of its connections.
        self.suspend(Duration::from_secs(16));
        let errand = self.users[0].errand(dice, self.api, &self.targets[0]);
        self.errands.spawn(errand);
        if dice.one_in(2) {
            sleep(dice.millis(&[2, 40, 300])).await;
            self.weather.cut_tcp(dice, 0);
        }
    }

    /// The store may fail, for one member or for all, or recover.
    fn trouble_store(&self) {
        let (Some(store), dice) = (&self.store, &self.dice) else {
            return;
        };
        let fault = dice.pick(&[
            StoreFault::Down,
            StoreFault::LosesAnswers,
            StoreFault::HoldsMessages,
            StoreFault::Hangs,
        ]);
        let member = &self.nodes[dice.below(self.nodes.len())];
        let trouble = match dice.below(20) {
            0 => {
                store.set_fault(fault);
                "store: fails"
            }
            1 | 2 => {
                member.store.iter().for_each(|it| it.set_own_fault(fault));
                "store: fails for a member"
            }
            3 => {
                store.restart();
                "store: restarts"
            }
            4 => {
                store.fail_over(dice.up_to(&[0, 4, 64]));
                "store: fails over"
            }
            5 => {
                store.set_delay(dice.millis(&[1, 40, 200]));
                "store: slows"
            }
            6 if !self.has_pauses => {
                let (now, jump) = (self.truth.wall(), dice.millis(&[3000, 25_000, 9_000_000]));
                store.clock().set_wall(dice.pick(&[now + jump, now - jump]));
                "store: clock jumps"
            }
            7..=12 => {
                self.heal_store();
                "store: recovers"
            }
            _ => return,
        };
        self.journal.count(trouble);
        self.journal.note(format_args!("{trouble} ({fault:?})"));
    }

    fn heal_store(&self) {
        let members = self.nodes.iter().filter(|node| node.is_up());
        for store in members.flat_map(|node| &node.store).chain(&self.store) {
            store.set_own_fault(StoreFault::None);
            store.set_fault(StoreFault::None);
            store.set_delay(Duration::ZERO);
        }
    }

    /// Time passes for the nodes, and none of the clients' clocks counts it.
    fn pause_clients(&self) {
        let time = Duration::from_secs(self.dice.pick(&[30, 30, 66, 100_000]));
        self.journal.count("paused");
        self.journal
            .note(format_args!("clients are paused for {time:?}"));
        self.truth.suspend(time);
        self.servers_clocks().for_each(|clock| clock.suspend(time));
    }

    /// Time passes on every clock while no timer runs and no packet moves. That is how it looks to a
    /// machine that sleeps, and to the others it is a very long delay.
    fn suspend(&self, time: Duration) {
        self.journal.note(format_args!("all sleep for {time:?}"));
        self.truth.suspend(time);
        self.clocks().for_each(|clock| clock.suspend(time));
    }

    fn servers_clocks(&self) -> impl Iterator<Item = &TestClock> {
        let nodes = self.nodes.iter().map(|node| &node.clock);
        nodes.chain(self.store.iter().map(MemoryStore::clock))
    }

    fn clocks(&self) -> impl Iterator<Item = &TestClock> {
        self.servers_clocks()
            .chain(self.users.iter().map(|user| &user.clock))
    }

    async fn heal(&mut self) {
        self.journal.note("healed");
        self.weather.heal();
        self.heal_store();
        self.clocks()
            .for_each(|clock| clock.set_wall(self.truth.wall()));
        for node in &mut self.nodes {
            node.set_refusing(false);
            node.start(&self.dice).await;
            if self.users.iter().any(User::needs_records) {
                node.publish(true);
            }
        }
    }

    /// A request may fail for a connection that broke before the healing, and once for each node that
    /// has restarted without its state. Nothing else may stop it, once the nodes are 3 s old: until then,
    /// one that has lost its ledger cannot tell a new first flight from one for its predecessor.
    async fn require_progress(&self, user: usize) {
        let target = match self.users[user].needs_records() {
            true => &self.targets[0],
            false => &self.targets[self.dice.up_to(&[0, self.nodes.len()])],
        };
        let strangers = self.nodes.iter().filter(|node| !node.keeps_id()).count();
        for _ in 0..2 + strangers {
            // A handler runs on after its caller has given up, and the node is rightly busy meanwhile.
            for node in &self.nodes {
                node.wait_for_only_handler().await;
            }
            if self.users[user].probe(&self.dice, self.api, target).await {
                return;
            }
            sleep(Duration::from_secs(3)).await;
        }
        self.journal
            .require(false, format_args!("client {user} makes no progress"));
    }
}
