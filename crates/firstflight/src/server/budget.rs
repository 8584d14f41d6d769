//! The memory for requests and replies, shared so that no host can keep it from the others.
//!
//! Any host may use all that is free. When none is, a host takes from the one that holds the most,
//! for as long as that one holds more. What is taken is that host's oldest transfer, which is cut off.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use tokio::sync::SetOnce;

use super::hosts::Host;
use crate::task::lock;

/// Memory is counted in pieces of this size. The first of each message is free, so a small one is
/// never refused and takes no lock. quinn's limit on streams bounds those.
const PIECE: usize = 16 << 10;

pub(super) struct Budget(Mutex<Accounts>);

struct Accounts {
    free: usize,
    /// No account is empty, so the budget bounds their number.
    by_host: BTreeMap<Option<Host>, Account>,
    leases: u64,
}

#[derive(Default)]
struct Account {
    pieces: usize,
    /// Oldest first.
    leases: BTreeMap<u64, Entry>,
}

struct Entry {
    pieces: usize,
    is_pinned: bool,
    revoked: Arc<SetOnce<()>>,
}

/// The memory of one request and then of its reply, given back on drop.
pub(super) struct Lease<'a> {
    budget: &'a Budget,
    host: Option<Host>,
    pieces: usize,
    /// It has a number once it holds anything.
    entry: Option<(u64, Arc<SetOnce<()>>)>,
}

impl Budget {
    pub(super) fn new(bytes: usize) -> Self {
        Self(Mutex::new(Accounts {
            free: bytes / PIECE,
            by_host: BTreeMap::new(),
            leases: 0,
        }))
    }

    /// A lease of nothing yet.
    pub(super) fn lease(&self) -> Lease<'_> {
        Lease {
            budget: self,
            host: None,
            pieces: 0,
            entry: None,
        }
    }
}

impl Accounts {
    /// Frees a transfer of the host that holds the most, if that is over `share`.
    fn revoke_above(&mut self, share: usize) -> Option<()> {
        let (_, host, number) = self
            .by_host
            .iter()
            .filter(|(_, account)| account.pieces > share)
            .filter_map(|(&host, account)| {
                let (&number, _) = account.leases.iter().find(|(_, entry)| !entry.is_pinned)?;
                Some((account.pieces, host, number))
            })
            .max()?;
        self.remove(host, number)?.revoked.set(()).ok()
    }

    fn remove(&mut self, host: Option<Host>, number: u64) -> Option<Entry> {
        let account = self.by_host.get_mut(&host)?;
        let entry = account.leases.remove(&number)?;
        account.pieces -= entry.pieces;
        self.free += entry.pieces;
        if account.leases.is_empty() {
            self.by_host.remove(&host);
        }
        Some(entry)
    }
}

impl Lease<'_> {
    /// Grows to cover a message of `len` bytes from or to `address`, if there is room.
    pub(super) fn cover(
        &mut self,
        len: usize,
        address: impl FnOnce() -> Option<IpAddr>,
    ) -> Option<()> {
        let more = (len.saturating_sub(1) / PIECE).saturating_sub(self.pieces);
        if more == 0 {
            return Some(());
        }
        if self.entry.is_none() {
            self.host = address().map(Host::from);
        }
        let mut accounts = lock(&self.budget.0);
        if self.is_revoked() {
            return None;
        }
        let held = accounts.by_host.get(&self.host).map_or(0, |own| own.pieces);
        while accounts.free < more {
            accounts.revoke_above(held + more)?;
        }
        accounts.free -= more;
        accounts.leases += 1;
        self.pieces += more;
        let (number, revoked) = self
            .entry
            .get_or_insert_with(|| (accounts.leases, Arc::default()));
        let entry = Entry {
            pieces: self.pieces,
            is_pinned: false,
            revoked: revoked.clone(),
        };
        let account = accounts.by_host.entry(self.host).or_default();
        account.pieces += more;
        account.leases.insert(*number, entry);
        Some(())
    }

    /// While a handler has the request, nothing could free it. `None` if it is revoked already.
    pub(super) fn set_pinned(&self, is_pinned: bool) -> Option<()> {
        if let Some((number, _)) = &self.entry {
            let mut accounts = lock(&self.budget.0);
            let account = accounts.by_host.get_mut(&self.host)?;
            account.leases.get_mut(number)?.is_pinned = is_pinned;
        }
        Some(())
    }

    /// Runs `transfer` to its end, unless the memory goes to another host first.
    pub(super) async fn unless_revoked<T>(&self, transfer: impl Future<Output = T>) -> Option<T> {
        let Some((_, revoked)) = &self.entry else {
            return Some(transfer.await);
        };
        tokio::select! {
            biased;
            _ = revoked.wait() => None,
            output = transfer => Some(output),
        }
    }

    fn is_revoked(&self) -> bool {
        self.entry
            .as_ref()
            .is_some_and(|(_, revoked)| revoked.initialized())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some((number, _)) = self.entry {
            lock(&self.budget.0).remove(self.host, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take<'a>(budget: &'a Budget, host: &str, pieces: usize) -> Option<Lease<'a>> {
        let mut lease = budget.lease();
        lease.cover((pieces + 1) * PIECE, || host.parse().ok())?;
        Some(lease)
    }

    #[test]
    fn a_host_takes_from_a_larger_one_until_they_are_level() {
        let budget = Budget::new(4 * PIECE);
        let first = ["1::1", "1::2", "1::3", "1::4"].map(|host| take(&budget, host, 1).unwrap());
        assert!(take(&budget, "1::5", 1).is_none());
        first[0].set_pinned(true).unwrap();
        let second = [(); 3].map(|()| take(&budget, "2::1", 1));
        assert_eq!(second.each_ref().map(Option::is_some), [true, true, false]);
        assert_eq!(
            first.each_ref().map(Lease::is_revoked),
            [false, true, true, false]
        );
        drop((first, second));
        let accounts = lock(&budget.0);
        assert_eq!((accounts.free, accounts.by_host.len()), (4, 0));
    }
}
