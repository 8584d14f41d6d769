//! A delegation, a service record, and that record in DNS.

use std::time::Duration;

use firstflight_dns::Publisher;
use firstflight_dns::mock::MockServer;
use firstflight_record::{Credential, Delegation, Record};
use firstflight_session::Version;
use firstflight_session::delivery::NodeId;
use firstflight_testkit::{SeededRandom, TestClock, env};

use crate::handshakes::limits;
use crate::sheet::Sheet;

/// A delegated node's record, with a section of `len` bytes that no handshake reads.
fn record(sheet: &Sheet, len: usize) -> Record {
    let (service, node) = (sheet.identity("service", 1), sheet.identity("node", 3));
    sheet.text("service_id_as_text", service.id());
    let (now, hour) = (TestClock::START, Duration::from_secs(3600));
    let delegation = Delegation::issue(&service, node.id(), now - hour, now + 48 * hour).unwrap();
    let mut encoded = Vec::new();
    delegation.encode(&mut encoded);
    sheet.bytes("delegation", encoded);

    let record = Record::builder(NodeId([7; 16]), 42, now, now + hour)
        .addresses(["192.0.2.1:4433", "[2001:db8::1]:443"].map(|text| text.parse().unwrap()))
        .alpns(["echo", "h3"])
        .limits(limits())
        .section(Version(9), SeededRandom::new(1).bytes(len))
        .sign(&Credential::from(node).with_delegation(delegation).unwrap())
        .unwrap();
    sheet.bytes("record", record.as_bytes());
    sheet.bytes("record_id", record.record_id().as_bytes());
    record
}

#[test]
fn service_record() {
    let sheet = Sheet::default();
    sheet.case("a delegated node");
    record(&sheet, 4);
    sheet.pin("record");
}

#[tokio::test]
async fn dns_layout() {
    let sheet = Sheet::default();
    sheet.case("one node, whose record has two parts");
    let record = record(&sheet, 500);
    let server = MockServer::start("example.test").await.unwrap();
    let publisher = server.publisher("api.example.test").unwrap();
    publisher.with_env(env(1)).publish(&record).await.unwrap();
    for label in ["", "0-0.", "0-1.", "0-2.", "0-3.", "0-4.", "0-5."] {
        let name = format!("{label}_ff.api.example.test");
        let set = server.txt(&name);
        assert_eq!(set.values.len(), 1, "{name}");
        sheet.text(name, str::from_utf8(&set.values[0].0.concat()).unwrap());
    }
    sheet.pin("dns");
}
