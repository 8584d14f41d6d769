//! Decides which clients may connect: by an allow list, by the application's callback, or both.

use std::{path::PathBuf, pin::Pin, sync::Arc, time::Duration};

use firstflight_record::{AllowList, FileError, Id, file::Changes};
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
                let changes = Changes::new(&path);
                let (sender, list) = watch::channel(AllowList::load(&path)?);
                Ok((list, Some(Task::spawn(follow(changes, sender)))))
            }
        }
    }
}

/// A file that is missing or wrong leaves the last good list in force.
async fn follow(mut changes: Changes, list: watch::Sender<AllowList>) {
    loop {
        tokio::time::sleep(POLL).await;
        if !changes.poll() {
            continue;
        }
        let path = changes.path().to_owned();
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
