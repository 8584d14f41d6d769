//! A limited number of places, whose holders can tell when another is waiting for one.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

#[derive(Debug)]
pub(super) struct Pool {
    places: Arc<Semaphore>,
    waiting: watch::Sender<usize>,
}

/// Dropping it gives the place back.
pub(super) type Place = OwnedSemaphorePermit;

impl Pool {
    pub(super) fn new(places: usize) -> Self {
        Self {
            places: Arc::new(Semaphore::new(places)),
            waiting: watch::Sender::new(0),
        }
    }

    /// Takes a place, in order of arrival.
    pub(super) async fn enter(&self) -> Place {
        if let Ok(place) = self.places.clone().try_acquire_owned() {
            return place;
        }
        self.waiting.send_modify(|waiting| *waiting += 1);
        let _waiting = Waiting(self);
        let place = self.places.clone().acquire_owned().await;
        place.expect("the semaphore is never closed")
    }

    /// Completes once somebody waits for a place.
    pub(super) async fn wanted(&self) {
        let mut waiting = self.waiting.subscribe();
        _ = waiting.wait_for(|waiting| *waiting > 0).await;
    }
}

struct Waiting<'a>(&'a Pool);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_if_modified(|waiting| {
            *waiting -= 1;
            false
        });
    }
}
