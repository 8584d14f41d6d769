//! Ordinary `firstflight` clients, which show how a busy server looks from outside.

use std::{
    sync::mpsc::{self, TryRecvError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use firstflight::{Client, EarlyStatus, Record, Target};

use crate::{REPLY_LEN, REQUEST, report::millis};

/// A new client's first call.
pub(super) async fn first_contact(target: &Target, record: &Record) -> Result<EarlyStatus> {
    let client = Client::builder().record(record.clone()).build()?;
    let response = client.request(target, REQUEST).send().await?;
    ensure!(response.body.len() == REPLY_LEN, "the reply is cut short");
    client.close().await;
    Ok(response.early)
}

/// Does something again and again on a thread of its own, until it is stopped or fails.
pub(super) struct Repeating<T> {
    running: mpsc::Sender<()>,
    thread: JoinHandle<Result<Vec<T>>>,
}

impl<T: Send + 'static> Repeating<T> {
    /// Returns after a first round, which does not count.
    pub(super) fn start(
        pause: Duration,
        mut round: impl AsyncFnMut() -> Result<T> + Send + 'static,
    ) -> Self {
        let ((running, stop), (warm, is_warm)) = (mpsc::channel(), mpsc::channel::<()>());
        let thread = thread::spawn(move || {
            crate::runtime()?.block_on(async {
                round().await?;
                drop(warm);
                let mut results = Vec::new();
                while results.is_empty() || stop.try_recv() == Err(TryRecvError::Empty) {
                    tokio::time::sleep(pause).await;
                    results.push(round().await?);
                }
                Ok(results)
            })
        });
        _ = is_warm.recv();
        Self { running, thread }
    }

    pub(super) fn stop(self) -> Result<Vec<T>> {
        drop(self.running);
        self.thread.join().expect("the thread panicked")
    }
}

/// Times calls on one established connection, in milliseconds.
pub(super) fn pings(target: Target) -> Repeating<f64> {
    let mut open = None;
    Repeating::start(Duration::from_millis(1), async move || {
        let client = match &open {
            Some(client) => client,
            None => open.insert(Client::new()?),
        };
        let started = Instant::now();
        client.call(&target, REQUEST).await?;
        Ok(millis(started.elapsed()))
    })
}
