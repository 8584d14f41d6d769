//! The publishing task, in virtual time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use firstflight_dns::{Publication, PublishError, PublishFuture, Publisher, Status};
use firstflight_record::Record;
use firstflight_session::delivery::NodeId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::scenarios::{HOUR, assert_says, record};

#[derive(Clone, Copy, Debug, Default)]
enum Mode {
    #[default]
    Up,
    Down,
    Stuck,
}

#[derive(Clone, Debug, Default)]
struct Log(Arc<Mutex<(Mode, Vec<String>)>>);

impl Log {
    fn call(&self, what: String) -> PublishFuture<'_> {
        let mut log = self.0.lock().unwrap();
        log.1.push(what);
        match log.0 {
            Mode::Up => Box::pin(async { Ok(()) }),
            Mode::Down => Box::pin(async { Err(PublishError::Unreachable("down".into())) }),
            Mode::Stuck => Box::pin(std::future::pending()),
        }
    }

    fn set(&self, mode: Mode) {
        self.0.lock().unwrap().0 = mode;
    }

    /// The calls since the last look, after `seconds` and a moment more.
    async fn after(&self, seconds: u64) -> Vec<String> {
        sleep(Duration::from_millis(1000 * seconds + 5)).await;
        std::mem::take(&mut self.0.lock().unwrap().1)
    }
}

impl Publisher for Log {
    fn publish<'a>(&'a mut self, record: &'a Record) -> PublishFuture<'a> {
        self.call(format!(
            "publish {}.{}",
            record.node_id().0[0],
            record.serial()
        ))
    }

    fn withdraw(&mut self, node: NodeId) -> PublishFuture<'_> {
        self.call(format!("withdraw {}", node.0[0]))
    }

    fn clear_expired(&mut self) -> PublishFuture<'_, usize> {
        Box::pin(async { self.call("clear".into()).await.map(|()| 0) })
    }
}

#[tokio::test(start_paused = true)]
async fn it_follows_the_latest_record_and_withdraws_on_stop() {
    let (log, (records, latest)) = (Log::default(), watch::channel(None));
    let publication = Publication::spawn(Box::new(log.clone()) as Box<dyn Publisher>, latest);
    assert!(log.after(100).await.is_empty());
    records.send(Some(record(1, 1))).unwrap();
    assert_eq!(log.after(0).await, ["publish 1.1", "clear"]);
    assert_eq!(log.after(60).await[..2], ["publish 1.1", "clear"]);
    records.send(Some(record(2, 1))).unwrap();
    assert_eq!(log.after(0).await, ["withdraw 1", "publish 2.1", "clear"]);
    publication.stop().await.unwrap();
    assert_eq!(log.after(1000).await, ["withdraw 2"]);
}

#[tokio::test(start_paused = true)]
async fn it_retries_gently_while_dns_is_down() {
    let (log, (records, latest)) = (Log::default(), watch::channel(record(1, 1)));
    log.set(Mode::Down);
    let publication = Publication::spawn(log.clone(), latest);
    assert!((2..=3).contains(&log.after(2).await.len()));
    assert!((60..=130).contains(&log.after(HOUR.as_secs()).await.len()));
    assert!(matches!(
        *publication.status().borrow(),
        Status::Retrying(PublishError::Unreachable(_))
    ));

    let newer = record(1, 2);
    records.send(newer.clone()).unwrap();
    assert_eq!(log.after(0).await, ["publish 1.2"]);
    log.set(Mode::Up);
    assert_eq!(log.after(60).await[0], "publish 1.2");
    assert_eq!(
        *publication.status().borrow(),
        Status::Published(newer.record_id())
    );
}

#[tokio::test(start_paused = true)]
async fn stopping_is_bounded_when_dns_hangs() {
    let (log, (_records, latest)) = (Log::default(), watch::channel(record(1, 1)));
    log.set(Mode::Stuck);
    let publication = Publication::spawn(log.clone(), latest);
    assert_eq!(log.after(0).await, ["publish 1.1"]);
    let start = Instant::now();
    assert_says(publication.stop().await, "timed out");
    assert_eq!(start.elapsed().as_secs(), 5);
    assert_eq!(log.after(0).await, ["withdraw 1"]);
}

#[tokio::test(start_paused = true)]
async fn dropping_either_end_withdraws_and_leaks_no_task() {
    for drop_sender in [true, false] {
        let (log, (records, latest)) = (Log::default(), watch::channel(record(1, 1)));
        let publication = Publication::spawn(log.clone(), latest);
        log.after(0).await;
        match drop_sender {
            true => drop(records),
            false => drop(publication),
        }
        assert_eq!(log.after(0).await, ["withdraw 1"]);
        assert_eq!(Arc::strong_count(&log.0), 1);
    }
}
