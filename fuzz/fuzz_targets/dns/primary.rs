//! Publishers whose primary server may lie under its key, behind a path that forges answers.
//!
//! Unless the server itself has lied, what is read is what the zone holds, and a record that was
//! published is there. Whatever it says, no value that is somebody else's is lost.

use std::sync::{Arc, Mutex};

use firstflight_dns::{Publisher, Rfc2136, TsigKey, TxtStore, ZonePublisher, fuzzing};
use firstflight_fuzz::{Input, Tape, tally};
use firstflight_session::Clock;
use firstflight_testkit::TestClock;
use hickory_proto::{
    op::{Message, OpCode, ResponseCode},
    rr::{
        DNSClass, Name, RData, Record, RecordType, TSigResponseContext, TSigner,
        rdata::{
            SOA,
            tsig::{TsigAlgorithm, TsigError},
        },
    },
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use crate::zone::{self, INDEX, NODES, SERVICE, Zone};

const KEY: &str = "hmac-sha256:key:c2VjcmV0IHNlY3JldCBzZWNyZXQ=";
const SECRET: &[u8] = b"secret secret secret";
const FOREIGN: &[u8] = b"v=spf1 -all";

struct Primary {
    zone: Zone,
    clock: TestClock,
    tape: Tape,
    /// How many answers pass before the next misdeed.
    wait: usize,
    earlier: Vec<Vec<u8>>,
    has_lied: bool,
}

pub(crate) async fn run(tape: Tape) {
    let (clock, names) = (TestClock::new(), [INDEX.into(), zone::part_name(0, 0)]);
    let mut zone = Zone::default();
    names.iter().for_each(|name| zone.add(name, FOREIGN));
    let primary = Arc::new(Mutex::new(Primary {
        zone,
        clock: clock.clone(),
        tape: tape.clone(),
        wait: tape.below(64),
        earlier: Vec::new(),
        has_lied: false,
    }));
    let shared = primary.clone();
    fuzzing::CONNECT.set(Some(Box::new(move || {
        let (near, far) = duplex(1 << 17);
        tokio::spawn(serve(shared.clone(), far));
        near
    })));

    // The hook takes all its connections. Its address is no socket's.
    let store = Rfc2136::new(([0; 4], 0).into(), TsigKey::parse(KEY).unwrap());
    let mut store = store.with_env(clock.env(1));
    let mut publishers = [2, 3].map(|seed| {
        let publisher = ZonePublisher::new(SERVICE, store.clone()).unwrap();
        publisher.with_env(clock.env(seed))
    });
    let truth = || Some(primary.lock().unwrap()).filter(|primary| !primary.has_lied);
    for _ in 0..4 {
        let (publisher, record) = (&mut publishers[tape.below(2)], &NODES[tape.below(5)]);
        let result = match tape.below(8) {
            0..3 => store.read(&names).await.map(|sets| {
                for (name, set) in names.iter().zip(sets) {
                    let values = Vec::from_iter(set.values.iter().map(|txt| txt.0.concat()));
                    assert!(truth().is_none_or(|truth| truth.zone.values(name) == values));
                }
                "read"
            }),
            3 | 4 => publisher.publish(record).await.map(|()| {
                assert!(truth().is_none_or(|truth| truth.zone.holds(record)));
                "published"
            }),
            5 => (publisher.withdraw(record.node_id()).await).map(|()| "withdrawn"),
            6 => {
                clock.suspend(tape.read(|input| input.duration()));
                publisher.clear_expired().await.map(|_| "swept")
            }
            _ => {
                let (at, head) = (tape.below(2), zone::parts(record, b"x").remove(0));
                let sample = [zone::index(&[0x40]), head];
                let mut value = tape.read(|input| input.edited(sample[at].as_bytes()));
                // Each slot in an index costs a signed question.
                value.truncate([16, 255][at]);
                primary.lock().unwrap().zone.add(&names[at], value);
                Ok("littered")
            }
        };
        match result {
            Ok(done) if truth().is_none() => tally::count(&format!("{done} after a signed lie")),
            Ok(done) => tally::count(done),
            Err(error) => tally::variant(&error),
        }
        let zone = &primary.lock().unwrap().zone;
        assert!((names.iter()).all(|name| zone.values(name).contains(&FOREIGN.into())));
        if tape.is_empty() {
            break;
        }
    }
}

async fn serve(primary: Arc<Mutex<Primary>>, mut stream: DuplexStream) -> std::io::Result<()> {
    let mut held = Vec::new();
    loop {
        let mut request = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut request).await?;
        let request = Message::from_vec(&request).unwrap();
        let (wire, is_held) = primary.lock().unwrap().respond(&request);
        held.splice(..0, wire);
        if !is_held {
            stream.write_all(&std::mem::take(&mut held)).await?;
        }
    }
}

impl Primary {
    /// The bytes for the stream, and whether the next answer's go first.
    fn respond(&mut self, request: &Message) -> (Vec<u8>, bool) {
        let tape = self.tape.clone();
        let mut misdeed = 0;
        self.wait = self.wait.checked_sub(1).unwrap_or_else(|| {
            misdeed = tape.below(12);
            tape.below(64)
        });
        let mut signing = Signing {
            secret: SECRET,
            time: self.clock.wall().as_secs(),
            request_mac: request.signature().unwrap().data.mac.clone(),
            error: None,
        };
        // A forger stops the request, and answers from a zone of its own.
        let mut forged = self.zone.clone();
        forged.add(INDEX, "forged");
        let zone = match misdeed {
            1..=6 => &mut forged,
            _ => &mut self.zone,
        };
        let mut answer = answer(zone, request);
        match misdeed {
            1 => signing.secret = b"another secret",
            2 => signing.time += 301 + tape.read(|input| input.duration().as_secs()),
            3 => signing.request_mac.reverse(),
            4 => signing.error = Some(TsigError::from(15 + tape.below(9) as u16)),
            7 => {
                let bytes = tape.read(|input| input.edited(&answer.to_vec().unwrap()));
                answer = Message::from_vec(&bytes).unwrap_or(answer);
                self.has_lied = true;
            }
            _ => {}
        }
        let mut bytes = match misdeed {
            5 => answer.to_vec().unwrap(),
            6 if !self.earlier.is_empty() => tape.read(|input| input.pick(&self.earlier).clone()),
            6 => Vec::new(),
            _ => signing.sign(answer).unwrap_or_default(),
        };
        match misdeed {
            0 => self.earlier.push(bytes.clone()),
            1..=6 => bytes = tape.read(|input| disguise(&bytes, request.id, input)),
            8 => bytes = tape.read(|input| input.edited(&bytes)),
            _ => {}
        }
        let mut wire = [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat();
        match misdeed {
            9 => wire = tape.read(|input| input.edited(&wire)),
            10 => wire = wire.repeat(2),
            _ => {}
        }
        (wire, misdeed == 11)
    }
}

/// `bytes` with the id that the client waits for, and some edits.
fn disguise(bytes: &[u8], id: u16, input: &mut Input<'_>) -> Vec<u8> {
    input.edited(&[&id.to_be_bytes(), bytes.get(2..).unwrap_or_default()].concat())
}

struct Signing {
    secret: &'static [u8],
    time: u64,
    request_mac: Vec<u8>,
    error: Option<TsigError>,
}

impl Signing {
    fn sign(self, mut answer: Message) -> Option<Vec<u8>> {
        let name = Name::from_ascii("key.").unwrap();
        let signer = TSigner::new(self.secret.into(), TsigAlgorithm::HmacSha256, name, 300);
        let (signer, mac) = (signer.unwrap(), self.request_mac);
        let context = match self.error {
            Some(TsigError::BadKey | TsigError::BadSig) => {
                TSigResponseContext::bad_signature(answer.id, self.time, signer)
            }
            error => TSigResponseContext::new(answer.id, self.time, signer, mac, error),
        };
        answer.set_signature(context.sign(&answer.to_vec().ok()?).ok()?);
        answer.to_vec().ok()
    }
}

fn answer(zone: &mut Zone, request: &Message) -> Message {
    let mut answer = Message::response(request.id, request.op_code);
    answer.queries = request.queries.clone();
    answer.metadata.authoritative = true;
    let query = &request.queries[0];
    if request.op_code == OpCode::Update {
        answer.metadata.response_code = update(zone, request);
    } else if query.query_type == RecordType::TXT {
        let values = zone.values(&query.name.to_ascii());
        answer.add_answers(values.iter().map(|value| zone::txt(&query.name, value)));
    } else {
        let apex = Name::from_ascii("example.test.").unwrap();
        let soa = SOA::new(apex.clone(), apex.clone(), 1, 60, 60, 60, 60);
        answer.add_authority(Record::from_rdata(apex, 60, RData::SOA(soa)));
    }
    answer
}

/// RFC 2136, for conditions on whole sets of TXT values.
fn update(zone: &mut Zone, request: &Message) -> ResponseCode {
    let value = |record: &Record| match &record.data {
        RData::TXT(txt) => Some(txt.txt_data.concat()),
        _ => None,
    };
    for condition in &request.answers {
        let same = request.answers.iter().filter(|r| r.name == condition.name);
        if Vec::from_iter(same.filter_map(value)) != zone.values(&condition.name.to_ascii()) {
            return ResponseCode::NXRRSet;
        }
    }
    for change in &request.authorities {
        match change.dns_class {
            DNSClass::ANY => drop(zone.0.remove(&change.name.to_ascii())),
            _ => zone.add(&change.name.to_ascii(), value(change).unwrap()),
        }
    }
    ResponseCode::NoError
}
