//! Keeps a node supplied with keys, and its record in step with them.
//!
//! A key is live before any record names it, and is erased once its records have expired.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bloom_kem::Params;
use firstflight_record::{Record, RecordError};
use firstflight_session::Version;

use super::{ServerConfig, key::Key};
use crate::{Priority, VERSION, Workers, lock, section::Section};

/// How often ages are checked.
const TICK: Duration = Duration::from_secs(2);
/// A record starts this far in the past, for clients whose clocks are slow.
const BACKDATING: Duration = Duration::from_secs(3600);

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl ServerConfig {
    /// Makes, replaces and erases keys, and issues their records, until [`close`](Self::close).
    ///
    /// Spawn it once. Dropping it abandons the key that is being made.
    pub async fn maintain(self: Arc<Self>, workers: Arc<dyn Workers>) {
        let cancel = CancelOnDrop(Arc::default());
        let mut making = None;
        while !lock(&self.vault).is_closed {
            if let Some(params) = self.tend()
                && making.is_none()
            {
                // Until there is a key, every new client waits for it.
                let is_urgent = lock(&self.vault).keys.is_empty() && self.keys.starts_quickly();
                let priority = if is_urgent {
                    Priority::Foreground
                } else {
                    Priority::Background
                };
                let (config, cancel) = (self.clone(), cancel.0.clone());
                making = Some(Box::pin(
                    workers.run(priority, move || config.add_key(params, &cancel)),
                ));
            }
            tokio::select! {
                biased;
                _ = async { making.as_mut()?.await }, if making.is_some() => making = None,
                () = self.attention.notified() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    /// One round of [`maintain`](Self::maintain) on the calling thread, for programs without tokio.
    /// It blocks while it makes a key.
    pub fn maintain_now(&self) {
        if let Some(params) = self.tend() {
            self.add_key(params, &AtomicBool::new(false));
        }
    }

    /// Puts another handshake's section in the record, and issues the record again if that changes it.
    pub fn set_section(&self, kind: Version, section: Vec<u8>) {
        let previous = lock(&self.sections).insert(kind, section.clone());
        if previous != Some(section) {
            self.issue_record();
        }
    }

    /// Checks that the settings fit in a record. If they do not, the node will never have one.
    pub fn check_record(&self) -> Result<(), RecordError> {
        let blank = vec![0; Section::max_len(self.keys.params, self.post_quantum)];
        let own = Some(&blank).filter(|_| self.early_data);
        self.sign_record(0, self.keys.lifetime, &lock(&self.sections), own)
            .map(drop)
    }

    /// Called after each puncture.
    pub(super) fn check_fill(&self) {
        let now = self.env.clock.monotonic();
        if lock(&self.vault)
            .keys
            .last()
            .is_some_and(|key| key.usage(now).is_filling())
        {
            self.attention.notify_one();
        }
    }

    /// Erases what has expired, renews a stale record, and says which key to make next.
    fn tend(&self) -> Option<Params> {
        let mut vault = lock(&self.vault);
        let now = self.env.clock.monotonic();
        vault.ledger.expire(now);
        vault.tickets.expire(now);

        let usages: Vec<_> = vault.keys.iter().map(|key| key.usage(now)).collect();
        super::telemetry::keys(&usages);
        let next = self
            .keys
            .successor(usages.last())
            .filter(|_| self.early_data);
        let mut survivors = self.keys.survivors(&usages, next).into_iter();
        let retired: Vec<_> = vault
            .keys
            .extract_if(.., |_| survivors.next() == Some(false))
            .collect();
        let is_stale = vault.record.as_ref().is_none_or(|(record, _)| {
            let wall = self.env.clock.wall();
            let ends_soon =
                !self.early_data && record.not_after().since(wall) < self.keys.lifetime / 2;
            *record.chain() != self.credential.chain()
                || !record.is_valid_at(wall)
                || (ends_soon
                    && record
                        .chain()
                        .delegation()
                        .is_none_or(|d| d.not_after() > record.not_after()))
        });
        drop(vault);

        retired.iter().for_each(|key| key.kem.erase());
        if is_stale {
            self.issue_record();
        }
        next
    }

    fn add_key(&self, params: Params, cancel: &AtomicBool) {
        let Some(key) = Key::generate(params, self.post_quantum, &self.env, cancel) else {
            return;
        };
        if !key.kem.is_locked() {
            let bytes = params.secret_key_bytes();
            tracing::warn!(
                bytes,
                "the new key can be swapped to disk; raise `ulimit -l` to prevent that"
            );
        }
        let mut vault = lock(&self.vault);
        if !vault.is_closed {
            tracing::debug!(capacity = params.capacity(), "a new key is live");
            vault.keys.push(Arc::new(key));
            drop(vault);
            self.issue_record();
        }
    }

    /// Does nothing while the first key is still being made.
    fn issue_record(&self) {
        let sections = lock(&self.sections);
        let key = lock(&self.vault).keys.last().cloned();
        if self.early_data && key.is_none() {
            return;
        }
        let now = self.env.clock.wall();
        let age = key.as_ref().map_or(Duration::ZERO, |key| {
            self.env.clock.monotonic().saturating_sub(key.made)
        });
        let serial = Record::next_serial(
            self.records.borrow().as_ref().map_or(0, Record::serial),
            now,
        );
        let own = key.as_ref().map(|key| &key.section);
        let lifetime = self.keys.lifetime.saturating_sub(age);
        match self.sign_record(serial, lifetime, &sections, own) {
            Ok(record) => {
                lock(&self.vault).record = Some((record.clone(), key.map(|key| key.id)));
                self.records.send_replace(Some(record));
            }
            Err(error) => {
                tracing::error!(%error, "cannot issue a record");
                lock(&self.vault).record = None;
            }
        }
    }

    fn sign_record(
        &self,
        serial: u64,
        lifetime: Duration,
        sections: &BTreeMap<Version, Vec<u8>>,
        own: Option<&Vec<u8>>,
    ) -> Result<Record, RecordError> {
        let now = self.env.clock.wall();
        let mut builder = Record::builder(self.node, serial, now - BACKDATING, now + lifetime)
            .addresses(self.addresses.iter().copied())
            .alpns(&self.alpns)
            .limits(self.limits);
        for (&kind, section) in sections.iter().chain(own.map(|own| (&VERSION, own))) {
            builder = builder.section(kind, section.clone());
        }
        builder.sign(&self.credential)
    }
}
