//! The mock server's zone, and its answer to each message: RFC 1034 queries with aliases and
//! wildcards, and the kinds of RFC 2136 update that this crate sends.

use std::collections::BTreeMap;
use std::time::Duration;

use base64ct::{Base64, Encoding};
use firstflight_session::Env;
use hickory_proto::op::{Edns, Message, OpCode, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::rdata::tsig::{self, TsigError};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType, TSigResponseContext, TSigner};

use super::{Fault, Stats};
use crate::{TsigKey, Txt};

#[derive(Debug)]
pub(super) struct Zone {
    soa: Record,
    records: BTreeMap<Name, Vec<Record>>,
    pub(super) key: TsigKey,
    pub(super) key_file: String,
    pub(super) fault: Fault,
    pub(super) delay: Duration,
    pub(super) stats: Stats,
}

impl Zone {
    pub(super) fn new(origin: Name) -> Self {
        let secret = Base64::encode_string(&Env::default().random_bytes::<32>());
        let key_file = format!("key \"mock\" {{ algorithm hmac-sha256; secret \"{secret}\"; }};\n");
        let soa = SOA::new(origin.clone(), origin.clone(), 1, 3600, 600, 86_400, 3600);
        let soa = Record::from_rdata(origin.clone(), 3600, RData::SOA(soa));
        Self {
            records: [(origin, vec![soa.clone()])].into(),
            soa,
            key: TsigKey::parse(&key_file).expect("the key file is well formed"),
            key_file,
            fault: Fault::None,
            delay: Duration::ZERO,
            stats: Stats::default(),
        }
    }

    pub(super) fn get(&self, name: &Name, kind: RecordType) -> Vec<Record> {
        let records = self.records.get(name).into_iter().flatten();
        records
            .filter(|r| r.record_type() == kind)
            .cloned()
            .collect()
    }

    /// A duplicate is ignored, and so is anything beside an alias (RFC 2136, section 3.4.2.2).
    pub(super) fn add(&mut self, name: Name, ttl: u32, data: RData) {
        let records = self.records.entry(name.clone()).or_default();
        if !records
            .iter()
            .any(|r| r.data == data || r.record_type() == RecordType::CNAME)
        {
            records.push(Record::from_rdata(name, ttl, data));
        }
    }

    pub(super) fn remove(&mut self, name: &Name, kind: RecordType) {
        let mut records = self.records.remove(name).unwrap_or_default();
        records.retain(|record| record.record_type() != kind);
        if !records.is_empty() {
            self.records.insert(name.clone(), records);
        }
    }

    /// The answer to one message, or `None` for silence.
    pub(super) fn answer(&mut self, bytes: &[u8], udp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(bytes).ok()?;
        let query = request.queries.first()?;
        self.stats.udp_queries += usize::from(udp);
        match &self.fault {
            Fault::Down => return None,
            Fault::Ignore(start) if udp && query.name.to_ascii().starts_with(start) => return None,
            _ => {}
        }

        let mut answer = Message::response(request.id, request.op_code);
        answer.queries = request.queries.clone();
        answer.metadata.recursion_desired = request.recursion_desired;
        answer.metadata.recursion_available = true;
        let (authentic, signing) = self.authenticate(&request, bytes);
        answer.metadata.response_code = if request.signature.is_some() && !authentic {
            ResponseCode::NotAuth
        } else if !self.soa.name.zone_of(&query.name) {
            ResponseCode::Refused
        } else if request.op_code != OpCode::Update {
            answer.metadata.authoritative = true;
            self.query(query.name.clone(), query.query_type, &mut answer)
        } else if !authentic || self.fault == Fault::Refuse {
            ResponseCode::Refused
        } else {
            self.update(&request)
        };
        if request.op_code == OpCode::Update && self.fault == Fault::LoseUpdateAnswer {
            return None;
        }
        if udp {
            return self.fit_datagram(&request, answer);
        }
        if let Some(signing) = signing.filter(|_| self.fault != Fault::NoSignature) {
            answer.set_signature(signing.sign(&answer.to_vec().ok()?).ok()?);
        }
        answer.to_vec().ok()
    }

    fn fit_datagram(&mut self, request: &Message, mut answer: Message) -> Option<Vec<u8>> {
        if self.fault == Fault::Scramble {
            answer.answers.reverse();
            for record in &mut answer.answers {
                if let Some(Txt(strings)) = Txt::of(record) {
                    let strings = strings.concat().chunks(97).map(<[u8]>::to_vec).collect();
                    record.data = Txt(strings).to_rdata()?;
                }
            }
        }
        let mut limit = 512;
        if request.edns.is_some() && self.fault != Fault::NoEdns {
            limit = request.max_payload().min(1232).into();
            answer.set_edns(Edns::new());
        }
        let mut bytes = answer.to_vec().ok()?;
        if bytes.len() > limit {
            bytes = answer.truncate().to_vec().ok()?;
        }
        self.stats.largest_answer = self.stats.largest_answer.max(bytes.len());
        Some(bytes)
    }

    /// Whether the request is signed with the key, and how to sign the answer.
    fn authenticate(&self, request: &Message, bytes: &[u8]) -> (bool, Option<TSigResponseContext>) {
        let Ok((covered, signature)) = tsig::signed_bitmessage_to_buf(bytes, None, true) else {
            return (false, None);
        };
        let (key, id, now) = (&self.key, request.id, Env::default().clock.wall().as_secs());
        let mut secret = key.secret.to_vec();
        secret[0] ^= u8::from(self.fault == Fault::WrongSignature);
        let signer = TSigner::new(secret, key.algorithm.clone(), key.name.clone(), 300)
            .expect("the algorithm is supported");
        let tsig = signature.data;
        if signature.name != key.name || tsig.algorithm != key.algorithm {
            (
                false,
                Some(TSigResponseContext::unknown_key(id, now, signature.name)),
            )
        } else if key
            .algorithm
            .verify_mac(&key.secret, &covered, &tsig.mac)
            .is_err()
        {
            (
                false,
                Some(TSigResponseContext::bad_signature(id, now, signer)),
            )
        } else {
            let error = (tsig.time.abs_diff(now) > tsig.fudge.into()).then_some(TsigError::BadTime);
            (
                error.is_none(),
                Some(TSigResponseContext::new(id, now, signer, tsig.mac, error)),
            )
        }
    }

    fn exists(&self, name: &Name) -> bool {
        // In DNS order, a name's descendants come right after it.
        let next = self.records.range(name..).next();
        next.is_some_and(|(found, _)| name.zone_of(found))
    }

    /// The name whose records answer for `name`: itself, or a wildcard (RFC 4592, section 3.3.1).
    fn source(&self, name: &Name) -> Option<Name> {
        if self.exists(name) {
            return Some(name.clone());
        }
        let mut child = name.clone();
        while !self.exists(&child.base_name()) {
            child = child.base_name();
        }
        Some(child.into_wildcard()).filter(|wildcard| self.exists(wildcard))
    }

    fn query(&self, mut name: Name, kind: RecordType, answer: &mut Message) -> ResponseCode {
        for _ in 0..8 {
            let Some(source) = self.source(&name) else {
                answer.add_authority(self.soa.clone());
                return ResponseCode::NXDomain;
            };
            let mut records = self.get(&source, RecordType::CNAME);
            records.extend(self.get(&source, kind));
            records
                .iter_mut()
                .for_each(|record| record.name = name.clone());
            answer.add_answers(records.clone());
            match records.first().map(|record| &record.data) {
                Some(RData::CNAME(canonical)) => name = canonical.0.clone(),
                Some(_) => break,
                None => {
                    answer.add_authority(self.soa.clone());
                    break;
                }
            }
        }
        ResponseCode::NoError
    }

    fn update(&mut self, request: &Message) -> ResponseCode {
        for condition in &request.answers {
            let values = |records: &[Record]| {
                let here = records
                    .iter()
                    .filter(|record| record.name == condition.name);
                let mut values: Vec<_> = here.filter_map(Txt::of).collect();
                values.sort();
                values
            };
            if values(&self.get(&condition.name, RecordType::TXT)) != values(&request.answers) {
                return match condition.dns_class {
                    DNSClass::NONE => ResponseCode::YXRRSet,
                    _ => ResponseCode::NXRRSet,
                };
            }
        }
        for change in &request.authorities {
            match change.dns_class {
                DNSClass::ANY => self.remove(&change.name, change.record_type()),
                _ => self.add(change.name.clone(), change.ttl, change.data.clone()),
            }
        }
        self.stats.updates += 1;
        ResponseCode::NoError
    }
}
