//! Limits the time that goes to starting handshakes, so that a flood of them leaves the rest to
//! established connections. It measures that time, so it suits any machine and any handshake.

use std::{future::poll_fn, pin::pin, sync::Mutex, time::Duration};

use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until},
};

use crate::{SetupError, task::lock};

/// After a quiet spell, handshakes may use up their share of this much time at once.
const BURST: Duration = Duration::from_millis(20);
/// A start that took longer was interrupted, and the time was not its own.
const MAX_CHARGE: Duration = Duration::from_millis(1);
/// More threads do not help: quinn starts one handshake at a time, and receives no packet meanwhile.
const MAX_THREADS: usize = 4;

pub(super) struct Pace {
    /// Of one thread.
    share: f64,
    /// The time up to which the share has been used.
    used_until: Mutex<Instant>,
}

impl Pace {
    /// `share` is of each of the runtime's threads.
    pub(super) fn new(share: f64) -> Result<Self, SetupError> {
        if !(0.01..=1.0).contains(&share) {
            return Err(SetupError::invalid(
                "the share of time for handshakes must be from 0.01 to 1",
            ));
        }
        let threads = Handle::current().metrics().num_workers();
        Ok(Self {
            share: (share * threads.min(MAX_THREADS) as f64).min(1.0),
            used_until: Mutex::new(Instant::now()),
        })
    }

    /// Waits until another handshake may start.
    pub(super) async fn ready(&self) {
        let used_until = *lock(&self.used_until);
        if used_until > Instant::now() + BURST {
            sleep_until(used_until - BURST).await;
        }
    }

    /// Runs `start`, and counts the time that it keeps its thread busy.
    pub(super) async fn charge<T>(&self, start: impl Future<Output = T>) -> T {
        let mut start = pin!(start);
        poll_fn(|cx| {
            let before = Instant::now();
            let poll = start.as_mut().poll(cx);
            self.spend(before, before.elapsed());
            poll
        })
        .await
    }

    fn spend(&self, at: Instant, busy: Duration) {
        let mut used_until = lock(&self.used_until);
        *used_until = at.max(*used_until) + busy.min(MAX_CHARGE).div_f64(self.share);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn starts_get_a_burst_and_then_their_share() {
        let (pace, begun) = (Pace::new(0.25).unwrap(), Instant::now());
        let mut times = Vec::new();
        for _ in 0..1050 {
            pace.ready().await;
            pace.spend(Instant::now(), Duration::from_micros(100));
            times.push(begun.elapsed().as_millis());
        }
        assert_eq!([times[50], times[51], times[1049]], [0, 1, 400]);
    }

    #[tokio::test]
    async fn a_share_that_would_stop_the_server_is_refused() {
        for share in [0.0, -1.0, 1.5, f64::NAN] {
            assert!(Pace::new(share).is_err());
        }
    }
}
