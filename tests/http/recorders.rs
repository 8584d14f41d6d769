//! Collects the metrics, logs and logged keys of one test, which must run on one thread.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt::{self, Write},
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicU64, Ordering},
    },
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, SharedString, Unit};
use tracing::{Event, Metadata, field::Field, span};

/// Every series, as `name label=value ...`, and the names that have a description.
#[derive(Default)]
pub(crate) struct Metrics {
    series: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
    pub(crate) described: Mutex<Vec<String>>,
}

impl Metrics {
    pub(crate) fn count(&self, series: &str) -> u64 {
        let all = self.series.lock().unwrap();
        let value = all.get(&format!("firstflight_{series}"));
        value
            .unwrap_or_else(|| panic!("no {series} in {all:#?}"))
            .load(Ordering::Relaxed)
    }

    pub(crate) fn level(&self, series: &str) -> f64 {
        f64::from_bits(self.count(series))
    }

    pub(crate) fn series(&self) -> Vec<String> {
        self.series.lock().unwrap().keys().cloned().collect()
    }

    fn register(&self, key: &Key) -> Arc<AtomicU64> {
        let mut name = key.name().to_owned();
        for label in key.labels() {
            write!(name, " {}={}", label.key(), label.value()).unwrap();
        }
        self.series.lock().unwrap().entry(name).or_default().clone()
    }
}

impl metrics::Recorder for Metrics {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, _: SharedString) {
        self.described.lock().unwrap().push(name.as_str().into());
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.describe_counter(name, unit, help);
    }

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &metrics::Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &Key, _: &metrics::Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    fn register_histogram(&self, _: &Key, _: &metrics::Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[derive(Default)]
struct Log {
    spans: Vec<String>,
    entered: Vec<usize>,
    lines: Vec<String>,
}

thread_local! {
    static LOG: RefCell<Option<Log>> = const { RefCell::new(None) };
}

/// Starts to keep this thread's events, each after the spans that it is in. Nothing is escaped.
pub(crate) fn start_log() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Logger).unwrap());
    LOG.set(Some(Log::default()));
}

pub(crate) fn log() -> Vec<String> {
    with_log(|log| log.lines.clone())
}

fn with_log<T: Default>(action: impl FnOnce(&mut Log) -> T) -> T {
    let result = LOG.try_with(|log| log.borrow_mut().as_mut().map(action));
    result.ok().flatten().unwrap_or_default()
}

fn fields(text: &mut String) -> impl FnMut(&Field, &dyn fmt::Debug) {
    move |field, value| write!(text, " {field}={value:?}").unwrap()
}

struct Logger;

impl tracing::Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !["quinn", "h3"]
            .iter()
            .any(|other| metadata.target().starts_with(other))
    }

    fn new_span(&self, attributes: &span::Attributes<'_>) -> span::Id {
        let mut text = attributes.metadata().name().to_owned();
        attributes.record(&mut fields(&mut text));
        span::Id::from_u64(
            1 + with_log(|log| {
                log.spans.push(text);
                log.spans.len() as u64 - 1
            }),
        )
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut fields(&mut text));
        with_log(|log| {
            let spans: Vec<_> = log.entered.iter().map(|&span| &*log.spans[span]).collect();
            log.lines.push(format!("{}:{text}", spans.join("/")));
        });
    }

    fn enter(&self, span: &span::Id) {
        with_log(|log| log.entered.push(span.into_u64() as usize - 1));
    }

    fn exit(&self, _: &span::Id) {
        with_log(|log| log.entered.pop());
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
}

/// Secrets by their label and their connection's name.
#[derive(Debug, Default)]
pub(crate) struct Keys(pub(crate) Mutex<BTreeMap<SecretName, Vec<u8>>>);

/// A label and a client random.
type SecretName = (String, Vec<u8>);

impl firstflight::KeyLog for Keys {
    fn log(&self, label: &str, name: &[u8], secret: &[u8]) {
        self.0
            .lock()
            .unwrap()
            .insert((label.into(), name.into()), secret.into());
    }
}
