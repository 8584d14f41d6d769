//! What a client remembers of one node between connections. None of it goes to disk from here.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use bloom_kem::{Prepared, PublicKey};
use firstflight_record::{Chain, Record};
use firstflight_session::{Clock, Env, Limits, Secret, UnixTime, delivery::Node, x25519};

use crate::{
    VERSION, lock,
    message::TicketId,
    section::{KeyId, Section},
};

/// The most tickets, and the most prepared encapsulations, that wait for use.
const MAX_SPARE: usize = 8;

#[derive(Default)]
pub(super) struct Memory {
    pub(super) record: Option<Record>,
    pub(super) keys: Option<Arc<RecordKeys>>,
    pub(super) round_trip: Option<Duration>,
    /// The node of an earlier record, in whose place another has answered.
    pub(super) departed: Option<Node>,
    tickets: VecDeque<Ticket>,
    /// The time in the node's last answer, and the monotonic time at which that came.
    server_time: Option<(UnixTime, Duration)>,
}

pub(super) struct Ticket {
    pub(super) id: TicketId,
    pub(super) secret: Secret,
    /// Who issued it. The ticket is good only for as long as this is.
    pub(super) server: Chain,
    pub(super) node: Node,
    pub(super) limits: Limits,
    /// On the monotonic clock.
    pub(super) expiry: Duration,
}

impl Memory {
    pub(super) fn set_record(&mut self, record: Record) {
        self.keys = RecordKeys::new(&record).map(Arc::new);
        self.record = Some(record);
    }

    pub(super) fn add_ticket(&mut self, ticket: Ticket) {
        if self.tickets.len() == MAX_SPARE {
            self.tickets.pop_front();
        }
        self.tickets.push_back(ticket);
    }

    pub(super) fn has_ticket(&mut self, now: Duration) -> bool {
        self.tickets.retain(|ticket| now < ticket.expiry);
        !self.tickets.is_empty()
    }

    /// A ticket leaves the memory before it is used, so no two connections get the same one.
    pub(super) fn take_ticket(&mut self, now: Duration) -> Option<Ticket> {
        self.has_ticket(now).then(|| self.tickets.pop_back())?
    }

    /// Forgets the tickets of any node but the record's, and says whether there were some.
    pub(super) fn forget_other_nodes(&mut self) -> bool {
        let before = self.tickets.len();
        if let Some(record) = &self.record {
            self.tickets.retain(|ticket| ticket.node == record.node());
        }
        self.tickets.len() < before
    }

    pub(super) fn forget_tickets(&mut self) {
        self.tickets.clear();
    }

    pub(super) fn set_server_time(&mut self, time: UnixTime, clock: &dyn Clock) {
        self.server_time = Some((time, clock.monotonic()));
    }

    pub(super) fn server_time(&self, clock: &dyn Clock) -> UnixTime {
        match self.server_time {
            Some((time, then)) => time + clock.monotonic().saturating_sub(then),
            None => clock.wall(),
        }
    }
}

/// The public keys in a record, and the encapsulations to them that are ready.
pub(super) struct RecordKeys {
    pub(super) record: Record,
    pub(super) id: KeyId,
    pub(super) semi_static: x25519::PublicKey,
    pub(super) post_quantum: Option<Vec<u8>>,
    encoded_kem: Vec<u8>,
    /// Checking the key's points is slow, so it waits until the key is needed.
    kem: OnceLock<Option<PublicKey>>,
    prepared: Mutex<Vec<Prepared>>,
}

impl RecordKeys {
    fn new(record: &Record) -> Option<Self> {
        let bytes = record.section(VERSION)?;
        let section = Section::decode(bytes)
            .inspect_err(|error| tracing::warn!(%error, "unusable record"))
            .ok()?;
        Some(Self {
            record: record.clone(),
            id: KeyId::of(bytes),
            semi_static: section.semi_static,
            post_quantum: section.post_quantum.map(<[u8]>::to_vec),
            encoded_kem: section.kem.to_vec(),
            kem: OnceLock::new(),
            prepared: Mutex::default(),
        })
    }

    pub(super) fn has_prepared(&self) -> bool {
        !lock(&self.prepared).is_empty()
    }

    pub(super) fn prepare(&self, env: &Env) {
        let fresh = self.encapsulate(env);
        let mut prepared = lock(&self.prepared);
        prepared.extend(fresh);
        prepared.truncate(MAX_SPARE);
    }

    /// `None` if the record's KEM key is invalid.
    pub(super) fn take_prepared(&self, env: &Env) -> Option<Prepared> {
        let ready = lock(&self.prepared).pop();
        ready.or_else(|| self.encapsulate(env))
    }

    fn encapsulate(&self, env: &Env) -> Option<Prepared> {
        let parse = || {
            PublicKey::from_bytes(&self.encoded_kem)
                .inspect_err(|error| tracing::warn!(%error, "unusable record"))
        };
        Some(
            self.kem
                .get_or_init(|| parse().ok())
                .as_ref()?
                .prepare(&mut env.rng()),
        )
    }
}
