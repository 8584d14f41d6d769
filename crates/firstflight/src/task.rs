//! Tasks that end with their owner, their deadlines, and the locks that they share.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

pub(crate) use firstflight_session::lock;
use tokio::{task::AbortHandle, time::Instant};

/// A spawned task that is aborted when this is dropped.
#[derive(Debug)]
pub(crate) struct Task(AbortHandle);

impl Task {
    pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(future).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The end of `timeout`, which may be as long as "never".
pub(crate) fn deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(30 * 365 * 24 * 3600))
}

/// The result of `future`, if it needs no waiting.
pub(crate) fn now<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}
