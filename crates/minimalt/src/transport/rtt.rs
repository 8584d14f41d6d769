//! The round-trip estimate of RFC 9002, section 5.

use std::time::Duration;

use super::MAX_ACK_DELAY;

const INITIAL: Duration = Duration::from_millis(100);
const GRANULARITY: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Rtt {
    latest: Duration,
    smoothed: Duration,
    variation: Duration,
    min: Option<Duration>,
}

impl Rtt {
    pub(super) fn new() -> Self {
        Self {
            latest: INITIAL,
            smoothed: INITIAL,
            variation: INITIAL / 2,
            min: None,
        }
    }

    pub(super) fn sample(&mut self, measured: Duration, ack_delay: Duration) {
        self.latest = measured;
        let Some(min) = self.min else {
            self.min = Some(measured);
            self.smoothed = measured;
            self.variation = measured / 2;
            return;
        };
        self.min = Some(min.min(measured));
        let adjusted = measured
            .checked_sub(ack_delay.min(MAX_ACK_DELAY))
            .filter(|adjusted| *adjusted >= min)
            .unwrap_or(measured);
        self.variation = (3 * self.variation + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
    }

    pub(super) fn is_measured(&self) -> bool {
        self.min.is_some()
    }

    pub(super) fn smoothed(&self) -> Duration {
        self.smoothed
    }

    /// How long after a later packet's acknowledgment an earlier one may still be on its way.
    pub(super) fn loss_delay(&self) -> Duration {
        (self.smoothed.max(self.latest) * 9 / 8).max(GRANULARITY)
    }

    pub(super) fn probe_timeout(&self) -> Duration {
        self.smoothed + (4 * self.variation).max(GRANULARITY) + MAX_ACK_DELAY
    }
}
