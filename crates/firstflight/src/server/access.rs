//! Decides which clients may connect: by an allow list, by the application's callback, or both.

use std::{
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use firstflight_record::{AllowList, FileError, Id};
use tokio::sync::watch;

use crate::task::Task;

/// How often an allow list's file is looked at.
const POLL: Duration = Duration::from_millis(500);

pub(super) type Callback =
    Arc<dyn Fn(Option<Id>) -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync>;

pub(super) enum ListSource {
    Given(watch::Receiver<AllowList>),
    File(PathBuf),
}

impl ListSource {
    /// The list, and the task that keeps it current.
    pub(super) fn open(self) -> Result<(watch::Receiver<AllowList>, Option<Task>), FileError> {
        match self {
            Self::Given(list) => Ok((list, None)),
            Self::File(path) => {
                let stamp = stamp(&path);
                let (sender, list) = watch::channel(AllowList::load(&path)?);
                Ok((list, Some(Task::spawn(follow(path, stamp, sender)))))
            }
        }
    }
}

type Stamp = Option<(SystemTime, u64)>;

fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.modified().ok()?, metadata.len()))
}

/// A file that is missing or wrong leaves the last good list in force.
async fn follow(path: PathBuf, mut loaded: Stamp, list: watch::Sender<AllowList>) {
    let mut seen = loaded;
    loop {
        tokio::time::sleep(POLL).await;
        // A file that is still changing may be half written, and would cut off clients that it names.
        let current = stamp(&path);
        if std::mem::replace(&mut seen, current) != current || loaded == current {
            continue;
        }
        loaded = current;
        let path = path.clone();
        match tokio::task::spawn_blocking(|| AllowList::load(path)).await {
            Ok(Ok(fresh)) => {
                tracing::info!(clients = fresh.len(), "reloaded the allow list");
                list.send_replace(fresh);
            }
            Ok(Err(error)) => tracing::warn!(%error, "the previous allow list stays in force"),
            Err(_) => return,
        }
    }
}

pub(super) struct Access {
    pub(super) list: Option<watch::Receiver<AllowList>>,
    pub(super) callback: Option<Callback>,
}

impl Access {
    pub(super) async fn permits(&self, client: Option<Id>) -> bool {
        if self
            .list
            .as_ref()
            .is_some_and(|list| !client.is_some_and(|id| list.borrow().contains(&id)))
        {
            return false;
        }
        match &self.callback {
            Some(callback) => callback(client).await,
            None => true,
        }
    }

    /// Ends when `client` is taken off the list. It is `None` if that cannot happen.
    pub(super) fn revocation(
        &self,
        client: Option<Id>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (mut list, id) = self.list.clone().zip(client)?;
        Some(async move {
            if list.wait_for(|list| !list.contains(&id)).await.is_err() {
                std::future::pending().await
            }
        })
    }
}
