//! Finds the largest datagram that a path carries, by probing, after RFC 8899.
//!
//! Data only ever travels at a size that has been acknowledged, and goes back to the base size when
//! that size stops arriving.

use std::time::{Duration, Instant};

use super::{BASE_MTU, MAX_MTU};

/// UDP payloads that fit, over IPv6: Ethernet, PPPoE, and a typical VPN.
const SIZES: [usize; 3] = [MAX_MTU, 1444, 1372];
const TRIES: usize = 2;
/// Rounds of loss, with no large packet acknowledged between them, that mean a black hole.
const BLACK_HOLE: u8 = 4;
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Mtu {
    current: u16,
    failed_probes: u8,
    suspicious_losses: u8,
    probing: bool,
    rest_until: Option<Instant>,
}

impl Mtu {
    pub(super) fn new() -> Self {
        Self {
            current: BASE_MTU as u16,
            failed_probes: 0,
            suspicious_losses: 0,
            probing: false,
            rest_until: None,
        }
    }

    pub(super) fn current(&self) -> usize {
        self.current.into()
    }

    /// The size of the probe that is due, if one is.
    pub(super) fn probe(&self, now: Instant) -> Option<usize> {
        if self.probing || self.rest_until.is_some_and(|until| now < until) {
            return None;
        }
        self.candidate()
    }

    fn candidate(&self) -> Option<usize> {
        let size = *SIZES.get(usize::from(self.failed_probes) / TRIES)?;
        (size > self.current()).then_some(size)
    }

    pub(super) fn on_probe_sent(&mut self) {
        self.probing = true;
    }

    pub(super) fn on_probe_acknowledged(&mut self, now: Instant, size: u16) {
        self.current = size;
        self.probing = false;
        self.rest(now);
    }

    pub(super) fn on_probe_lost(&mut self, now: Instant) {
        self.probing = false;
        self.failed_probes += 1;
        if self.candidate().is_none() {
            self.rest(now);
        }
    }

    pub(super) fn on_large_acknowledged(&mut self) {
        self.suspicious_losses = 0;
    }

    pub(super) fn on_large_lost(&mut self) {
        self.suspicious_losses += 1;
        if self.suspicious_losses >= BLACK_HOLE {
            *self = Self {
                probing: self.probing,
                ..Self::new()
            };
        }
    }

    fn rest(&mut self, now: Instant) {
        self.failed_probes = 0;
        self.rest_until = Some(now + SEARCH_INTERVAL);
    }
}
