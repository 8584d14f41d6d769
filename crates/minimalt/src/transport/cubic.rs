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
    /// The seconds of sending since the plateau, or until it if negative.
    t: f64,
    counted_at: Option<Instant>,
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
            t: 0.0,
            counted_at: None,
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
        if self.in_slow_start() {
            self.window += bytes;
            return;
        }
        // A longer silence is a pause in sending, which must not move the curve on (section 5.8).
        let elapsed = now - self.counted_at.replace(now).unwrap_or(now);
        self.t += elapsed.min(2 * rtt).as_secs_f64();
        let alpha = if self.reno < self.plateau { ALPHA } else { 1.0 };
        self.reno += alpha * mtu * bytes / self.window;

        let t = self.t + rtt.as_secs_f64();
        let target = (C * t.powi(3) * mtu + self.plateau).clamp(self.window, 1.5 * self.window);
        let step = (target - self.window) * (bytes / self.window).min(1.0);
        self.window = (self.window + step).max(self.reno);
    }

    pub(super) fn on_loss(&mut self, now: Instant, sent: Instant, mtu: usize) {
        if self.predates_reduction(sent) {
            return;
        }
        let mtu = mtu as f64;
        (self.reduced_at, self.counted_at) = (Some(now), Some(now));
        // A window that shrinks from one loss to the next makes way for a newcomer.
        self.plateau = match self.window < self.plateau {
            true => self.window * (1.0 + BETA) / 2.0,
            false => self.window,
        };
        self.window = (self.window * BETA).max(2.0 * mtu);
        self.threshold = self.window;
        self.reno = self.window;
        self.t = -((self.plateau - self.window).max(0.0) / mtu / C).cbrt();
    }

    /// Starts again from the smallest window, after a long time in which nothing got through.
    pub(super) fn collapse(&mut self, mtu: usize) {
        self.window = 2.0 * mtu as f64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_in_sending_does_not_grow_the_window() {
        let (start, rtt) = (Instant::now(), Duration::from_millis(100));
        let window_after = |pause| {
            let mut cubic = Cubic::new();
            cubic.on_acknowledged(start, 1_000_000, rtt, BASE_MTU);
            cubic.on_loss(start, start, BASE_MTU);
            for round in 1..=5 {
                cubic.on_acknowledged(start + pause + round * rtt, cubic.window(), rtt, BASE_MTU);
            }
            cubic.window() as f64
        };
        let (steady, paused) = (window_after(Duration::ZERO), window_after(600 * rtt));
        assert!(
            steady > 750_000.0 && paused < 1.05 * steady,
            "{steady} and {paused}"
        );
    }
}
