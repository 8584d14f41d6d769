//! What a client remembers of the servers that it has authenticated. The table is bounded.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use firstflight_session::kdf::Hash;
use firstflight_session::{Limits, Secret};

use super::lock;
use crate::trust::{Standing, Verified};

/// Verified credentials and resumption tickets, in memory. Clones share their contents.
///
/// An entry serves only a client with the same [`Trust`](crate::Trust) and server name as the one
/// that made it, so any clients may share a cache. The least recently used server goes first.
#[derive(Clone)]
pub struct Cache(Arc<Mutex<Table>>);

struct Table {
    capacity: usize,
    uses: u64,
    entries: HashMap<Hash, (u64, Entry)>,
}

#[derive(Default)]
pub(super) struct Entry {
    pub(super) key: Option<Verified>,
    pub(super) ticket: Option<Ticket>,
    pub(super) terms: Option<Terms>,
}

pub(super) struct Ticket {
    pub(super) sealed: Vec<u8>,
    pub(super) secret: Secret,
    /// From the credential that the line of resumptions began with. Resuming never extends it.
    pub(super) standing: Standing,
    /// On the monotonic clock.
    pub(super) expires: Duration,
}

/// What a server will allow in early data.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    pub(super) limits: Limits,
    pub(super) alpn: Vec<u8>,
}

impl Cache {
    /// A cache for at most `servers` servers. The default is 256, and 0 remembers nothing.
    pub fn new(servers: usize) -> Self {
        Self(Arc::new(Mutex::new(Table {
            capacity: servers,
            uses: 0,
            entries: HashMap::new(),
        })))
    }

    /// Forgets every credential and ticket.
    pub fn clear(&self) {
        lock(&self.0).entries.clear();
    }

    /// What is known of a server. Its ticket leaves the cache, so that no two hellos share one.
    pub(super) fn take(&self, server: &Hash, with_ticket: bool) -> Entry {
        match lock(&self.0).entries.get_mut(server) {
            Some((_, entry)) => Entry {
                key: entry.key.clone(),
                ticket: entry.ticket.take_if(|_| with_ticket),
                terms: entry.terms.clone(),
            },
            None => Entry::default(),
        }
    }

    /// Keeps the parts of `news` that are there.
    pub(super) fn update(&self, server: Hash, news: Entry) {
        let table = &mut *lock(&self.0);
        table.uses += 1;
        let (used, entry) = table.entries.entry(server).or_default();
        *used = table.uses;
        entry.key = news.key.or(entry.key.take());
        entry.ticket = news.ticket.or(entry.ticket.take());
        entry.terms = news.terms;
        if table.entries.len() > table.capacity {
            let oldest = table.entries.values().map(|(used, _)| *used).min();
            table.entries.retain(|_, (used, _)| Some(*used) != oldest);
        }
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self::new(256)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("servers", &lock(&self.0).entries.len())
            .finish()
    }
}
