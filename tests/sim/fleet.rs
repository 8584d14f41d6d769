//! The servers: nodes of one identity, which start, stop and die.

use std::{
    future::ready,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use firstflight::{
    Admission, Candidate, Connection, Credential, Identity, Inline, KeyPolicy, RatchetPolicy,
    RecvStream, Resolve, Resolving, SendStream, Server, Target, record::Delegation,
};
use firstflight_testkit::{Network, SeededRandom, TestClock};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::{JoinHandle, JoinSet},
    time::sleep,
};

use crate::{
    dice::Dice,
    journal::{HEADER, Journal, MAX_LEN},
    lock,
    plug::Plug,
    weather::{node_addresses, node_socket},
};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Which half of the API a run uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Calls,
    Streams,
}

/// What all the nodes of a run share.
pub(crate) struct Service {
    pub(crate) identity: Identity,
    pub(crate) api: Api,
    pub(crate) post_quantum: bool,
}

/// What the name service says of each node. It is as stale as the run leaves it.
#[derive(Clone, Default)]
pub(crate) struct Directory(Arc<Mutex<Vec<Vec<Candidate>>>>);

impl Resolve for Directory {
    fn resolve<'a>(&'a self, _: &'a Target) -> Resolving<'a> {
        let candidates = lock(&self.0).concat();
        Box::pin(ready(io::Result::Ok(candidates)))
    }
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    key_capacity: u64,
    admission: Admission,
    max_requests: u32,
    addresses: usize,
    post_quantum: bool,
}

pub(crate) struct Node {
    index: usize,
    api: Api,
    credential: Credential,
    settings: Settings,
    state: Option<TempDir>,
    pub(crate) clock: TestClock,
    is_refusing: Arc<AtomicBool>,
    process: Option<Process>,
    /// Ends when the process before has shut down.
    stopping: Option<JoinHandle<()>>,
    network: Network,
    directory: Directory,
    journal: Journal,
}

struct Process {
    server: Server,
    plug: Arc<Plug>,
    tasks: JoinSet<()>,
}

impl Node {
    pub(crate) fn new(
        dice: &Dice,
        service: &Service,
        network: &Network,
        directory: &Directory,
        journal: &Journal,
    ) -> Self {
        let identity = &service.identity;
        let index = lock(&directory.0).len();
        lock(&directory.0).push(Vec::new());
        let mut credential = Credential::from(identity.clone());
        if dice.one_in(3) {
            let key = Identity::generate_with(&SeededRandom::new(dice.seed()));
            let (from, until) = (TestClock::START - YEAR, TestClock::START + 10 * YEAR);
            let delegation = Delegation::issue(identity, key.id(), from, until).unwrap();
            credential = Credential::from(key).with_delegation(delegation).unwrap();
        }
        let mut admission = Admission::default();
        match dice.below(8) {
            0 => admission.unvalidated_rate = 0,
            1 => admission.backlog_per_thread = 0,
            _ => {}
        }
        let settings = Settings {
            key_capacity: dice.pick(&[3, 12]),
            admission,
            max_requests: dice.pick(&[1, 64, 64]),
            addresses: 1 + dice.below(2),
            post_quantum: service.post_quantum,
        };
        let has_state = !dice.one_in(3);
        journal.note(format_args!(
            "node {index}: state {has_state}, {settings:?}"
        ));
        Self {
            index,
            api: service.api,
            credential,
            settings,
            state: has_state.then(|| TempDir::new().unwrap()),
            clock: TestClock::new(),
            is_refusing: Arc::default(),
            process: None,
            stopping: None,
            network: network.clone(),
            directory: directory.clone(),
            journal: journal.clone(),
        }
    }

    pub(crate) fn has_one_handler(&self) -> bool {
        self.settings.max_requests == 1
    }

    pub(crate) fn has_state(&self) -> bool {
        self.state.is_some()
    }

    pub(crate) fn is_up(&self) -> bool {
        self.process.is_some()
    }

    /// Makes the node refuse every new connection, or stop doing so.
    pub(crate) fn set_refusing(&self, is_refusing: bool) {
        self.journal
            .note(format_args!("node {} refuses: {is_refusing}", self.index));
        self.is_refusing.store(is_refusing, Relaxed);
    }

    /// Does nothing if it is running. Its clock must be one that its delegation is valid by.
    pub(crate) async fn start(&mut self, dice: &Dice) {
        if self.is_up() {
            return;
        }
        if let Some(stopping) = self.stopping.take() {
            stopping.await.unwrap();
        }
        self.journal
            .note(format_args!("node {} starts", self.index));
        let is_refusing = self.is_refusing.clone();
        let mut builder = Server::builder(self.credential.clone())
            .authorize(move |_| ready(!is_refusing.load(Relaxed)))
            .env(self.clock.env(dice.seed()))
            .workers(Inline)
            .keys(KeyPolicy::fixed(self.settings.key_capacity, 0.25).unwrap())
            .post_quantum(self.settings.post_quantum)
            .admission(self.settings.admission)
            .max_requests(self.settings.max_requests)
            .ratchet(RatchetPolicy::default().with_packets(40));
        if let Some(state) = &self.state {
            builder = builder.state_dir(state.path());
        }
        let plug = Plug::new(self.network.bind(node_socket(self.index)));
        let server = builder.listen(plug.clone()).await.unwrap();

        let mut tasks = JoinSet::new();
        let (index, journal) = (self.index, self.journal.clone());
        match self.api {
            Api::Calls => tasks.spawn(answer_calls(server.clone(), index, journal.clone())),
            Api::Streams => tasks.spawn(answer_streams(server.clone(), index, journal.clone())),
        };
        let mut records = server.records();
        tasks.spawn(async move {
            let key = |record: &Option<firstflight::Record>| {
                Some(record.as_ref()?.section(BLOOM)?.to_vec())
            };
            let mut current = key(&records.borrow_and_update());
            while records.changed().await.is_ok() {
                let next = key(&records.borrow_and_update());
                if std::mem::replace(&mut current, next) != current {
                    journal.count("key replaced");
                    journal.note(format_args!("node {index} has a new key"));
                }
            }
        });
        self.process = Some(Process {
            server,
            plug,
            tasks,
        });
    }

    /// Lists the node in the directory, with its current record or with none.
    pub(crate) fn publish(&self, with_record: bool) {
        let process = self.process.as_ref().filter(|_| with_record);
        let record = process.and_then(|process| process.server.records().borrow().clone());
        lock(&self.directory.0)[self.index] = node_addresses(self.index)[..self.settings.addresses]
            .iter()
            .map(|&address| Candidate::new(address, record.clone()))
            .collect();
    }

    pub(crate) async fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            self.journal.count("killed");
            self.journal.note(format_args!("node {} dies", self.index));
            process.plug.pull();
            process.tasks.shutdown().await;
        }
    }

    /// The run goes on while the node drains.
    pub(crate) fn shut_down(&mut self) {
        if let Some(mut process) = self.process.take() {
            self.journal.count("shut down");
            self.journal.note(format_args!("node {} stops", self.index));
            self.stopping = Some(tokio::spawn(async move {
                process.server.shutdown().await;
                process.plug.pull();
                process.tasks.shutdown().await;
            }));
        }
    }
}

/// The kind of the record's section that holds the key.
const BLOOM: firstflight::session::Version = firstflight::session::Version(0x4646_4201);

async fn answer_calls(server: Server, node: usize, journal: Journal) {
    let handler = move |request: firstflight::Request| {
        let journal = journal.clone();
        async move {
            let order = journal.delivered(node, &request.body, request.peer);
            let order = order.ok_or("unknown request")?;
            journal.read_whole(&order, &request.body);
            sleep(order.work).await;
            Ok(order.reply())
        }
    };
    server.serve(handler).await;
}

async fn answer_streams(server: Server, node: usize, journal: Journal) {
    let mut connections = JoinSet::new();
    while let Some(connection) = server.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(answer_connection(connection, node, journal.clone()));
    }
    connections.join_all().await;
}

async fn answer_connection(connection: Connection, node: usize, journal: Journal) {
    let mut streams = JoinSet::new();
    loop {
        let halves = tokio::select! {
            biased;
            both = connection.accept_bi() => both.map(|(send, recv)| (Some(send), recv)),
            recv = connection.accept_uni() => recv.map(|recv| (None, recv)),
        };
        let Ok((send, recv)) = halves else { break };
        let (peer, journal) = (connection.peer(), journal.clone());
        streams.spawn(async move { answer_stream(send, recv, node, peer, &journal).await });
    }
    streams.join_all().await;
}

/// A stream counts as delivered from its first bytes on.
async fn answer_stream(
    send: Option<SendStream>,
    mut recv: RecvStream,
    node: usize,
    peer: Option<firstflight::Id>,
    journal: &Journal,
) -> Option<()> {
    let mut header = [0; HEADER];
    recv.read_exact(&mut header).await.ok()?;
    let order = journal.delivered(node, &header, peer)?;
    let rest = recv.read_all(2 * MAX_LEN).await.ok()?;
    journal.read_whole(&order, &[&header[..], &rest].concat());
    let mut send = send?;
    sleep(order.work).await;
    send.write_all(&order.reply()).await.ok()?;
    send.finish();
    Some(())
}
