//! Counts what each host has of a limited number of places, so that none can take them all.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::{Arc, Mutex},
};

use crate::task::lock;

/// An IPv4 address or an IPv6 /64, which one machine often has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Host(IpAddr);

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !0 << 64).into(),
            address => address,
        })
    }
}

#[derive(Debug)]
pub(super) struct Places {
    /// A host that has fewer places than this may go on up to `limit`.
    few: usize,
    limit: usize,
    /// The limit for the other hosts.
    common: usize,
    taken: Arc<Mutex<Taken>>,
}

#[derive(Debug, Default)]
struct Taken {
    total: usize,
    /// It has no entry of zero, so it is no larger than the number of places taken.
    by_host: HashMap<Host, usize>,
}

/// Given back on drop.
pub(super) struct Place(Arc<Mutex<Taken>>, Host);

impl Places {
    /// The last eighth of the places is kept for hosts that have under a sixty-fourth of them.
    pub(super) fn new(limit: usize) -> Self {
        Self {
            few: limit.div_ceil(64),
            limit,
            common: limit - limit / 8,
            taken: Arc::default(),
        }
    }

    /// Any number of hosts can have `count` places.
    pub(super) fn for_each_host(count: usize) -> Self {
        Self {
            few: count,
            limit: usize::MAX,
            common: 0,
            taken: Arc::default(),
        }
    }

    pub(super) fn take(&self, host: Host) -> Option<Place> {
        let mut taken = lock(&self.taken);
        let own = taken.by_host.get(&host).copied().unwrap_or(0);
        let limit = match own < self.few {
            true => self.limit,
            false => self.common,
        };
        (taken.total < limit).then(|| {
            taken.total += 1;
            taken.by_host.insert(host, own + 1);
            Place(self.taken.clone(), host)
        })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut taken = lock(&self.0);
        taken.total -= 1;
        if let Some(own @ 2..) = taken.by_host.remove(&self.1) {
            taken.by_host.insert(self.1, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_leaves_an_eighth_to_the_others() {
        let places = Places::new(4096);
        let fill = |address: &str| {
            let host = Host::from(address.parse::<IpAddr>().unwrap());
            std::iter::from_fn(|| places.take(host)).collect::<Vec<_>>()
        };
        let held = ["1::1", "1::2", "192.0.2.1", "::ffff:192.0.2.1"].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [3584, 0, 64, 0]);
        drop(held);
        let taken = lock(&places.taken);
        assert_eq!((taken.total, taken.by_host.len()), (0, 0));
    }
}
