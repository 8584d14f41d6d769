//! A lookup or a diagnosis through a resolver that lies, dawdles and fails, answer by answer.
//!
//! It must end in time, ask a bounded number of questions, and give only records that the target
//! signed and that are valid now. If nothing lied, it must find them.

use std::{
    cell::Cell,
    collections::BTreeSet,
    rc::Rc,
    sync::LazyLock,
    time::{Duration, Instant},
};

use firstflight_dns::{Found, Resolver, fuzzing};
use firstflight_fuzz::{
    Input, Tape,
    samples::ROOTS,
    tally,
    world::{SERVER, address},
};
use firstflight_record::Target;
use firstflight_testkit::TestClock;
use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata::CNAME},
};
use hickory_resolver::{
    lookup::Lookup,
    net::{NetError, NoRecords},
};

use crate::zone::{self, INDEX, NODES, SERVICE, Zone};

const TIMEOUT: Duration = Duration::from_secs(5);

/// The hook takes all its questions. Its address is no socket's.
static RESOLVER: LazyLock<Resolver> = LazyLock::new(|| {
    let resolver = Resolver::new([([0; 4], 0).into()]).unwrap();
    resolver.with_timeout(TIMEOUT)
});

pub(crate) async fn run(tape: Tape) {
    let [diagnoses, is_named, has_port, lacks_roots, ..] = tape.read(|input| input.flags());
    let (zone, first) = tape.read(fill);
    let (asked, has_lied) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
    let (count, lied) = (asked.clone(), has_lied.clone());
    fuzzing::LOOKUP.set(Some(Box::new(move |name, kind| {
        count.set(count.get() + 1);
        let misdeed = tape.below(16);
        lied.set(lied.get() || misdeed > 0);
        let (delay, answer) = tape.read(|input| answer(&zone, name, kind, misdeed, input));
        Box::pin(async move {
            tokio::time::sleep(delay).await;
            answer
        })
    })));

    let id = format!("{}@", SERVER.id());
    let (id, port) = (if is_named { "" } else { &id }, [":1", ""]);
    let target = format!("{id}api.example.test{}", port[usize::from(!has_port)]);
    let target: Target = target.parse().unwrap();
    let mut resolver = RESOLVER.clone().with_env(TestClock::new().env(1));
    if !lacks_roots {
        resolver = resolver.with_roots(ROOTS.clone());
    }
    let start = tokio::time::Instant::now();
    let found = if diagnoses {
        let diagnosis = resolver.diagnose(&target).await;
        assert!(!diagnosis.to_string().contains('\x1b'));
        Some(diagnosis.found().clone())
    } else {
        tally::parsed("lookup", resolver.lookup(&target).await)
    };
    assert!(start.elapsed() <= TIMEOUT + Duration::from_millis(1));
    // Addresses over UDP and TCP, two names' indexes and first slots, and the slots picked.
    let slots = if diagnoses { 256 } else { 3 };
    assert!(asked.get() <= 4 + 2 * 7 + 6 * slots);

    if !has_lied.get() && first == Some(0) && !is_named && !has_port {
        assert!(!found.as_ref().unwrap().records().is_empty());
        tally::count("honest lookup");
    }
    if let Some(found) = found {
        check(&found, &target, has_lied.get());
    }
}

/// A zone with a few slots, of which some have forgeries, and the node that is whole in slot 0.
fn fill(input: &mut Input<'_>) -> (Zone, Option<usize>) {
    let (mut zone, mut first, slots) = (Zone::default(), None, 1 + input.below(6));
    for slot in 0..slots {
        let (node, is_forged) = (input.below(NODES.len()), input.below(8) == 1);
        let mut bytes = NODES[node].as_bytes().to_vec();
        if is_forged {
            bytes = input.edited(&bytes);
        } else if slot == 0 {
            first = Some(node);
        }
        for (part, text) in zone::parts(&NODES[node], &bytes).into_iter().enumerate() {
            zone.add(&zone::part_name(slot, part), text);
        }
    }
    zone.add(INDEX, zone::index(&[0xff << (8 - slots)]));
    (zone, first)
}

fn answer(
    zone: &Zone,
    name: Name,
    kind: RecordType,
    misdeed: usize,
    input: &mut Input<'_>,
) -> (Duration, Result<Lookup, NetError>) {
    // The zone answers under any alias's name too.
    let asked = name.to_ascii();
    let key = asked.split_once("_ff.").map(|(part, _)| part);
    let mut values = zone.values(&format!("{}{INDEX}", key.unwrap_or(SERVICE)));
    let (mut records, mut owner) = (Vec::new(), name.clone());
    let (mut delay, mut hosts) = (Duration::from_millis(10), 1);
    match misdeed {
        1 => return (delay, Err(NetError::Truncated)),
        2 => return (delay, Err(NetError::Timeout)),
        3 => delay = input.duration(),
        4 => (values, hosts) = (Vec::new(), 0),
        5 => values = values.iter().map(|value| input.edited(value)).collect(),
        6 => values.insert(0, input.edited(&values.concat())),
        7 => values = input.pick(&Vec::from_iter(zone.0.values())).to_vec(),
        8 => values.extend(input.pick(&Vec::from_iter(zone.0.values())).to_vec()),
        9 => values = vec![zone::index(&input.edited(&[0x80])).into()],
        10 => hosts = input.u8(),
        11 => {
            let labels = input.edited(b"other.example.test");
            owner = Name::from_labels(labels.split(|&byte| byte == b'.')).unwrap_or(owner);
            let alias = RData::CNAME(CNAME(owner.clone()));
            records.push(Record::from_rdata(name.clone(), 60, alias));
        }
        _ => {}
    }
    let host = |host| match kind {
        RecordType::A => address(host).ip(),
        _ => [0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()].into(),
    };
    let host = |n| Record::from_rdata(owner.clone(), 60, host(n).into());
    match kind {
        RecordType::TXT => records.extend(values.iter().map(|value| zone::txt(&owner, value))),
        _ => records.extend((1..=hosts).map(host)),
    }
    let (query, until) = (Query::query(name, kind), Instant::now() + 12 * TIMEOUT);
    let answer = match records.is_empty() {
        true => Err(NoRecords::new(query, ResponseCode::NXDomain).into()),
        false => Ok(Lookup::new_with_deadline(query, records, until)),
    };
    (delay, answer)
}

fn check(found: &Found, target: &Target, has_lied: bool) {
    let trusted = match target.ids() {
        [] => &NODES[7..],
        _ => &NODES[..5],
    };
    assert!(found.records().iter().all(|found| trusted.contains(found)));
    let nodes = BTreeSet::from_iter(found.records().iter().map(|record| record.node_id().0));
    assert_eq!(nodes.len(), found.records().len());
    assert!(found.addresses().len() <= 2 * 64);

    let candidates = found.candidates();
    let addresses = BTreeSet::from_iter(candidates.iter().map(|candidate| candidate.address));
    assert_eq!(addresses.len(), candidates.len());
    for candidate in candidates {
        assert!(target.port().is_none_or(|p| p == candidate.address.port()));
        if let Some(record) = candidate.record {
            let is_alone = record == NODES[2] && found.nodes() == 1;
            assert!(is_alone || record.addresses().contains(&candidate.address));
        }
    }
    if has_lied && !found.records().is_empty() {
        tally::count("record found after a lie");
    }
    for problem in found.problems() {
        tally::variant(problem);
    }
}
