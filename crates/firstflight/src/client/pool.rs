//! The connections that calls share: one for each target, kept while it is in use.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use firstflight_record::Target;
use firstflight_session::{Clock, Table};
use tokio::time::sleep;

use super::{Dialer, dial::Intent};
use crate::{
    Connection, Error,
    task::{Task, lock},
};

/// The most targets with a shared connection.
const MAX_TARGETS: usize = 256;
/// A connection unused for this long is let go. The server may be gone, or the machine may have
/// slept, and a new connection needs no more round trips.
const MAX_IDLE: Duration = Duration::from_secs(15);

/// Its lock is held while a connection is made, so that calls made together share one.
type Place = tokio::sync::Mutex<Option<Pooled>>;

pub(super) struct Pool(Mutex<Table<Target, Arc<Place>>>);

struct Pooled {
    connection: Connection,
    /// Its early data may be delivered twice.
    is_idempotent: bool,
    /// On the monotonic clock, which counts sleep.
    used: Duration,
    _reaper: Task,
}

impl Pooled {
    fn is_fresh(&self, clock: &dyn Clock) -> bool {
        clock.monotonic().saturating_sub(self.used) < MAX_IDLE && !self.connection.is_closed()
    }
}

impl Pool {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Table::new(MAX_TARGETS)))
    }

    pub(super) async fn get(
        &self,
        dialer: &Arc<Dialer>,
        target: &Target,
        intent: Intent,
    ) -> Result<Connection, Error> {
        let shared = self.place(target);
        let mut place = shared.lock().await;
        let clock = &dialer.settings.env.clock;
        if let Some(pooled) = place.as_mut().filter(|pooled| pooled.is_fresh(&**clock)) {
            pooled.used = clock.monotonic();
            let (connection, is_lax) = (
                pooled.connection.clone(),
                pooled.is_idempotent && !intent.is_idempotent,
            );
            drop(place);
            if is_lax {
                connection.ready_for_new_data().await?;
            }
            return Ok(connection);
        }
        let connection = dialer.connect(target, intent).await?;
        *place = Some(Pooled {
            connection: connection.clone(),
            is_idempotent: intent.is_idempotent,
            used: clock.monotonic(),
            _reaper: Task::spawn(reap(Arc::downgrade(&shared), clock.clone())),
        });
        Ok(connection)
    }

    /// Stops sharing `connection`. Calls in progress on it go on.
    pub(super) fn remove(&self, target: &Target, connection: &Connection) {
        // While the place is locked, a connection is being made to replace the one in it.
        if let Ok(mut place) = self.place(target).try_lock() {
            place.take_if(|pooled| pooled.connection.is(connection));
        }
    }

    /// Empties the pool. With each connection comes the number of datagrams that it has sent.
    pub(super) fn drain(&self) -> Vec<(u64, quinn::Connection)> {
        let mut places = lock(&self.0);
        std::iter::from_fn(|| places.pop_oldest_if(|_| true))
            .filter_map(|place| {
                Some(
                    place
                        .try_lock()
                        .ok()?
                        .take()?
                        .connection
                        .get()?
                        .quinn
                        .clone(),
                )
            })
            .filter(|quinn| quinn.close_reason().is_none())
            .map(|quinn| (quinn.stats().udp_tx.datagrams, quinn))
            .collect()
    }

    fn place(&self, target: &Target) -> Arc<Place> {
        let mut places = lock(&self.0);
        places.get(target).cloned().unwrap_or_else(|| {
            let place = Arc::<Place>::default();
            places.insert(target.clone(), place.clone());
            place
        })
    }
}

async fn reap(place: Weak<Place>, clock: Arc<dyn Clock>) {
    loop {
        sleep(MAX_IDLE / 3).await;
        let Some(place) = place.upgrade() else { return };
        place
            .lock()
            .await
            .take_if(|pooled| !pooled.is_fresh(&*clock));
    }
}

/// Waits, for 50 ms at most, until each of the connections from [`Pool::drain`] has sent its close.
pub(super) async fn flush(mut closing: Vec<(u64, quinn::Connection)>) {
    for _ in 0..50 {
        tokio::task::yield_now().await;
        closing.retain(|(sent, quinn)| {
            quinn.close_reason().is_none() || quinn.stats().udp_tx.datagrams == *sent
        });
        if closing.is_empty() {
            return;
        }
        sleep(Duration::from_millis(1)).await;
    }
}
