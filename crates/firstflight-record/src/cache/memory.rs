//! The cache's entries in memory. When it is full, the one used least recently goes.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use crate::Record;

#[derive(Default)]
pub(super) struct Memory {
    entries: HashMap<SocketAddr, (u64, Record)>,
    /// Each entry's address, under the tick of its last use.
    by_use: BTreeMap<u64, SocketAddr>,
    tick: u64,
}

impl Memory {
    pub(super) fn get(&mut self, address: SocketAddr) -> Option<Record> {
        let (used, record) = self.entries.get_mut(&address)?;
        if *used != self.tick {
            self.tick += 1;
            self.by_use.remove(used);
            self.by_use.insert(self.tick, address);
            *used = self.tick;
        }
        Some(record.clone())
    }

    pub(super) fn put(&mut self, address: SocketAddr, record: Record, capacity: usize) {
        self.remove(address);
        self.tick += 1;
        self.entries.insert(address, (self.tick, record));
        self.by_use.insert(self.tick, address);
        while self.entries.len() > capacity
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.entries.remove(&oldest);
        }
    }

    pub(super) fn remove(&mut self, address: SocketAddr) {
        if let Some((used, _)) = self.entries.remove(&address) {
            self.by_use.remove(&used);
        }
    }
}
