use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base64ct::{Base64Unpadded, Encoding};
use firstflight_dns::mock::{Fault, MockServer};
use firstflight_dns::{Found, MAX_RECORD_LEN, Problem, Publisher, Txt};
use firstflight_record::{Credential, Identity, Record, RecordId, Roots, load_certificates};
use firstflight_session::delivery::NodeId;
use firstflight_session::{Env, SystemClock, UnixTime};
use firstflight_testkit::{SeededRandom, TestClock};

use crate::scenarios::{
    HOUR, address, assert_says, builder, patient, problems, record, service, sized, target,
};
use crate::{API, fixture, server, text_at, txt_set};

async fn publish(server: &MockServer, records: &[Record]) {
    for record in records {
        server
            .publisher(API)
            .unwrap()
            .publish(record)
            .await
            .unwrap();
    }
}

async fn lookup(server: &MockServer) -> Found {
    patient(server.resolver())
        .lookup(&target("api"))
        .await
        .unwrap()
}

/// Each candidate's address, and the serial of its record.
fn tried(found: &Found) -> Vec<(String, Option<u64>)> {
    let candidates = found.candidates().into_iter();
    candidates
        .map(|c| (c.address.to_string(), c.record.map(|r| r.serial())))
        .collect()
}

fn at(node: u8, serial: u64, addresses: &[&str]) -> Record {
    let addresses = addresses.iter().map(|a| a.parse::<SocketAddr>().unwrap());
    builder(node, serial, HOUR)
        .addresses(addresses)
        .sign(&service().into())
        .unwrap()
}

#[tokio::test]
async fn values_split_elsewhere_and_shuffled_give_the_same_record() {
    let (server, record) = (server().await, record(1, 1));
    server.set_txt(&format!("0-1._ff.{API}"), txt_set("unrelated"));
    publish(&server, std::slice::from_ref(&record)).await;
    server.set_fault(Fault::Scramble);
    assert_eq!(lookup(&server).await.records(), [record]);
}

#[tokio::test]
async fn a_resolver_without_edns_gives_addresses_and_no_tcp() {
    let server = server().await;
    publish(&server, &[record(1, 1)]).await;
    let connections = server.stats().tcp_connections;
    server.set_fault(Fault::NoEdns);
    let found = lookup(&server).await;
    assert!(
        matches!(found.problems(), [Problem::Truncated { .. }]),
        "{found:?}"
    );
    assert_eq!(tried(&found), [("127.0.0.1:4433".into(), None)]);
    assert_eq!(server.stats().tcp_connections, connections);
}

#[tokio::test]
async fn too_many_addresses_take_tcp_only_if_no_record_gives_one() {
    let server = server().await;
    (2..=100).for_each(|host| server.add_address(API, [127, 0, 0, host].into()));
    assert_eq!(lookup(&server).await.addresses().len(), 64);

    publish(&server, &[record(1, 1)]).await;
    let connections = server.stats().tcp_connections;
    assert_eq!(
        tried(&lookup(&server).await),
        [(address(1).to_string(), Some(1))]
    );
    assert_eq!(server.stats().tcp_connections, connections);
    let diagnosis = patient(server.resolver()).diagnose(&target("api")).await;
    assert!(matches!(diagnosis.problems(), [Problem::Truncated { name }] if name == API));
}

#[tokio::test]
async fn parts_that_do_not_belong_together_mean_no_record() {
    let server = server().await;
    publish(&server, &[record(1, 1)]).await;
    let old = text_at(&server, "0-1._ff");
    let new = record(1, 2);
    publish(&server, std::slice::from_ref(&new)).await;
    let (name, good) = (format!("0-1._ff.{API}"), text_at(&server, "0-1._ff"));
    let relabelled = format!("{}{}", &good[..26], &old[26..]);
    for part in [&old, &relabelled, &good[..502], "ff1 free", "ff1 more"] {
        server.set_txt(&name, txt_set(part));
        let found = lookup(&server).await;
        assert!(
            matches!(found.problems(), [Problem::Mismatched { .. }]),
            "{found:?}"
        );
        assert_eq!(tried(&found), [("127.0.0.1:4433".into(), None)]);
    }
    let mut both = txt_set("ff1 more 0000000000000001 AAAA");
    both.values.push(Txt::new(&good));
    server.set_txt(&name, both);
    assert_eq!(lookup(&server).await.records(), [new]);
}

/// The values are written as `docs/dns.md` gives them, with no help from the publisher.
#[tokio::test]
async fn the_format_is_stable_and_dns_cannot_change_a_record() {
    let (server, record) = (server().await, sized(7, 1, 700));
    let values = |bytes: &[u8]| {
        let tag = &RecordId::of(bytes).to_string()[..16];
        let [head, more] = [&bytes[..690], &bytes[690..]].map(Base64Unpadded::encode_string);
        let (node, end) = ("07".repeat(16), record.not_after().as_secs());
        [
            ("_ff", "ff1 index 2 gA".to_owned()),
            ("0-0._ff", format!("ff1 head {tag} 2 {node} {end} {head}")),
            ("0-1._ff", format!("ff1 more {tag} {more}")),
            ("0-5._ff", "ff1 free".to_owned()),
        ]
    };
    publish(&server, std::slice::from_ref(&record)).await;
    for (name, text) in values(record.as_bytes()) {
        assert_eq!(text_at(&server, name), text);
    }

    let mut changed = record.as_bytes().to_vec();
    changed[400] ^= 1;
    for (name, text) in values(&changed) {
        server.set_txt(&format!("{name}.{API}"), txt_set(&text));
    }
    let found = lookup(&server).await;
    assert!(
        found.records().is_empty() && problems(&found).contains("forged"),
        "{found:?}"
    );
}

#[tokio::test]
async fn the_longest_name_and_the_largest_record_fit() {
    let server = server().await;
    let label = format!("{0}.{0}.{0}", "x".repeat(55));
    let name = format!("{label}.example.test");
    let largest = sized(1, 1, MAX_RECORD_LEN);
    server
        .publisher(&name)
        .unwrap()
        .publish(&largest)
        .await
        .unwrap();
    let found = patient(server.resolver())
        .lookup(&target(&label))
        .await
        .unwrap();
    assert_eq!(found.records(), [largest]);
    assert!((1200..=1232).contains(&server.stats().largest_answer));
    assert_says(server.publisher(&format!("x{name}")), "more than 180");
    assert_says(server.publisher("api.example.test:80"), "not a DNS name");
}

#[tokio::test]
async fn load_is_spread_over_a_fleet() {
    let server = server().await;
    publish(
        &server,
        &Vec::from_iter((0..5).map(|node| sized(node, 1, 300))),
    )
    .await;
    let resolver = patient(server.resolver()).with_env(Env::new(
        Arc::new(SystemClock),
        Arc::new(SeededRandom::new(1)),
    ));
    let mut first = BTreeMap::new();
    for _ in 0..200 {
        let found = resolver.lookup(&target("api")).await.unwrap();
        assert!(found.records().len() >= 3);
        *first.entry(found.candidates()[0].address).or_insert(0) += 1;
    }
    assert!(
        first.len() == 5 && first.values().all(|n| (25..=55).contains(n)),
        "{first:?}"
    );
}

#[tokio::test]
async fn a_record_goes_only_with_an_address_of_its_own_node() {
    let here = "127.0.0.1:5000";
    for (records, expected, problem) in [
        (vec![at(1, 1, &[])], ("127.0.0.1:4433", Some(1)), ""),
        (vec![at(1, 1, &["[::]:5000"])], (here, Some(1)), ""),
        (
            vec![at(1, 1, &[]), at(2, 2, &[])],
            ("127.0.0.1:4433", None),
            "give no address",
        ),
        (
            vec![at(1, 1, &[here]), at(2, 2, &[here])],
            (here, Some(2)),
            "2 nodes share the address",
        ),
    ] {
        let server = server().await;
        publish(&server, &records).await;
        assert_eq!(
            tried(&lookup(&server).await),
            [(expected.0.into(), expected.1)]
        );
        let diagnosis = patient(server.resolver()).diagnose(&target("api")).await;
        assert_eq!(diagnosis.is_healthy(), problem.is_empty());
        assert!(diagnosis.to_string().contains(problem), "{diagnosis}");
    }
}

#[tokio::test]
async fn a_target_with_a_port_or_an_address_asks_for_less() {
    let server = server().await;
    publish(&server, &[record(1, 1)]).await;
    let (resolver, id) = (patient(server.resolver()), service().id());
    let literal = format!("{id}@127.0.0.9:80").parse().unwrap();
    assert_eq!(
        tried(&resolver.lookup(&literal).await.unwrap()),
        [("127.0.0.9:80".into(), None)]
    );
    assert!(resolver.diagnose(&literal).await.is_healthy());
    assert_eq!(server.stats().udp_queries, 0);

    let found = resolver
        .lookup(&format!("{id}@{API}:80").parse().unwrap())
        .await
        .unwrap();
    assert_eq!(
        (tried(&found), found.nodes()),
        (vec![("127.0.0.1:80".into(), None)], 0)
    );
}

#[tokio::test]
async fn a_bare_name_needs_a_chain_from_the_clients_roots() {
    let (server, clock) = (server().await, TestClock::new());
    // While the fixtures' certificates are valid.
    let now = UnixTime::from_secs(1_798_300_000);
    clock.set_wall(now);
    let credential = Credential::from(Identity::load(fixture("ed25519.pem")).unwrap());
    let credential = credential.with_certificates(load_certificates(fixture("chain.pem")).unwrap());
    let record = Record::builder(NodeId([1; 16]), 1, now, now + HOUR)
        .sign(&credential.unwrap())
        .unwrap();
    server
        .publisher(API)
        .unwrap()
        .with_env(clock.env(1))
        .publish(&record)
        .await
        .unwrap();
    server.add_alias("www.example.test", API);

    let resolver = patient(server.resolver()).with_env(clock.env(2));
    let trusting = |root| {
        resolver
            .clone()
            .with_roots(Roots::load(fixture(root)).unwrap())
    };
    let found = trusting("root.pem")
        .lookup(&API.parse().unwrap())
        .await
        .unwrap();
    assert_eq!(found.records(), [record]);
    for (resolver, name, words) in [
        (trusting("other-root.pem"), API, "not from a trusted root"),
        (
            trusting("root.pem"),
            "www.example.test",
            "not for the name www.",
        ),
        (resolver.clone(), API, "no roots"),
    ] {
        let found = resolver.lookup(&name.parse().unwrap()).await.unwrap();
        assert!(
            found.records().is_empty() && problems(&found).contains(words),
            "{found:?}"
        );
    }
}

#[tokio::test]
async fn an_answer_for_a_bare_name_ends_with_its_chain() {
    let (server, clock) = (server().await, TestClock::new());
    // The fixture's first certificate ends at 2027-12-25 08:31:30.
    let left = Duration::from_secs(3);
    let now = UnixTime::from_secs(1_829_723_490) - left;
    clock.set_wall(now);
    let identity = Identity::load(fixture("ed25519.pem")).unwrap();
    let chain = load_certificates(fixture("chain.pem")).unwrap();
    let record = Record::builder(NodeId([1; 16]), 1, now, now + HOUR)
        .sign(&Credential::from(identity).with_certificates(chain).unwrap())
        .unwrap();
    let mut publisher = server.publisher(API).unwrap().with_env(clock.env(1));
    publisher.publish(&record).await.unwrap();

    let resolver = patient(server.resolver())
        .with_env(clock.env(2))
        .with_roots(Roots::load(fixture("root.pem")).unwrap());
    let by_name = resolver.lookup(&API.parse().unwrap()).await.unwrap();
    assert_eq!(by_name.records(), std::slice::from_ref(&record));
    assert!(by_name.valid_for() <= left);
    let by_id = format!("{}@{API}", record.id()).parse().unwrap();
    assert!(resolver.lookup(&by_id).await.unwrap().valid_for() > left);
}

#[tokio::test]
async fn silence_about_records_costs_only_the_patience() {
    let server = server().await;
    let small = sized(1, 1, 300);
    publish(&server, std::slice::from_ref(&small)).await;
    server.set_fault(Fault::Ignore("0-1.".into()));
    let found = lookup(&server).await;
    assert!(
        found.records() == [small] && found.problems().is_empty(),
        "{found:?}"
    );

    server.set_fault(Fault::Ignore("0-".into()));
    let resolver = patient(server.resolver()).with_patience(Duration::from_millis(50));
    let found = resolver.lookup(&target("api")).await.unwrap();
    assert!(
        matches!(found.problems(), [Problem::Unanswered]),
        "{found:?}"
    );
    assert_eq!(tried(&found), [("127.0.0.1:4433".into(), None)]);
}

#[tokio::test]
async fn finding_nothing_is_an_error_and_a_diagnosis_says_what_to_change() {
    let server = server().await;
    let resolver = patient(server.resolver());
    assert_says(
        resolver.lookup(&target("typo")).await,
        "no address was found for typo.example.test",
    );
    let diagnosis = resolver.diagnose(&target("api")).await;
    assert!(matches!(diagnosis.problems(), [Problem::NoRecords { .. }]));
    assert!(
        diagnosis
            .to_string()
            .contains("fix: have the server publish"),
        "{diagnosis}"
    );
    let diagnosis = resolver.diagnose(&target("typo")).await;
    assert!(matches!(
        diagnosis.problems(),
        [Problem::NoAddresses { .. }, Problem::NoRecords { .. }]
    ));

    server.set_fault(Fault::Down);
    let resolver = server.resolver().with_timeout(Duration::from_millis(50));
    assert_says(
        resolver.lookup(&target("api")).await,
        "did not answer in time",
    );
}

#[tokio::test]
async fn a_result_is_good_for_no_longer_than_its_ttl() {
    let server = server().await;
    let mut publisher = server
        .publisher(API)
        .unwrap()
        .with_ttl(Duration::from_secs(40));
    publisher.publish(&record(1, 1)).await.unwrap();
    assert!((1..=40).contains(&lookup(&server).await.valid_for().as_secs()));
}

#[tokio::test]
async fn without_the_index_a_record_that_names_no_address_goes_with_none() {
    let server = server().await;
    publish(
        &server,
        &[at(1, 1, &["0.0.0.0:4433"]), at(2, 2, &["0.0.0.0:4433"])],
    )
    .await;
    server.set_txt(&format!("_ff.{API}"), txt_set("unrelated"));
    let found = lookup(&server).await;
    assert_eq!(found.records().len(), 1);
    assert_eq!(tried(&found), [("127.0.0.1:4433".to_owned(), None)]);
}
