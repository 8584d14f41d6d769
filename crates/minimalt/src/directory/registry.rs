//! What a directory knows: at most one record for each name in its configuration.
//!
//! Nothing that a peer sends adds an entry, so its memory is bounded by that configuration. A
//! registration needs no proof but the record's own signature, since it can only replace an older record.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    time::Duration,
};

use firstflight_record::{Id, Record};
use firstflight_session::{Clock, UnixTime};

use super::{Names, names::canonical};
use crate::{
    Refusal,
    exchange::{Carrier, Section},
    proto::TunnelId,
};

/// The most lookups upstream at a time, and the most requests that wait for each.
const MAX_FETCHES: usize = 64;
const MAX_WAITERS: usize = 256;
/// How long a failed lookup upstream is remembered.
const NEGATIVE_TTL: Duration = Duration::from_secs(5);

/// A request in a tunnel.
pub(crate) type Waiter = (TunnelId, u32);

#[derive(Debug, Default)]
pub(crate) struct Registry {
    entries: HashMap<String, Entry>,
    /// How many tasks take lookups upstream.
    fetchers: usize,
    /// The requests that wait for each lookup upstream, started or not.
    waiting: HashMap<String, Vec<Waiter>>,
    unstarted: VecDeque<(String, Id)>,
}

#[derive(Debug)]
struct Entry {
    id: Id,
    record: Option<Record>,
    /// Why upstream gave nothing, and until when it is not asked again.
    missing: Option<(Refusal, Duration)>,
}

impl Entry {
    fn current(&self, now: UnixTime) -> Option<Record> {
        self.record.clone().filter(|record| record.is_valid_at(now))
    }

    fn offer(&mut self, now: UnixTime, record: Record) -> Result<(), Refusal> {
        if record.id() != self.id {
            Err(Refusal::WrongIdentity)
        } else if Section::of(&record, Carrier::Tunnel).is_none() {
            Err(Refusal::BadRecord)
        } else if self
            .current(now)
            .is_some_and(|held| held != record && held.serial() >= record.serial())
        {
            Err(Refusal::OlderRecord)
        } else if !record.is_valid_at(now) {
            Err(Refusal::Expired)
        } else if record.addresses().is_empty() {
            Err(Refusal::NoAddress)
        } else {
            self.record = Some(record);
            Ok(())
        }
    }
}

impl Registry {
    /// Keeps the records of the names whose ids stay the same.
    pub(crate) fn set_names(&mut self, names: &Names) {
        let mut old = mem::take(&mut self.entries);
        self.entries.extend(names.iter().map(|(name, id)| {
            let kept = old.remove(name).filter(|entry| entry.id == id);
            (
                name.to_owned(),
                kept.unwrap_or(Entry {
                    id,
                    record: None,
                    missing: None,
                }),
            )
        }));
    }

    pub(super) fn add_fetcher(&mut self) {
        self.fetchers += 1;
    }

    /// Returns the names that nobody is left to look up.
    pub(super) fn remove_fetcher(&mut self) -> VecDeque<(String, Id)> {
        self.fetchers -= 1;
        match self.fetchers {
            0 => mem::take(&mut self.unstarted),
            _ => VecDeque::new(),
        }
    }

    /// The answer, or `None` if `waiter` will get it from [`Self::fetched`].
    pub(crate) fn look_up(
        &mut self,
        clock: &dyn Clock,
        name: &str,
        waiter: Waiter,
    ) -> Option<Result<Record, Refusal>> {
        let name = canonical(name);
        let Some(entry) = self.entries.get(&name) else {
            return Some(Err(Refusal::UnknownName));
        };
        let refusal = match (
            entry.current(clock.wall()),
            entry.missing,
            self.waiting.get(&name).map(Vec::len),
        ) {
            (Some(record), ..) => return Some(Ok(record)),
            _ if self.fetchers == 0 => Refusal::NotRegistered,
            (_, Some((refusal, until)), _) if clock.monotonic() < until => refusal,
            (.., Some(MAX_WAITERS..)) => Refusal::Busy,
            (.., None) if self.waiting.len() >= MAX_FETCHES => Refusal::Busy,
            (.., waiters) => {
                if waiters.is_none() {
                    self.unstarted.push_back((name.clone(), entry.id));
                }
                self.waiting.entry(name).or_default().push(waiter);
                return None;
            }
        };
        Some(Err(refusal))
    }

    pub(crate) fn holds(&self, name: &str, bytes: &[u8]) -> bool {
        let held = self
            .entries
            .get(&canonical(name))
            .and_then(|entry| entry.record.as_ref());
        held.is_some_and(|record| record.as_bytes() == bytes)
    }

    pub(crate) fn register(
        &mut self,
        now: UnixTime,
        name: &str,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let entry = self
            .entries
            .get_mut(&canonical(name))
            .ok_or(Refusal::UnknownName)?;
        let record = match entry.record.clone().filter(|held| held.as_bytes() == bytes) {
            Some(held) => held,
            None => Record::inspect(bytes).map_err(|_| Refusal::BadRecord)?,
        };
        entry.offer(now, record)
    }

    #[cfg(test)]
    pub(crate) fn entries(&self) -> usize {
        self.entries.len() + self.waiting.len()
    }

    pub(crate) fn has_fetch(&self) -> bool {
        !self.unstarted.is_empty()
    }

    /// A name to look up upstream, and the id that its record must have.
    pub(super) fn poll_fetch(&mut self) -> Option<(String, Id)> {
        self.unstarted.pop_front()
    }

    /// Takes what upstream found, or `None` if it failed. Its records pass the same checks as any.
    pub(super) fn fetched(
        &mut self,
        clock: &dyn Clock,
        name: &str,
        records: Option<Vec<Record>>,
    ) -> (Vec<Waiter>, Result<Record, Refusal>) {
        let waiters = self.waiting.remove(name).unwrap_or_default();
        let Some(entry) = self.entries.get_mut(name) else {
            return (waiters, Err(Refusal::UnknownName));
        };
        let refusal = if records.is_some() {
            Refusal::NotRegistered
        } else {
            Refusal::Upstream
        };
        for record in records.into_iter().flatten() {
            _ = entry.offer(clock.wall(), record);
        }
        entry.missing = Some((refusal, clock.monotonic() + NEGATIVE_TTL));
        (waiters, entry.current(clock.wall()).ok_or(refusal))
    }
}
