//! Tracks packets in flight, finds the lost ones and decides when more may be sent, after RFC 9002.
//!
//! A sequence number is used once. Numbers start at a random value and some are skipped at random,
//! so a peer that acknowledges packets without seeing them is caught.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use firstflight_session::Env;

use super::{
    BASE_MTU, body::Ack, cubic::Cubic, mtu::Mtu, outgoing::Outgoing, pacer::Pacer, rtt::Rtt,
    wrapping::expand,
};
use crate::error::Violation;

/// A packet is lost once one this many places later is acknowledged.
const REORDERING_THRESHOLD: u64 = 3;
/// Probe timeouts in a row that mean persistent congestion.
const PERSISTENT_CONGESTION: u8 = 3;
/// Backing off stops here, unless the path's own probe timeout is longer.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// The most packets that are tracked, whatever their size.
const MAX_IN_FLIGHT: usize = 1 << 14;

/// A packet that the peer must acknowledge.
#[derive(Debug)]
struct Sent {
    number: u64,
    at: Instant,
    data: Range<u64>,
    size: u16,
    mtu_probe: bool,
    acknowledged: bool,
}

#[derive(Debug)]
pub(super) struct Recovery {
    first: u64,
    next: u64,
    skipped: u64,
    next_skip: u64,
    largest_acknowledged: u64,
    /// In order of sending. The front is never acknowledged.
    sent: VecDeque<Sent>,
    in_flight: usize,
    loss_at: Option<Instant>,
    paced_until: Option<Instant>,
    /// When the probe timer was last started.
    armed_at: Instant,
    timeouts: u8,
    /// Packets that may be sent whatever the window says.
    probes: u8,
    /// Whether the network, and not the application, is what holds the sender back.
    saturated: bool,
    pub(super) lost_packets: u64,
    pub(super) rtt: Rtt,
    pub(super) cubic: Cubic,
    pub(super) mtu: Mtu,
    pacer: Pacer,
}

impl Recovery {
    pub(super) fn new(now: Instant, random: [u8; 4]) -> Self {
        let first = (1 << 32) + u64::from(u32::from_be_bytes(random));
        Self {
            first,
            next: first,
            skipped: 0,
            next_skip: first + 8 + first % 32,
            largest_acknowledged: 0,
            sent: VecDeque::new(),
            in_flight: 0,
            loss_at: None,
            paced_until: None,
            armed_at: now,
            timeouts: 0,
            probes: 0,
            saturated: false,
            lost_packets: 0,
            rtt: Rtt::new(),
            cubic: Cubic::new(),
            mtu: Mtu::new(),
            pacer: Pacer::new(now),
        }
    }

    pub(super) fn next_number(&mut self, env: &Env) -> u64 {
        if self.next == self.next_skip {
            // Skips thin out as a tunnel ages, because each costs the peer a prompt acknowledgment.
            let span = (self.next - self.first).clamp(64, 4096);
            let random = u64::from(u16::from_be_bytes(env.random_bytes()));
            self.skipped = self.next;
            self.next += 1;
            self.next_skip = self.next + span / 2 + random % span;
        }
        self.next += 1;
        self.next - 1
    }

    /// Whether the window and the pacer allow another packet of data.
    pub(super) fn admits(&mut self, now: Instant) -> bool {
        let (mtu, window) = (self.mtu.current(), self.cubic.window());
        self.paced_until = None;
        if self.in_flight + mtu / 2 <= window && self.sent.len() < MAX_IN_FLIGHT {
            let gain = if self.cubic.in_slow_start() {
                2.0
            } else {
                1.25
            };
            let rate = || gain * window as f64 / self.rtt.smoothed().as_secs_f64().max(1e-6);
            self.paced_until = self.pacer.delay(now, mtu, rate);
            if self.paced_until.is_none() {
                return true;
            }
        }
        self.saturated = true;
        false
    }

    pub(super) fn on_nothing_to_send(&mut self) {
        self.saturated = false;
        self.paced_until = None;
    }

    pub(super) fn has_probe(&self) -> bool {
        self.probes > 0
    }

    pub(super) fn on_sent(
        &mut self,
        now: Instant,
        number: u64,
        data: Range<u64>,
        size: usize,
        mtu_probe: bool,
    ) {
        self.probes = self.probes.saturating_sub(1);
        // Only a peer that asks for answers and acknowledges none can get past the limit.
        if self.sent.len() >= MAX_IN_FLIGHT && data.is_empty() && !mtu_probe {
            return;
        }
        self.armed_at = now;
        self.in_flight += size;
        self.pacer.on_sent(size);
        self.sent.push_back(Sent {
            number,
            at: now,
            data,
            size: size as u16,
            mtu_probe,
            acknowledged: false,
        });
    }

    /// Returns whether a packet was newly acknowledged.
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        ack: &Ack<'_>,
        outgoing: &mut Outgoing,
    ) -> Result<bool, Violation> {
        let largest = expand(ack.largest, self.next);
        let (mut progress, mut growth) = (false, 0);
        // Oldest first, so that the stream is mostly released in order.
        for run in ack.runs(largest) {
            if run.start < self.first || run.end > self.next || run.contains(&self.skipped) {
                return Err(Violation("it acknowledged a packet that was never sent"));
            }
            let from = self.sent.partition_point(|sent| sent.number < run.start);
            let covered = self
                .sent
                .range_mut(from..)
                .take_while(|sent| sent.number < run.end);
            for sent in covered.filter(|sent| !sent.acknowledged) {
                sent.acknowledged = true;
                progress = true;
                let size = usize::from(sent.size);
                self.in_flight -= size;
                outgoing.on_acknowledged(sent.data.clone());
                if sent.number == largest {
                    self.rtt.sample(now - sent.at, ack.delay);
                }
                if !self.cubic.predates_reduction(sent.at) {
                    growth += size;
                }
                if sent.mtu_probe {
                    self.mtu.on_probe_acknowledged(now, sent.size);
                } else if size > BASE_MTU {
                    self.mtu.on_large_acknowledged();
                }
            }
        }
        if self.saturated && growth > 0 {
            self.cubic
                .on_acknowledged(now, growth, self.rtt.smoothed(), self.mtu.current());
        }
        self.largest_acknowledged = self.largest_acknowledged.max(largest);
        let congested = self.detect_losses(now, outgoing);
        if progress {
            if congested && self.timeouts >= PERSISTENT_CONGESTION {
                self.cubic.collapse(self.mtu.current());
            }
            self.timeouts = 0;
            self.probes = 0;
        }
        Ok(progress)
    }

    /// Queues the data of lost packets again, and says whether a loss meant congestion.
    fn detect_losses(&mut self, now: Instant, outgoing: &mut Outgoing) -> bool {
        let delay = self.rtt.loss_delay();
        let (mut last_lost_at, mut large) = (None, false);
        self.loss_at = None;
        while let Some(sent) = self.sent.front() {
            if !sent.acknowledged {
                if sent.number > self.largest_acknowledged {
                    break;
                }
                if sent.number + REORDERING_THRESHOLD > self.largest_acknowledged
                    && now < sent.at + delay
                {
                    self.loss_at = Some(sent.at + delay);
                    break;
                }
                self.in_flight -= usize::from(sent.size);
                if sent.mtu_probe {
                    self.mtu.on_probe_lost(now);
                } else {
                    outgoing.on_lost(sent.data.clone());
                    self.lost_packets += 1;
                    last_lost_at = Some(sent.at);
                    large |= usize::from(sent.size) > BASE_MTU;
                }
            }
            self.sent.pop_front();
        }
        if large {
            self.mtu.on_large_lost();
        }
        if let Some(sent_at) = last_lost_at {
            self.cubic.on_loss(now, sent_at, self.mtu.current());
        }
        last_lost_at.is_some()
    }

    fn probe_at(&self) -> Option<Instant> {
        self.sent.front()?;
        let base = self.rtt.probe_timeout();
        let backed_off = base * (1 << self.timeouts.min(10));
        Some(self.armed_at + backed_off.min(MAX_BACKOFF.max(base)))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let timer = self.loss_at.or_else(|| self.probe_at());
        timer.into_iter().chain(self.paced_until).min()
    }

    pub(super) fn on_timeout(&mut self, now: Instant, outgoing: &mut Outgoing) {
        self.paced_until = None;
        if let Some(loss_at) = self.loss_at {
            if loss_at <= now {
                self.detect_losses(now, outgoing);
            }
        } else if self.probe_at().is_some_and(|at| at <= now) {
            self.timeouts = self.timeouts.saturating_add(1);
            self.armed_at = now;
            self.probes = 2;
            // Nothing can be delivered before the oldest bytes are, so the probes carry those.
            let waiting = self
                .sent
                .iter()
                .filter(|sent| !sent.acknowledged && !sent.data.is_empty());
            for sent in waiting.take(2) {
                outgoing.on_lost(sent.data.clone());
            }
        }
    }

    pub(super) fn has_flight(&self) -> bool {
        !self.sent.is_empty()
    }

    /// Queues everything in flight again, without taking that for congestion.
    pub(super) fn abandon_flight(&mut self, now: Instant, outgoing: &mut Outgoing) {
        for sent in self.sent.drain(..).filter(|sent| !sent.acknowledged) {
            outgoing.on_lost(sent.data);
        }
        self.in_flight = 0;
        self.loss_at = None;
        self.timeouts = 0;
        self.probes = 0;
        self.mtu = Mtu::new();
        self.cubic = Cubic::new();
        self.pacer = Pacer::new(now);
    }

    pub(super) fn shrink(&mut self) {
        self.sent.shrink_to_fit();
    }

    #[cfg(test)]
    pub(super) fn peek_number(&self) -> u64 {
        self.next
    }
}
