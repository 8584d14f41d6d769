//! A zone's TXT values, laid out from `docs/dns.md` and not by the code under test.

use std::{collections::BTreeMap, net::SocketAddr, sync::LazyLock};

use base64ct::{Base64Unpadded, Encoding};
use firstflight_fuzz::{
    samples::RECORDS,
    world::{DAY, USER, address, credential},
};
use firstflight_record::{Credential, Record, RecordId};
use firstflight_session::{Version, delivery::NodeId};
use firstflight_testkit::TestClock;
use hickory_proto::rr::{self, Name, RData, rdata::TXT};

pub(crate) const SERVICE: &str = "api.example.test.";
pub(crate) const INDEX: &str = "_ff.api.example.test.";

/// The only genuine records: of several sizes, renewed, expired, with no address, and of others.
pub(crate) static NODES: LazyLock<[Record; 8]> = LazyLock::new(|| {
    let (now, own) = (TestClock::START, credential(false));
    let record = |node, serial, address, padding, end, signer: &Credential| {
        let record = Record::builder(NodeId([node; 16]), serial, now - DAY, end)
            .addresses([address])
            .section(Version(5), vec![0; padding]);
        record.sign(signer).unwrap()
    };
    let anywhere = SocketAddr::from(([0; 4], 4433));
    [
        record(1, 1, address(1), 1, now + DAY, &own),
        record(2, 1, address(2), 1500, now + DAY, &credential(true)),
        record(3, 1, anywhere, 1, now + DAY, &own),
        record(4, 1, address(1), 1, now + DAY, &own),
        record(1, 2, address(5), 700, now + 2 * DAY, &own),
        record(5, 1, address(6), 1, now - DAY / 2, &own),
        record(6, 1, address(7), 1, now + DAY, &Credential::from(&*USER)),
        RECORDS[2].0.clone(),
    ]
});

#[derive(Clone, Default)]
pub(crate) struct Zone(pub(crate) BTreeMap<String, Vec<Vec<u8>>>);

impl Zone {
    pub(crate) fn values(&self, name: &str) -> Vec<Vec<u8>> {
        self.0.get(name).cloned().unwrap_or_default()
    }

    pub(crate) fn add(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        let (values, value) = (self.0.entry(name.into()).or_default(), value.into());
        if !values.contains(&value) {
            values.push(value);
        }
    }

    /// Whether some slot has all of `record`.
    pub(crate) fn holds(&self, record: &Record) -> bool {
        let parts = parts(record, record.as_bytes());
        let mut slots = self.0.keys().filter_map(|name| name.split_once("-0."));
        slots.any(|(slot, _)| {
            let is_there = |(part, text): (usize, &String)| {
                (self.values(&part_name(slot, part))).contains(&text.clone().into())
            };
            parts.iter().enumerate().all(is_there)
        })
    }
}

pub(crate) fn part_name(slot: impl std::fmt::Display, part: usize) -> String {
    format!("{slot}-{part}.{INDEX}")
}

pub(crate) fn index(bitmap: &[u8]) -> String {
    format!("ff1 index 6 {}", Base64Unpadded::encode_string(bitmap))
}

/// The values that carry `bytes` under the node and the expiry of `record`, with a tag that fits.
pub(crate) fn parts(record: &Record, bytes: &[u8]) -> Vec<String> {
    let tag = u128::from_be_bytes(*RecordId::of(bytes).as_bytes()) >> 64;
    let node = u128::from_be_bytes(record.node_id().0);
    let (count, end) = (bytes.len().div_ceil(690), record.not_after().as_secs());
    let text = |(part, data)| match (part, Base64Unpadded::encode_string(data)) {
        (0, data) => format!("ff1 head {tag:016x} {count} {node:032x} {end} {data}"),
        (_, data) => format!("ff1 more {tag:016x} {data}"),
    };
    bytes.chunks(690).enumerate().map(text).collect()
}

pub(crate) fn txt(name: &Name, value: &[u8]) -> rr::Record {
    let value = &value[..value.len().min(60_000)];
    let strings = value.chunks(255).chain(value.is_empty().then_some(value));
    rr::Record::from_rdata(name.clone(), 60, RData::TXT(TXT::try_new(strings).unwrap()))
}
