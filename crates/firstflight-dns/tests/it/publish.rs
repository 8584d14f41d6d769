use std::time::Duration;

use firstflight_dns::mock::{Fault, MockServer};
use firstflight_dns::{
    Change, PublishError, Publisher, Rfc2136, Txt, TxtSet, TxtStore, ZonePublisher,
};
use firstflight_record::Record;
use firstflight_testkit::TestClock;

use crate::scenarios::{HOUR, assert_says, builder, now, patient, record, service, target};
use crate::{API, server, text_at, txt_set};

/// The node and serial of every published record. The index must list exactly those.
pub(crate) async fn published(server: &MockServer) -> Vec<(u8, u64)> {
    let diagnosis = patient(server.resolver()).diagnose(&target("api")).await;
    let records = diagnosis.found().records().iter();
    let mut nodes = Vec::from_iter(records.map(|r| (r.node_id().0[0], r.serial())));
    assert_eq!(nodes.len(), diagnosis.found().nodes(), "{diagnosis}");
    nodes.sort();
    nodes
}

fn lasting(node: u8, serial: u64, life: Duration) -> Record {
    builder(node, serial, life).sign(&service().into()).unwrap()
}

fn clock_ahead(by: Duration) -> TestClock {
    let clock = TestClock::new();
    clock.set_wall(now() + by);
    clock
}

#[tokio::test]
async fn a_node_that_was_killed_takes_its_own_slot_again() {
    let server = server().await;
    for (node, serial) in [(1, 1), (2, 1), (2, 2), (1, 2)] {
        server
            .publisher(API)
            .unwrap()
            .publish(&record(node, serial))
            .await
            .unwrap();
    }
    assert_eq!(published(&server).await, [(1, 2), (2, 2)]);
    for node in [3, 1, 1] {
        server
            .publisher(API)
            .unwrap()
            .withdraw(record(node, 0).node_id())
            .await
            .unwrap();
    }
    assert_eq!(published(&server).await, [(2, 2)]);
}

#[tokio::test]
async fn publishing_again_writes_only_what_is_missing() {
    let (server, record) = (server().await, record(1, 1));
    let mut publisher = server.publisher(API).unwrap();
    publisher.publish(&record).await.unwrap();
    let updates = server.stats().updates;
    publisher.publish(&record).await.unwrap();
    assert_eq!(publisher.clear_expired().await, Ok(0));
    assert_eq!(server.stats().updates, updates);

    for lost in ["_ff", "0-0._ff", "0-2._ff"] {
        server.set_txt(&format!("{lost}.{API}"), TxtSet::default());
        publisher.publish(&record).await.unwrap();
        assert_eq!(published(&server).await, [(1, 1)]);
        assert_eq!(text_at(&server, "_ff"), "ff1 index 3 gA");
    }
}

#[tokio::test]
async fn a_ttl_never_outlasts_the_record() {
    let (server, record) = (server().await, lasting(1, 1, HOUR));
    for (left, ttls) in [(1000, 60..=60), (30, 1..=30)] {
        let clock = clock_ahead(HOUR - Duration::from_secs(left));
        server
            .publisher(API)
            .unwrap()
            .with_env(clock.env(1))
            .publish(&record)
            .await
            .unwrap();
        assert!(ttls.contains(&server.txt(&format!("0-0._ff.{API}")).ttl));
    }
    let mut late = server
        .publisher(API)
        .unwrap()
        .with_env(clock_ahead(HOUR).env(1));
    assert_eq!(late.publish(&record).await, Err(PublishError::Expired));
}

#[tokio::test]
async fn only_expired_records_are_cleared_and_a_returning_node_overwrites_nobody() {
    let server = server().await;
    let mut sleeper = server.publisher(API).unwrap();
    sleeper.publish(&lasting(1, 1, HOUR)).await.unwrap();
    server
        .publisher(API)
        .unwrap()
        .publish(&lasting(2, 1, 3 * HOUR))
        .await
        .unwrap();

    let mut later = server
        .publisher(API)
        .unwrap()
        .with_env(clock_ahead(2 * HOUR).env(1));
    assert_eq!(later.clear_expired().await, Ok(1));
    assert_eq!(published(&server).await, [(2, 1)]);
    assert_eq!(text_at(&server, "0-0._ff"), "ff1 free");

    later.publish(&lasting(3, 1, 3 * HOUR)).await.unwrap();
    sleeper.publish(&record(1, 2)).await.unwrap();
    assert_eq!(published(&server).await, [(1, 2), (2, 1), (3, 1)]);
}

#[tokio::test]
async fn a_damaged_index_makes_nobody_overwrite_a_live_node() {
    let server = server().await;
    let (mut first, kept) = (server.publisher(API).unwrap(), record(1, 1));
    first.publish(&kept).await.unwrap();
    server.set_txt(&format!("_ff.{API}"), txt_set("ff1 free"));
    server
        .publisher(API)
        .unwrap()
        .publish(&record(2, 1))
        .await
        .unwrap();
    assert!(text_at(&server, "0-0._ff").contains(&"01".repeat(16)));
    first.publish(&kept).await.unwrap();
    assert_eq!(published(&server).await, [(1, 1), (2, 1)]);
}

/// Lets a rival publish between this store's reads and its first write.
#[derive(Debug)]
struct Raced(Rfc2136, Option<(ZonePublisher<Rfc2136>, Record)>);

impl TxtStore for Raced {
    async fn read(&mut self, names: &[String]) -> Result<Vec<TxtSet>, PublishError> {
        self.0.read(names).await
    }

    async fn add(&mut self, name: &str, value: Txt, ttl: u32) -> Result<(), PublishError> {
        self.0.add(name, value, ttl).await
    }

    async fn swap(&mut self, changes: &[Change]) -> Result<(), PublishError> {
        if let Some((mut rival, record)) = self.1.take() {
            rival.publish(&record).await?;
        }
        self.0.swap(changes).await
    }
}

#[tokio::test]
async fn the_loser_of_a_race_destroys_nothing() {
    let server = server().await;
    let raced = |rival| {
        let store = Rfc2136::new(server.address(), server.key());
        ZonePublisher::new(
            API,
            Raced(store, Some((server.publisher(API).unwrap(), rival))),
        )
        .unwrap()
    };
    raced(record(1, 1))
        .publish(&lasting(2, 1, 3 * HOUR))
        .await
        .unwrap();
    assert_eq!(published(&server).await, [(1, 1), (2, 1)]);

    // A node renews just as another clears it.
    let mut sweeper = raced(lasting(1, 2, 3 * HOUR)).with_env(clock_ahead(2 * HOUR).env(1));
    assert_eq!(sweeper.clear_expired().await, Ok(0));
    assert_eq!(published(&server).await, [(1, 2), (2, 1)]);

    raced(record(3, 1))
        .withdraw(record(2, 0).node_id())
        .await
        .unwrap();
    assert_eq!(published(&server).await, [(1, 2), (3, 1)]);
}

#[tokio::test]
async fn an_update_whose_answer_is_lost_is_not_made_twice() {
    let server = server().await;
    server
        .publisher(API)
        .unwrap()
        .publish(&record(1, 1))
        .await
        .unwrap();
    let mut publisher = server.publisher(API).unwrap();
    server.set_fault(Fault::LoseUpdateAnswer);
    assert_says(publisher.publish(&record(2, 1)).await, "cannot reach");
    server.set_fault(Fault::None);
    publisher.publish(&record(2, 2)).await.unwrap();
    assert_eq!(
        (published(&server).await, text_at(&server, "_ff")),
        (vec![(1, 1), (2, 2)], "ff1 index 3 wA".into())
    );
}

#[tokio::test]
async fn a_refusal_or_a_false_answer_is_named() {
    let server = server().await;
    for (fault, expected) in [
        (Fault::Refuse, PublishError::Refused(format!("_ff.{API}."))),
        (Fault::WrongSignature, PublishError::Unauthenticated),
        (Fault::NoSignature, PublishError::Unauthenticated),
    ] {
        server.set_fault(fault);
        assert_eq!(
            server.publisher(API).unwrap().publish(&record(1, 1)).await,
            Err(expected)
        );
    }
    assert_eq!(server.stats().updates, 0);

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let store = Rfc2136::new(silent.local_addr().unwrap(), server.key())
        .with_timeout(Duration::from_millis(20));
    assert_says(
        ZonePublisher::new(API, store)
            .unwrap()
            .publish(&record(1, 1))
            .await,
        "did not answer in time",
    );
}
