//! A server's presence in DNS, from its first record to its withdrawal.

use firstflight_dns::{Publication, PublishError, Publisher, Status};
use firstflight_record::Record;
use tokio::sync::{Mutex, watch};

/// Dropping it withdraws the record in the background.
pub(crate) struct Publishing {
    /// Its lock is held during the withdrawal, so that every caller waits for that.
    running: Mutex<Option<Publication>>,
    status: watch::Receiver<Status>,
}

impl Publishing {
    pub(crate) fn start(
        publisher: Option<Box<dyn Publisher>>,
        records: watch::Receiver<Option<Record>>,
    ) -> Self {
        let running = publisher.map(|publisher| Publication::spawn(publisher, records));
        Self {
            status: running
                .as_ref()
                .map_or_else(|| watch::channel(Status::Pending).1, Publication::status),
            running: Mutex::new(running),
        }
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    pub(crate) async fn withdraw(&self) -> Result<(), PublishError> {
        let mut running = self.running.lock().await;
        match running.take() {
            Some(publication) => publication.stop().await,
            None => Ok(()),
        }
    }
}
