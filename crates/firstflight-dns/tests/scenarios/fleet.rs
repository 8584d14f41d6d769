use std::collections::BTreeSet;
use std::time::Duration;

use firstflight_dns::{Found, Publication, PublishError, Publisher, Status};
use firstflight_record::Record;
use futures_util::future::join_all;
use tokio::sync::watch;

use super::relay::lookup_in_rounds;
use super::{builder, record, service, target};
use crate::dns;

#[tokio::test]
async fn a_hundred_nodes_that_race_to_join_resolve_in_two_round_trips() {
    let dns = dns().await;
    let records: Vec<_> = (0..100).map(|node| record(node, 1)).collect();
    for group in records.chunks(10) {
        join_all(group.iter().map(async |record| {
            let mut publisher = dns.publisher("fleet").with_ttl(super::LONG);
            while let Err(error) = publisher.publish(record).await {
                assert_eq!(error, PublishError::Conflict);
            }
        }))
        .await;
    }

    let diagnosis = dns.resolver().diagnose(&target("fleet")).await;
    assert!(diagnosis.is_healthy(), "{diagnosis}");
    let ids = |records: &[Record]| BTreeSet::from_iter(records.iter().map(Record::record_id));
    assert_eq!(ids(diagnosis.found().records()), ids(&records));

    // The seed picks three slots other than 0, and each has three parts.
    let found = lookup_in_rounds(dns.resolver, &target("fleet"), &[9, 9]).await;
    assert_eq!((found.nodes(), found.records().len()), (100, 4));
}

#[tokio::test]
async fn nodes_replace_keys_stop_die_and_join() {
    let dns = dns().await;
    let shows = |records: &[&Record]| {
        let wanted = BTreeSet::from_iter(records.iter().map(|record| record.record_id()));
        move |found: &Found| {
            found.nodes() == wanted.len()
                && wanted == found.records().iter().map(Record::record_id).collect()
        }
    };
    let start = async |record: &Record| {
        let (sender, receiver) = watch::channel(record.clone());
        let publication = Publication::spawn(dns.publisher("churn"), receiver);
        let published = Status::Published(record.record_id());
        publication
            .status()
            .wait_for(|status| *status == published)
            .await
            .unwrap();
        (sender, publication)
    };
    let (a, b, c) = (record(1, 1), record(2, 1), record(3, 1));
    let ((a_sender, a_task), (b_sender, _b_task)) = (start(&a).await, start(&b).await);
    let mut killed = dns.publisher("churn");
    killed.publish(&c).await.unwrap();
    dns.eventually("churn", shows(&[&a, &b, &c])).await;

    let (a, b) = (record(1, 2), record(2, 2));
    a_sender.send(a.clone()).unwrap();
    b_sender.send(b.clone()).unwrap();
    dns.eventually("churn", shows(&[&a, &b, &c])).await;

    // The third node's last record runs out with nobody to replace it.
    let last = builder(3, 2, Duration::from_secs(3))
        .sign(&service().into())
        .unwrap();
    killed.publish(&last).await.unwrap();
    a_task.stop().await.unwrap();
    tokio::time::sleep(last.not_after().since(super::now())).await;
    dns.eventually("churn", |found| found.records() == [b.clone()])
        .await;

    // The survivor clears it, and is then found in one round trip.
    let b = record(2, 3);
    b_sender.send(b.clone()).unwrap();
    dns.eventually("churn", shows(&[&b])).await;
    let found = lookup_in_rounds(dns.resolver, &target("churn"), &[9]).await;
    assert_eq!(found.records(), std::slice::from_ref(&b));

    let d = record(4, 1);
    let _d_task = start(&d).await;
    dns.eventually("churn", shows(&[&b, &d])).await;
}
