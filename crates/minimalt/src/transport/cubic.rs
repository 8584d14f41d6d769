//! The CUBIC congestion window of RFC 9438, one for all the connections of a tunnel.

use std::time::{Duration, Instant};

use super::BASE_MTU;

const BETA: f64 = 0.7;
const C: f64 = 0.4;
/// The growth for each round trip, in packets, that matches Reno's average rate.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

/// All sizes are in bytes.
#[derive(Debug)]
pub(super) struct Cubic {
    window: f64,
    threshold: f64,
    /// The window that the cubic curve levels out at.
    plateau: f64,
    /// The seconds from the last reduction to the plateau.
    k: f64,
    /// The window that Reno would have.
    reno: f64,
    reduced_at: Option<Instant>,
}

impl Cubic {
    pub(super) fn new() -> Self {
        Self {
            window: 10.0 * BASE_MTU as f64,
            threshold: f64::INFINITY,
            plateau: 0.0,
            k: 0.0,
            reno: 0.0,
            reduced_at: None,
        }
    }

    pub(super) fn window(&self) -> usize {
        self.window as usize
    }

    pub(super) fn in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    /// Whether a packet was sent before the last reduction, and so says nothing new.
    pub(super) fn predates_reduction(&self, sent: Instant) -> bool {
        self.reduced_at.is_some_and(|reduced| sent <= reduced)
    }

    pub(super) fn on_acknowledged(
        &mut self,
        now: Instant,
        bytes: usize,
        rtt: Duration,
        mtu: usize,
    ) {
        let (bytes, mtu) = (bytes as f64, mtu as f64);
        let Some(reduced_at) = self.reduced_at.filter(|_| !self.in_slow_start()) else {
            self.window += bytes;
            return;
        };
        let alpha = if self.reno < self.plateau { ALPHA } else { 1.0 };
        self.reno += alpha * mtu * bytes / self.window;

        let t = (now - reduced_at + rtt).as_secs_f64() - self.k;
        let target = (C * t.powi(3) * mtu + self.plateau).clamp(self.window, 1.5 * self.window);
        let step = (target - self.window) * (bytes / self.window).min(1.0);
        self.window = (self.window + step).max(self.reno);
    }

    pub(super) fn on_loss(&mut self, now: Instant, sent: Instant, mtu: usize) {
        if self.predates_reduction(sent) {
            return;
        }
        let mtu = mtu as f64;
        self.reduced_at = Some(now);
        // A window that shrinks from one loss to the next makes way for a newcomer.
        self.plateau = match self.window < self.plateau {
            true => self.window * (1.0 + BETA) / 2.0,
            false => self.window,
        };
        self.window = (self.window * BETA).max(2.0 * mtu);
        self.threshold = self.window;
        self.reno = self.window;
        self.k = ((self.plateau - self.window).max(0.0) / mtu / C).cbrt();
    }

    /// Starts again from the smallest window, after a long time in which nothing got through.
    pub(super) fn collapse(&mut self, mtu: usize) {
        self.window = 2.0 * mtu as f64;
    }
}
