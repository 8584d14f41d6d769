//! Turns to run a handler, shared so that no host can keep the others waiting.

use tokio::sync::{Semaphore, SemaphorePermit};

use super::hosts::{Host, Place, Places};
use crate::Connection;

/// Most turns go in order of arrival. The last eighth is kept, and one host gets an eighth of those.
#[derive(Debug)]
pub(crate) struct Turns {
    common: Semaphore,
    kept: Semaphore,
    /// Who has a kept turn, or waits for one.
    claims: Places,
}

/// Given back on drop.
pub(crate) struct Turn<'a> {
    _permit: SemaphorePermit<'a>,
    _claim: Option<Place>,
}

impl Turns {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            common: Semaphore::new(limit - limit / 8),
            kept: Semaphore::new(limit / 8),
            claims: Places::for_each_host(limit.div_ceil(64)),
        }
    }

    pub(crate) async fn take(&self, connection: &Connection) -> Turn<'_> {
        let (permit, claim) = match self.common.try_acquire() {
            Ok(permit) => (Ok(permit), None),
            Err(_) => {
                let address = connection.remote_address();
                let claim = address.and_then(|address| self.claims.take(Host::from(address.ip())));
                tokio::select! {
                    biased;
                    permit = self.common.acquire() => (permit, None),
                    permit = self.kept.acquire(), if claim.is_some() => (permit, claim),
                }
            }
        };
        Turn {
            _permit: permit.expect("the semaphores are never closed"),
            _claim: claim,
        }
    }
}
