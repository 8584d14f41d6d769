//! Spreads a congestion window over a round trip, as RFC 9002, section 7.7, describes.

use std::time::{Duration, Instant};

use super::BASE_MTU;

/// Timers tick once a millisecond, so this much sending time may go in one burst.
const BURST_SECONDS: f64 = 0.002;
const MIN_BURST: f64 = 10.0 * BASE_MTU as f64;
const MAX_BURST: f64 = 256.0 * BASE_MTU as f64;

/// A token bucket, in bytes.
#[derive(Debug)]
pub(super) struct Pacer {
    tokens: f64,
    filled_at: Instant,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            tokens: MIN_BURST,
            filled_at: now,
        }
    }

    /// When `bytes` may be sent, or `None` if that is now. `rate` gives bytes a second.
    pub(super) fn delay(
        &mut self,
        now: Instant,
        bytes: usize,
        rate: impl FnOnce() -> f64,
    ) -> Option<Instant> {
        let bytes = bytes as f64;
        if self.tokens >= bytes && now == self.filled_at {
            return None;
        }
        let rate = rate();
        let burst = (rate * BURST_SECONDS).clamp(MIN_BURST, MAX_BURST);
        self.tokens = (self.tokens + rate * (now - self.filled_at).as_secs_f64()).min(burst);
        self.filled_at = now;
        let wait = (bytes - self.tokens) / rate;
        (wait > 0.0).then(|| now + Duration::from_secs_f64(wait) + Duration::from_micros(1))
    }

    pub(super) fn on_sent(&mut self, bytes: usize) {
        self.tokens = (self.tokens - bytes as f64).max(0.0);
    }
}
