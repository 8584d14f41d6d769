//! Decides how much work a hello may cost. It does no I/O, and its tables are bounded.
//!
//! A flood degrades first contact to an ordinary handshake, and does no other harm.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use firstflight_session::Table;

/// The most source prefixes whose rates are tracked. The overall rate bounds the rest.
const MAX_PREFIXES: usize = 4096;

/// The limits on first contacts. A *prefix* is an IPv4 /24 or an IPv6 /48.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admission {
    /// How many offers may wait for each worker thread before more are declined. One prefix gets half.
    pub backlog_per_thread: usize,
    /// How many offers and withdrawals a second may puncture a key without a Retry first, from all
    /// unvalidated addresses together. A second's worth may come at once.
    pub unvalidated_rate: u32,
    /// The same, from each prefix.
    pub unvalidated_rate_per_prefix: u32,
}

impl Default for Admission {
    fn default() -> Self {
        Self {
            backlog_per_thread: 32,
            unvalidated_rate: 1000,
            unvalidated_rate_per_prefix: 500,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Prefix(IpAddr);

impl Prefix {
    pub(super) const UNKNOWN: Self = Self(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
}

impl From<IpAddr> for Prefix {
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() & !0 << 8).into(),
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !0 << 80).into(),
        })
    }
}

/// A rate limit, kept as the time at which its allowance will be whole again.
#[derive(Clone, Copy, Default)]
struct Allowance(Duration);

impl Allowance {
    fn after_one(self, rate: u32, now: Duration) -> Option<Self> {
        const BURST: Duration = Duration::from_secs(1);
        let whole_at = self.0.max(now) + BURST.checked_div(rate)?;
        (whole_at <= now + BURST).then_some(Self(whole_at))
    }
}

pub(super) struct Doorman {
    limits: Admission,
    backlog: usize,
    overall: Allowance,
    by_prefix: Table<Prefix, Allowance>,
    /// The offers in the pool. It has no entry of zero, so `backlog` bounds it.
    opening: HashMap<Prefix, usize>,
    depth: usize,
}

impl Doorman {
    pub(super) fn new(limits: Admission, threads: usize) -> Self {
        Self {
            limits,
            backlog: limits.backlog_per_thread.saturating_mul(threads),
            overall: Allowance::default(),
            by_prefix: Table::new(MAX_PREFIXES),
            opening: HashMap::new(),
            depth: 0,
        }
    }

    /// Whether a hello that may be spoofed can puncture a key.
    pub(super) fn trusts_unvalidated(&mut self, prefix: Prefix, now: Duration) -> bool {
        let own = self.by_prefix.get(&prefix).copied().unwrap_or_default();
        let own = own.after_one(self.limits.unvalidated_rate_per_prefix, now);
        let Some((own, overall)) =
            own.zip(self.overall.after_one(self.limits.unvalidated_rate, now))
        else {
            return false;
        };
        self.by_prefix.insert(prefix, own);
        self.overall = overall;
        true
    }

    /// Takes a place in the pool, and says how many were taken before.
    pub(super) fn enter(&mut self, prefix: Prefix) -> Option<usize> {
        let own = self.opening.get(&prefix).copied().unwrap_or(0);
        if self.depth >= self.backlog || own >= self.backlog.div_ceil(2) {
            return None;
        }
        self.opening.insert(prefix, own + 1);
        self.depth += 1;
        super::telemetry::pool_depth(self.depth);
        Some(self.depth - 1)
    }

    pub(super) fn leave(&mut self, prefix: Prefix) {
        self.depth -= 1;
        super::telemetry::pool_depth(self.depth);
        if let Some(own @ 2..) = self.opening.remove(&prefix) {
            self.opening.insert(prefix, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(address: &str) -> Prefix {
        address.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn neighbours_share_a_prefix() {
        assert_eq!(prefix("192.0.2.1"), prefix("::ffff:192.0.2.200"));
        assert_ne!(prefix("192.0.2.1"), prefix("192.0.3.1"));
        assert_eq!(prefix("2001:db8:1::1"), prefix("2001:db8:1:ffff::1"));
        assert_ne!(prefix("2001:db8:1::1"), prefix("2001:db8:2::1"));
    }

    #[test]
    fn one_prefix_cannot_use_up_the_overall_rate() {
        let mut doorman = Doorman::new(Admission::default(), 1);
        let mut trusted = |address, now| {
            (0..2000)
                .filter(|_| doorman.trusts_unvalidated(prefix(address), now))
                .count()
        };
        let start = Duration::from_secs(5);
        assert_eq!(
            ["192.0.2.1", "192.0.3.1", "192.0.4.1"].map(|address| trusted(address, start)),
            [500, 500, 0]
        );
        assert_eq!(
            trusted("192.0.4.1", start + Duration::from_millis(100)),
            100
        );
    }

    #[test]
    fn one_prefix_cannot_fill_the_pool() {
        let mut doorman = Doorman::new(Admission::default(), 2);
        let mut entered = |address| {
            (0..100)
                .filter_map(|_| doorman.enter(prefix(address)))
                .count()
        };
        assert_eq!(
            ["192.0.2.1", "192.0.3.1", "192.0.4.1"].map(&mut entered),
            [32, 32, 0]
        );
        (0..32).for_each(|_| doorman.leave(prefix("192.0.2.1")));
        assert_eq!(
            (doorman.opening.len(), doorman.enter(prefix("192.0.4.1"))),
            (1, Some(32))
        );
    }
}
