//! The keys, clock and transport parameters of a run. The same input always meets the same ones.

use std::{net::SocketAddr, sync::LazyLock, time::Duration};

use firstflight_record::{Credential, Delegation, Identity, Record, RecordBuilder};
use firstflight_session::{
    Limits, Side,
    codec::{Put, Reader},
};
use firstflight_testkit::TestClock;
use quinn_proto::transport_parameters::TransportParameters;

use crate::Input;

pub const DAY: Duration = Duration::from_secs(24 * 3600);
pub const ALPNS: [&[u8]; 2] = [b"one", b"two"];
pub const SERVER_SEED: [u8; 32] = [1; 32];

/// The identity that clients trust.
pub static SERVER: LazyLock<Identity> = LazyLock::new(|| Identity::from_seed(&SERVER_SEED));
/// The identity of a client that has one.
pub static USER: LazyLock<Identity> = LazyLock::new(|| Identity::from_seed(&[2; 32]));

static DELEGATED: LazyLock<Credential> = LazyLock::new(|| {
    let (node, now) = (Identity::from_seed(&[3; 32]), TestClock::START);
    let delegation = Delegation::issue(&*SERVER, node.id(), now - DAY, now + 7 * DAY).unwrap();
    Credential::from(node).with_delegation(delegation).unwrap()
});

/// The credential of [`SERVER`] itself, or of a node that it delegated to.
pub fn credential(is_delegated: bool) -> Credential {
    match is_delegated {
        true => DELEGATED.clone(),
        false => Credential::from(&*SERVER),
    }
}

pub fn address(host: u8) -> SocketAddr {
    SocketAddr::from(([192, 0, 2, host], 4433))
}

/// Transport parameters with the default limits.
pub fn parameters() -> TransportParameters {
    let (mut limits, mut bytes) = (Vec::new(), Vec::new());
    Limits::default().encode(&mut limits);
    let mut limits = Reader::new(&limits);
    for id in [4, 5, 6, 7, 8, 9, 0x20] {
        let mut value = Vec::new();
        value.put_varint(limits.varint("limit").unwrap());
        bytes.put_varint(id);
        bytes.put_vector(&value);
    }
    TransportParameters::read(Side::Client, &mut &*bytes).unwrap()
}

/// `record` with its sections edited, and signed again if `is_forged`.
pub fn forged(
    record: Record,
    is_forged: bool,
    credential: &Credential,
    input: &mut Input<'_>,
) -> Record {
    if !is_forged {
        return record;
    }
    let builder = rebuild(&record, |section| input.edited(section));
    builder.sign(credential).unwrap_or(record)
}

/// A record like `record`, with each section as `change` gives it.
pub fn rebuild(record: &Record, mut change: impl FnMut(&[u8]) -> Vec<u8>) -> RecordBuilder {
    let (not_before, not_after) = (record.not_before(), record.not_after());
    let builder = Record::builder(record.node_id(), record.serial(), not_before, not_after)
        .addresses(record.addresses().iter().copied())
        .alpns(record.alpns())
        .limits(record.limits());
    record.sections().fold(builder, |builder, (kind, section)| {
        builder.section(kind, change(section))
    })
}

/// Runs `future` in virtual time. Its tasks end with it.
pub fn block_on(future: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(future);
}
