//! Compares contenders on a noisy machine.
//!
//! The contenders take turns, so that a slow spell hits them all, and a ratio is taken within each
//! round. A table shows medians, and for ratios the middle half of the rounds as well.
//!
//! ```
//! # use std::time::Duration;
//! use firstflight_testkit::{bench, tls};
//!
//! let table = bench::Table::new("Handshakes", bench::HANDSHAKE_COLUMNS)
//!     .row("TLS", bench::handshake(tls::setup(tls::Mode::ServerOnly)))
//!     .row("mutual TLS", bench::handshake(tls::setup(tls::Mode::Mutual)))
//!     .against("TLS");
//! println!("{}", table.run(Duration::from_millis(10)));
//! ```

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use firstflight_session::{
    ClientHandshake, HandshakeError, Output, ServerHandshake, Session, Version,
};
use rand_chacha::ChaCha8Rng;
use rand_core::{Rng, SeedableRng};

use crate::{Link, Pair, Setup, lock};

/// The columns that [`handshake`] and [`request`] fill.
pub const HANDSHAKE_COLUMNS: [&str; 4] = ["client µs", "server µs", "both µs", "bytes"];
/// The columns that [`bulk`] fills.
pub const BULK_COLUMNS: [&str; 2] = ["MB per CPU second", "bytes sent per kB"];

const MIN_ROUNDS: usize = 5;
const DELAY: Duration = Duration::from_millis(1);

/// `full` under `cargo bench`. With `--quick`, or under `cargo test`, it is zero, which gives a
/// table its fewest rounds.
pub fn budget(full: Duration) -> Duration {
    let has = |flag| std::env::args_os().any(|argument| argument == flag);
    if has("--bench") && !has("--quick") {
        full
    } else {
        Duration::ZERO
    }
}

/// The CPU time that this thread has used. Where the system does not say, it is the time on the
/// wall.
pub fn thread_cpu_time() -> Duration {
    #[cfg(any(target_os = "linux", target_os = "macos", target_os = "freebsd"))]
    {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(time).expect("CPU time is not negative")
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos", target_os = "freebsd")))]
    {
        static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        START.elapsed()
    }
}

/// The CPU time of one call of `work`, in microseconds.
pub fn micros<T>(work: impl FnOnce() -> T) -> f64 {
    let before = thread_cpu_time();
    std::hint::black_box(work());
    (thread_cpu_time() - before).as_secs_f64() * 1e6
}

/// A contender that measures one connection a round. The cost includes what follows unasked, such as
/// tickets.
pub fn handshake(setup: Setup) -> impl FnMut() -> [f64; 4] {
    connections(setup, |pair| pair.connect().expect("the handshake failed"))
}

/// Like [`handshake`], with a 28-byte request and a 58-byte reply, each sent as early as it can be.
pub fn request(setup: Setup) -> impl FnMut() -> [f64; 4] {
    connections(setup, |pair| {
        _ = pair
            .request(&[1; 28], &[2; 58])
            .expect("the request failed")
    })
}

/// For [`connections`] and [`newcomers`]: a request whose reply takes this many round trips.
///
/// # Panics
/// If it takes another number twice in a row. Once may be a first meeting, or a false positive.
pub fn reply_in(round_trips: u128) -> impl FnMut(&mut Pair) {
    let mut was_right = true;
    move |pair| {
        let waited = pair
            .request(&[1; 28], &[2; 58])
            .expect("the request failed");
        let is_right = waited.as_micros() / (2 * DELAY).as_micros() == round_trips;
        assert!(
            is_right || was_right,
            "the reply took {waited:?}, which is not {round_trips} round trips"
        );
        was_right = is_right;
    }
}

/// Like [`connections`], with a new client from `make` each time. Nobody is charged for `make`.
pub fn newcomers<C: ClientHandshake>(
    mut make: impl FnMut() -> C,
    server: Arc<dyn ServerHandshake>,
    mut connect: impl FnMut(&mut Pair),
) -> impl FnMut() -> [f64; 4] {
    let client = Arc::new(Newcomer(Mutex::new(Arc::new(make()))));
    connections(Setup::shared(client.clone(), server), move |pair| {
        *lock(&client.0) = Arc::new(make());
        connect(pair);
    })
}

struct Newcomer<C>(Mutex<Arc<C>>);

impl<C: ClientHandshake> ClientHandshake for Newcomer<C> {
    fn version(&self) -> Version {
        lock(&self.0).version()
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        lock(&self.0).clone().start(name, parameters, out)
    }
}

/// A contender that lets `connect` make the connections, for rows that prepare or check something.
/// Each round has one to warm the caches, and one that counts.
pub fn connections(setup: Setup, mut connect: impl FnMut(&mut Pair)) -> impl FnMut() -> [f64; 4] {
    let mut transport = quinn::TransportConfig::default();
    transport.mtu_discovery_config(None);
    let mut pair = Pair::new(1, Link::new(DELAY), setup.with_transport(transport));
    move || {
        // Only the second counts. Otherwise a row would gain from others that run the same code.
        let [_, (client, server)] = [(); 2].map(|()| {
            connect(&mut pair);
            pair.run_for(50 * DELAY).expect("the connection ended");
            (pair.client.take_cost(), pair.server.take_cost())
        });
        let [client_cpu, server_cpu] = [client, server].map(|cost| cost.cpu.as_secs_f64() * 1e6);
        [
            client_cpu,
            server_cpu,
            client_cpu + server_cpu,
            (client.bytes + server.bytes) as f64,
        ]
    }
}

/// A contender that moves 4 MB a round over one connection. The CPU time is that of both sides
/// together.
pub fn bulk(setup: Setup) -> impl FnMut() -> [f64; 2] {
    let data = Bytes::from(vec![0x5a; 4_000_000]);
    let mut pair = Pair::new(1, Link::new(DELAY), setup);
    pair.connect().expect("the handshake failed");
    move || {
        pair.transfer(&data).expect("the transfer failed");
        let (client, server) = (pair.client.take_cost(), pair.server.take_cost());
        let bytes = data.len() as f64;
        [
            bytes / 1e6 / (client.cpu + server.cpu).as_secs_f64(),
            client.bytes as f64 * 1e3 / bytes,
        ]
    }
}

/// What a figure should reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// This or less.
    AtMost(f64),
    /// This or more.
    AtLeast(f64),
}

impl Target {
    /// The target, and whether `figure` meets it.
    pub fn judge(self, figure: f64) -> String {
        let (sign, bound, is_met) = match self {
            Self::AtMost(bound) => ('≤', bound, figure <= bound),
            Self::AtLeast(bound) => ('≥', bound, figure >= bound),
        };
        let outcome = if is_met { "met" } else { "MISSED" };
        format!("target {sign} {bound}: {outcome}")
    }
}

/// Contenders that each give `N` measurements a round.
pub struct Table<'a, const N: usize> {
    report: Report<N>,
    contenders: Vec<Box<dyn FnMut() -> [f64; N] + 'a>>,
}

/// What a [`Table`] measured. It displays as a table.
#[derive(Debug)]
pub struct Report<const N: usize> {
    title: String,
    columns: [&'static str; N],
    rows: Vec<Row<N>>,
}

#[derive(Debug)]
struct Row<const N: usize> {
    name: String,
    baselines: Vec<usize>,
    /// Each with its baseline and its column.
    targets: Vec<(Target, usize, usize)>,
    rounds: Vec<[f64; N]>,
}

impl<'a, const N: usize> Table<'a, N> {
    /// A table with no rows.
    pub fn new(title: impl Into<String>, columns: [&'static str; N]) -> Self {
        Self {
            report: Report {
                title: title.into(),
                columns,
                rows: Vec::new(),
            },
            contenders: Vec::new(),
        }
    }

    /// Adds a contender.
    pub fn row(
        mut self,
        name: impl Into<String>,
        contender: impl FnMut() -> [f64; N] + 'a,
    ) -> Self {
        self.report.rows.push(Row {
            name: name.into(),
            baselines: Vec::new(),
            targets: Vec::new(),
            rounds: Vec::new(),
        });
        self.contenders.push(Box::new(contender));
        self
    }

    /// Shows the last row as a multiple of an earlier one.
    ///
    /// # Panics
    /// If no row has that name.
    pub fn against(mut self, baseline: &str) -> Self {
        let rows = &mut self.report.rows;
        let index = rows
            .iter()
            .position(|row| row.name == baseline)
            .expect("no row has that name");
        rows.last_mut()
            .expect("a row was just found")
            .baselines
            .push(index);
        self
    }

    /// Gives the last ratio a target in one column. The report says whether it was met.
    ///
    /// # Panics
    /// If no column has that name, or the last row has no baseline.
    pub fn target(mut self, column: &str, target: Target) -> Self {
        let column = self.report.columns.iter().position(|&name| name == column);
        let row = self.report.rows.last_mut().expect("the table has no row");
        row.targets.push((
            target,
            *row.baselines.last().expect("the row has no baseline"),
            column.expect("no column has that name"),
        ));
        self
    }

    /// Runs two rounds to warm up, then rounds for about `budget` and at least five.
    pub fn run(mut self, budget: Duration) -> Report<N> {
        for contender in &mut self.contenders {
            contender();
            contender();
        }
        let start = Instant::now();
        let mut dice = ChaCha8Rng::seed_from_u64(1);
        let mut order: Vec<_> = (0..self.contenders.len()).collect();
        for _ in (0..).take_while(|&round| round < MIN_ROUNDS || start.elapsed() < budget) {
            // In a fixed order, a contender would always find the caches as one other left them.
            order.sort_by_cached_key(|_| dice.next_u32());
            for &index in &order {
                self.report.rows[index]
                    .rounds
                    .push(self.contenders[index]());
            }
        }
        self.report
    }
}

impl<const N: usize> fmt::Debug for Table<'_, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("title", &self.report.title)
            .finish_non_exhaustive()
    }
}

impl<const N: usize> fmt::Display for Report<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = self.rows.first().map_or(0, |row| row.rounds.len());
        let mut lines = vec![(
            format!("{} ({rounds} rounds)", self.title),
            self.columns.map(String::from),
        )];
        for row in &self.rows {
            let median = |column: usize| {
                format!(
                    "{:.1}",
                    quartiles(row.rounds.iter().map(|round| round[column]))[1]
                )
            };
            lines.push((row.name.clone(), std::array::from_fn(median)));
            for baseline in row.baselines.iter().map(|&index| &self.rows[index]) {
                let ratio = |column: usize| {
                    let [low, median, high] = row.ratio(baseline, column);
                    format!("{median:.2}× ({low:.2}–{high:.2})")
                };
                lines.push((format!("  ÷ {}", baseline.name), std::array::from_fn(ratio)));
            }
        }
        let name_width = lines
            .iter()
            .map(|line| line.0.chars().count())
            .max()
            .unwrap_or(0);
        let cell_width = lines
            .iter()
            .flat_map(|line| &line.1)
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0);
        for (name, cells) in lines {
            write!(f, "{name:name_width$}")?;
            cells
                .iter()
                .try_for_each(|cell| write!(f, "  {cell:>cell_width$}"))?;
            writeln!(f)?;
        }
        for row in &self.rows {
            for &(target, baseline, column) in &row.targets {
                let baseline = &self.rows[baseline];
                let [_, ratio, _] = row.ratio(baseline, column);
                writeln!(
                    f,
                    "* {} ÷ {}, {}: {ratio:.3}× ({})",
                    row.name,
                    baseline.name,
                    self.columns[column],
                    target.judge(ratio)
                )?;
            }
        }
        Ok(())
    }
}

impl<const N: usize> Row<N> {
    fn ratio(&self, baseline: &Self, column: usize) -> [f64; 3] {
        let rounds = self.rounds.iter().zip(&baseline.rounds);
        quartiles(rounds.map(|(ours, theirs)| ours[column] / theirs[column]))
    }
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_within_a_round_so_drift_cancels() {
        let drifting = |factor: f64| {
            let mut round = 0.0;
            move || {
                round += 1.0;
                [round * factor]
            }
        };
        let table = Table::new("t", ["x"])
            .row("slow", drifting(4.0))
            .row("fast", drifting(1.0))
            .against("slow")
            .target("x", Target::AtMost(0.3))
            .target("x", Target::AtLeast(0.3));
        let text = table.run(Duration::ZERO).to_string();
        assert!(
            text.contains("(5 rounds)")
                && text.contains("20.0")
                && text.contains("0.25× (0.25–0.25)")
                && text.contains("fast ÷ slow, x: 0.250× (target ≤ 0.3: met)")
                && text.contains("(target ≥ 0.3: MISSED)"),
            "{text}"
        );
    }

    #[test]
    #[should_panic = "not 1 round trips"]
    fn a_row_that_is_not_what_it_claims_stops_the_bench() {
        let setup = crate::tls::setup(crate::tls::Mode::ServerOnly);
        let row = connections(setup, reply_in(1));
        Table::new("t", HANDSHAKE_COLUMNS)
            .row("TLS", row)
            .run(Duration::ZERO);
    }
}
