//! What was sent and what arrived. It judges each delivery and each result as it happens.

use std::{
    collections::BTreeMap,
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use firstflight::{Bytes, Error, Id};
use firstflight_testkit::{Datagram, SeededRandom};
use tokio::time::Instant;

use crate::lock;

/// A request starts with its number, in this many bytes.
pub(crate) const HEADER: usize = 8;
pub(crate) const MAX_LEN: usize = 80_000;

/// Every message is a piece of this.
static NOISE: LazyLock<Bytes> = LazyLock::new(|| SeededRandom::new(0).bytes(2 * MAX_LEN).into());

/// How often each kind of thing happened.
pub(crate) type Tally = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) events: Vec<String>,
    pub(crate) violations: Vec<String>,
    pub(crate) tally: Tally,
}

/// A request, and what its handler is to do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Order {
    pub(crate) number: usize,
    pub(crate) len: usize,
    pub(crate) reply_len: usize,
    pub(crate) work: Duration,
    pub(crate) is_idempotent: bool,
    /// Its stream is dropped unfinished, so it must never look whole.
    pub(crate) is_abandoned: bool,
    pub(crate) client: Option<Id>,
}

impl Order {
    pub(crate) fn request(&self) -> Bytes {
        let header = (self.number as u64).to_be_bytes();
        [&header, &NOISE[2 * self.number..][..self.len]]
            .concat()
            .into()
    }

    pub(crate) fn reply(&self) -> Bytes {
        let start = 2 * self.number + 1;
        NOISE.slice(start..start + self.reply_len)
    }
}

struct Entry {
    order: Order,
    deliveries: u32,
    is_disowned: bool,
}

#[derive(Clone)]
pub(crate) struct Journal(Arc<Mutex<State>>);

struct State {
    start: Instant,
    entries: Vec<Entry>,
    /// The time, route and length of every datagram so far. rustls and quinn's tokens and connection
    /// ids draw on the system's randomness, so the bytes differ between runs.
    traffic: DefaultHasher,
    report: Report,
}

impl Journal {
    pub(crate) fn new() -> Self {
        LazyLock::force(&NOISE);
        Self(Arc::new(Mutex::new(State {
            start: Instant::now(),
            entries: Vec::new(),
            traffic: DefaultHasher::new(),
            report: Report::default(),
        })))
    }

    pub(crate) fn note(&self, event: impl Display) {
        let mut state = lock(&self.0);
        let (time, traffic) = (state.start.elapsed(), state.traffic.finish() as u32);
        let line = format!("{:9.3} {traffic:08x} {event}", time.as_secs_f64());
        state.report.events.push(line);
    }

    pub(crate) fn count(&self, kind: &'static str) {
        *lock(&self.0).report.tally.entry(kind).or_default() += 1;
    }

    pub(crate) fn require(&self, holds: bool, violation: impl Display) {
        if !holds {
            self.note(format_args!("VIOLATION: {violation}"));
            lock(&self.0).report.violations.push(violation.to_string());
        }
    }

    pub(crate) fn saw(&self, datagram: &Datagram) {
        let route = (datagram.source, datagram.destination);
        (datagram.time, route, datagram.payload.len()).hash(&mut lock(&self.0).traffic);
    }

    /// Gives `order` its number.
    pub(crate) fn place(&self, mut order: Order) -> Order {
        let entries = &mut lock(&self.0).entries;
        order.number = entries.len();
        entries.push(Entry {
            order,
            deliveries: 0,
            is_disowned: false,
        });
        order
    }

    /// An application has been given the start of a request.
    pub(crate) fn delivered(&self, node: usize, start: &[u8], peer: Option<Id>) -> Option<Order> {
        let number = start.first_chunk().map(|bytes| u64::from_be_bytes(*bytes));
        let mut state = lock(&self.0);
        let entry = number.and_then(|number| state.entries.get_mut(number as usize));
        let found = entry.map(|entry| {
            entry.deliveries += 1;
            (entry.order, entry.deliveries, entry.is_disowned)
        });
        drop(state);
        self.require(found.is_some(), "a request arrived that nobody sent");
        let (order, deliveries, is_disowned) = found?;
        let n = order.number;
        self.note(format_args!("#{n} reaches node {node}"));
        if deliveries > 1 {
            self.count("idempotent and run again");
            self.require(order.is_idempotent, format_args!("#{n} arrived twice"));
        }
        self.require(
            !is_disowned,
            format_args!("#{n} arrived after NotDelivered"),
        );
        self.require(
            peer == order.client,
            format_args!("#{n} came from the wrong client"),
        );
        Some(order)
    }

    /// An application has read a request to its end.
    pub(crate) fn read_whole(&self, order: &Order, request: &[u8]) {
        self.require(
            !order.is_abandoned && order.request() == request,
            format_args!("#{} arrived cut or changed", order.number),
        );
    }

    /// A client has its result. Returns whether that was a reply.
    pub(crate) fn ended(&self, order: &Order, result: Result<Bytes, Error>) -> bool {
        let n = order.number;
        let is_disowned = matches!(result, Err(Error::NotDelivered(_)));
        let deliveries = {
            let entry = &mut lock(&self.0).entries[n];
            entry.is_disowned = is_disowned;
            entry.deliveries
        };
        match &result {
            Ok(reply) => {
                self.note(format_args!("#{n} is answered"));
                self.require(
                    deliveries > 0 && *reply == order.reply(),
                    format_args!("#{n} got the wrong reply"),
                );
            }
            Err(error) => {
                self.note(format_args!("#{n} fails: {error}"));
                self.require(
                    !is_disowned || deliveries == 0,
                    format_args!("#{n} arrived, and yet was {error}"),
                );
                self.count(match error {
                    Error::NotDelivered(_) => "not delivered",
                    Error::OutcomeUnknown(_) => "outcome unknown",
                    _ => "failed",
                });
            }
        }
        result.is_ok()
    }

    /// The memory that the journal itself holds, which no check should count.
    pub(crate) fn bytes(&self) -> usize {
        let state = lock(&self.0);
        let events = &state.report.events;
        events.iter().map(String::capacity).sum::<usize>()
            + events.capacity() * size_of::<String>()
            + state.entries.capacity() * size_of::<Entry>()
    }

    pub(crate) fn report(&self) -> Report {
        std::mem::take(&mut lock(&self.0).report)
    }
}
