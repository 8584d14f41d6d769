use firstflight_dns::{MAX_RECORD_LEN, Problem, Publisher, Txt, TxtStore};

use super::relay::lookup_in_rounds;
use super::{address, assert_says, record, sized, target};
use crate::dns;

#[tokio::test]
async fn one_node_resolves_in_one_round_trip_over_udp() {
    let dns = dns().await;
    let largest = sized(1, 1, MAX_RECORD_LEN);
    dns.publisher("single").publish(&largest).await.unwrap();

    let found = lookup_in_rounds(dns.resolver, &target("single"), &[9]).await;
    let candidates = found
        .candidates()
        .into_iter()
        .map(|c| (c.address, c.record));
    let unlisted = "[::1]:4433".parse().unwrap();
    assert_eq!(
        Vec::from_iter(candidates),
        [(address(1), Some(largest)), (unlisted, None)]
    );

    let too_large = sized(1, 2, MAX_RECORD_LEN + 1);
    assert_says(
        dns.publisher("single").publish(&too_large).await,
        "at most 4140",
    );
}

/// The zone's negative TTL is an hour, so any name that was seen to be absent would stay so.
#[tokio::test]
async fn no_absence_is_cached_when_a_record_grows_or_its_node_restarts() {
    let dns = dns().await;
    let mut publisher = dns.publisher("restart");
    for (serial, len) in [(1, 300), (2, 4000), (3, 690), (4, 691)] {
        let record = sized(1, serial, len);
        publisher.publish(&record).await.unwrap();
        dns.eventually("restart", |found| found.records() == [record.clone()])
            .await;
    }
    publisher.withdraw(record(1, 1).node_id()).await.unwrap();
    let found = dns.eventually("restart", |found| found.nodes() == 0).await;
    assert_eq!(found.candidates()[0].address.port(), 4433);

    let next = record(1, 5);
    dns.publisher("restart").publish(&next).await.unwrap();
    dns.eventually("restart", |found| found.records() == [next.clone()])
        .await;
}

#[tokio::test]
async fn unrelated_values_are_ignored_and_kept() {
    let dns = dns().await;
    let names = ["", "_ff.", "0-0._ff.", "0-1._ff."].map(|n| format!("{n}crowded.example.test."));
    let unrelated = [
        Txt(vec![b"v=spf1".to_vec(), b" -all\xff".to_vec()]),
        Txt::new("ff2 later"),
    ];
    for name in &names {
        for value in &unrelated {
            dns.store().add(name, value.clone(), 1).await.unwrap();
        }
    }
    let (mut publisher, record) = (dns.publisher("crowded"), record(1, 1));
    publisher.publish(&record).await.unwrap();
    assert_eq!(
        dns.lookup("crowded").await.records(),
        std::slice::from_ref(&record)
    );
    publisher.withdraw(record.node_id()).await.unwrap();
    for set in dns.store().read(&names).await.unwrap() {
        assert!(
            unrelated.iter().all(|value| set.values.contains(value)),
            "{set:?}"
        );
    }
}

#[tokio::test]
async fn a_cname_leads_to_the_records_of_its_canonical_name() {
    let dns = dns().await;
    let record = record(1, 1);
    dns.publisher("canonical").publish(&record).await.unwrap();
    let found = dns.lookup("alias").await;
    assert_eq!(found.records(), std::slice::from_ref(&record));
    assert!(
        matches!(found.problems(), [Problem::Alias { canonical }] if canonical == "canonical.example.test.")
    );
    assert_says(
        dns.publisher("misdirected").publish(&record).await,
        "if it is a CNAME",
    );
}

#[tokio::test]
async fn wildcards_do_not_get_in_the_way() {
    let dns = dns().await;
    for label in ["api.wild-txt", "api.wild-alias"] {
        let record = record(1, 1);
        dns.publisher(label).publish(&record).await.unwrap();
        assert_eq!(dns.lookup(label).await.records(), [record], "{label}");
    }
}
