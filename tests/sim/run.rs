//! One run: a system is built, battered, healed, put to work, and left to rest.

use std::{cell::Cell, panic, sync::Once, time::Duration};

use firstflight::{
    Identity, Target,
    session::{Clock, UnixTime},
};
use firstflight_testkit::{SeededRandom, TestClock};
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
    weather::{Weather, node_addresses},
};

const STEPS: usize = 24;
/// Longer than any packet is held up, any connection idles, or any offer is remembered.
const REST: Duration = Duration::from_secs(180);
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
    users: Vec<User>,
    /// The whole fleet by name, and then each node by address.
    targets: Vec<Target>,
    /// The true time, which no fault changes.
    truth: TestClock,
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
        let service = Service {
            identity,
            api,
            post_quantum,
        };

        let mut nodes = Vec::new();
        let mut targets = vec![format!("{id}@fleet.test:1").parse().unwrap()];
        for index in 0..dice.pick(&[1, 2, 2, 3]) {
            let mut node = Node::new(&dice, &service, network, &directory, journal);
            node.start(&dice).await;
            node.publish(!dice.one_in(5));
            nodes.push(node);
            targets.push(Target::new(id, node_addresses(index)[0]));
        }
        let users = (0..dice.pick(&[2, 2, 3]))
            .map(|index| User::new(&dice, index, post_quantum, network, &directory, journal))
            .collect();
        Self {
            dice,
            api,
            weather,
            nodes,
            users,
            targets,
            truth: TestClock::new(),
            errands: JoinSet::new(),
            journal: journal.clone(),
        }
    }

    async fn live(mut self) {
        let at_start = Level::now(&self.journal);
        self.weather.change_link(&self.dice);
        for _ in 0..STEPS {
            self.step().await;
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
                let clock = dice.pick(&[&node.clock, &user.clock]);
                let (now, jump) = (self.truth.wall(), 1000 * dice.millis(&[100, 40_000_000]));
                let time = dice.pick(&[now + jump, now - jump, UnixTime::from_secs(0)]);
                self.journal.note(format_args!("a clock jumps to {time:?}"));
                clock.set_wall(time);
            }
            26 => self.suspend(1000 * dice.millis(&[20, 200, 100_000])),
            27 => node.set_refusing(dice.one_in(2)),
            28..=30 => self.ambush().await,
            _ => {
                let was_up = node.is_up();
                match dice.one_in(3) {
                    true => node.shut_down(),
                    false => node.kill().await,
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
        let node = &mut self.nodes[0];
        node.set_refusing(dice.one_in(4));
        match dice.below(3) {
            0 => self.users[0].relocate(dice),
            1 => {
                self.suspend(Duration::from_secs(dice.pick(&[50, 61, 100_000])));
                self.weather.replay(dice);
            }
            _ => {
                node.kill().await;
                node.clock.set_wall(self.truth.wall());
                node.start(dice).await;
            }
        }
    }

    /// Time passes on every clock while no timer runs and no packet moves. That is how it looks to a
    /// machine that sleeps, and to the others it is a very long delay.
    fn suspend(&self, time: Duration) {
        self.journal.note(format_args!("all sleep for {time:?}"));
        self.truth.suspend(time);
        self.clocks().for_each(|clock| clock.suspend(time));
    }

    fn clocks(&self) -> impl Iterator<Item = &TestClock> {
        let nodes = self.nodes.iter().map(|node| &node.clock);
        nodes.chain(self.users.iter().map(|user| &user.clock))
    }

    async fn heal(&mut self) {
        self.journal.note("healed");
        self.weather.heal();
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
    /// has restarted without its state. Nothing else may stop it.
    async fn require_progress(&self, user: usize) {
        let target = match self.users[user].needs_records() {
            true => &self.targets[0],
            false => &self.targets[self.dice.up_to(&[0, self.nodes.len()])],
        };
        let strangers = self.nodes.iter().filter(|node| !node.has_state()).count();
        for _ in 0..2 + strangers {
            if self.users[user].probe(&self.dice, self.api, target).await {
                return;
            }
            if self.nodes.iter().any(Node::has_one_handler) {
                // A slow request that its caller has given up on may hold it, up to its time limit.
                sleep(Duration::from_secs(10)).await;
            }
        }
        self.journal
            .require(false, format_args!("client {user} makes no progress"));
    }
}
