//! A bounded filter that lets each hello's early data through once (RFC 8446, section 8.2).
//!
//! A hello passes only if its time is near the server's, so only recent hellos are kept. Whenever
//! the filter cannot be sure, it refuses: when it is full, and for hellos that an earlier process
//! may have seen.

use std::collections::BTreeSet;

use firstflight_session::UnixTime;
use firstflight_session::kdf::Hash;

/// How far a client's clock may be from the server's, in seconds.
pub(super) const WINDOW: u64 = 10;

pub(super) struct ReplayFilter {
    capacity: usize,
    /// Every hello that passed with this time or a later one is in `seen`. It never goes back.
    floor: u64,
    seen: BTreeSet<(u64, Hash)>,
}

impl ReplayFilter {
    pub(super) fn new(capacity: usize, now: UnixTime) -> Self {
        Self {
            capacity,
            floor: now.as_secs().saturating_add(WINDOW + 1),
            seen: BTreeSet::new(),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether the hello with this hash and time is certainly new.
    pub(super) fn admit(&mut self, hello: Hash, time: UnixTime, now: UnixTime) -> bool {
        let (time, now) = (time.as_secs(), now.as_secs());
        self.floor = self.floor.max(now.saturating_sub(WINDOW));
        while self
            .seen
            .first()
            .is_some_and(|(time, _)| *time < self.floor)
        {
            self.seen.pop_first();
        }
        (self.floor..=now.saturating_add(WINDOW)).contains(&time)
            && self.seen.len() < self.capacity
            && self.seen.insert((time, hello))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(filter: &mut ReplayFilter, hello: u8, time: u64, now: u64) -> bool {
        filter.admit(
            [hello; 32],
            UnixTime::from_secs(time),
            UnixTime::from_secs(now),
        )
    }

    #[test]
    fn a_hello_passes_once_however_the_clock_moves() {
        let mut filter = ReplayFilter::new(8, UnixTime::from_secs(0));
        assert!(admit(&mut filter, 1, 100, 90));
        for now in (80..130).chain([100]) {
            assert!(!admit(&mut filter, 1, 100, now), "at {now}");
        }
    }

    #[test]
    fn a_restart_reopens_nothing() {
        assert!(admit(
            &mut ReplayFilter::new(8, UnixTime::from_secs(0)),
            1,
            110,
            100
        ));
        let mut restarted = ReplayFilter::new(8, UnixTime::from_secs(100));
        assert!(!admit(&mut restarted, 1, 110, 105));
        assert!(admit(&mut restarted, 2, 111, 105));
    }

    #[test]
    fn a_full_filter_refuses_until_its_entries_age() {
        let mut filter = ReplayFilter::new(2, UnixTime::from_secs(0));
        let admitted = [1, 2, 3].map(|hello| admit(&mut filter, hello, 100, 100));
        assert_eq!(admitted, [true, true, false]);
        assert!(admit(&mut filter, 4, 111, 111));
        assert_eq!(filter.seen.len(), 1);
    }
}
