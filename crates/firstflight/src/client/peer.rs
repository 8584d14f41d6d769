//! What a client knows of each address that it has used for a target.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bloom_quic::Priority;
use firstflight_record::{Id, Record, RecordId, Target};
use firstflight_session::Table;

use super::{Candidate, builder::Settings, config::Config};
use crate::{Cause, task::lock};

/// The most addresses, and the most records given by hand, that a client remembers.
const MAX_PEERS: usize = 1024;
/// The most records given by hand that are searched for a name.
const MAX_CERTIFIED: usize = 16;
/// How long an address that failed goes to the end of the queue.
const DISFAVOUR: Duration = Duration::from_secs(30);

pub(super) struct Peers {
    by_address: Table<(Target, SocketAddr), Arc<Peer>>,
    given: Table<Id, Record>,
    /// The ids of the given records that have certificates, the newest first.
    certified: Vec<Id>,
}

pub(super) struct Peer {
    pub(super) target: Target,
    pub(super) address: SocketAddr,
    pub(super) config: Config,
    given: Mutex<Option<RecordId>>,
    /// When it last failed, on the monotonic clock.
    failed: Mutex<Option<Duration>>,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self {
            by_address: Table::new(MAX_PEERS),
            given: Table::new(MAX_PEERS),
            certified: Vec::new(),
        }
    }

    pub(super) fn add_record(&mut self, record: Record) {
        if !record.certificates().is_empty() {
            self.certified.retain(|id| *id != record.id());
            self.certified.insert(0, record.id());
            self.certified.truncate(MAX_CERTIFIED);
        }
        self.given.insert(record.id(), record);
    }

    fn given_for(&self, target: &Target, settings: &Settings) -> Option<Record> {
        let (Some(roots), []) = (&settings.roots, target.ids()) else {
            return target
                .ids()
                .iter()
                .find_map(|id| self.given.get(id))
                .cloned();
        };
        let now = settings.env.clock.wall();
        (self.certified.iter().filter_map(|id| self.given.get(id)))
            .find(|record| record.check_name(target.host(), roots, now).is_ok())
            .cloned()
    }

    /// The peer at `candidate`, brought up to date with the records from every source.
    pub(super) fn get(
        &mut self,
        target: &Target,
        candidate: Candidate,
        settings: &Settings,
    ) -> Result<Arc<Peer>, Cause> {
        let address = candidate.address;
        let key = (target.clone(), address);
        let known = self.by_address.get(&key).cloned();
        let given = self.given_for(target, settings);
        let given = given.as_ref();
        let cached = settings
            .cache
            .as_ref()
            .and_then(|cache| cache.peek(address));
        // A record given by hand is tried once at each address. After that the node there has said
        // who it is, which may be another node of the same fleet.
        let untried = given.filter(|given| {
            known
                .as_ref()
                .is_none_or(|peer| *lock(&peer.given) != Some(given.record_id()))
        });
        let mut records: Vec<_> = cached
            .into_iter()
            .chain(candidate.record)
            .chain(untried.cloned())
            .collect();
        records.retain(|record| target.ids().is_empty() || target.ids().contains(&record.id()));

        let peer = match known {
            Some(peer) if peer.config.learn(&records) => peer,
            _ => {
                let config = Config::new(target, &records, settings)?;
                Arc::new(Peer {
                    target: target.clone(),
                    address,
                    config,
                    given: Mutex::default(),
                    failed: Mutex::default(),
                })
            }
        };
        *lock(&peer.given) = given.map(Record::record_id);
        self.by_address.insert(key, peer.clone());
        Ok(peer)
    }

    pub(super) fn forget(&mut self, peer: &Peer) {
        self.by_address.remove(&(peer.target.clone(), peer.address));
        let held = peer.config.record().map(|record| record.id());
        for id in peer.target.ids().iter().chain(&held) {
            self.given.remove(id);
        }
    }
}

impl Peer {
    /// Encapsulates on the worker pool, if the next connection would have to.
    pub(super) async fn prepare(&self, settings: &Settings) {
        if let Config::Bloom(config) = &self.config
            && config.needs_preparation()
        {
            let config = config.clone();
            settings
                .workers
                .run(Priority::Foreground, move || config.prepare())
                .await;
        }
    }

    pub(super) fn set_healthy(&self, is_healthy: bool, settings: &Settings) {
        *lock(&self.failed) = (!is_healthy).then(|| settings.env.clock.monotonic());
    }

    /// When it last failed, if that was recently.
    pub(super) fn failed(&self, settings: &Settings) -> Option<Duration> {
        let now = settings.env.clock.monotonic();
        lock(&self.failed).filter(|&failed| now.saturating_sub(failed) < DISFAVOUR)
    }

    /// Lower is better: an address that has been failing comes last, and one with a record first.
    pub(super) fn rank(&self, settings: &Settings) -> impl Ord + use<> {
        (self.failed(settings), self.config.record().is_none())
    }
}
