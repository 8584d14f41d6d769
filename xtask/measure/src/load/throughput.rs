//! Requests on new connections at rising rates, after figures 4 to 6 of *Forward-Secure 0-RTT Goes
//! Live*.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    Size,
    crowd::{Clients, Crowd, Plan},
    node::Node,
};
use crate::{
    plot::{Axis, Line, Plot},
    report::{Report, Table, millis, progress, quantile},
    sys,
};

const COLUMNS: [(&str, usize); 8] = [
    ("offered/s", 0),
    ("answered/s", 0),
    ("early/s", 0),
    ("unanswered", 0),
    ("median ms", 2),
    ("CPU %", 0),
    ("CPU µs each", 0),
    ("memory MB", 1),
];
/// A file's name, its title, its column and that column's label.
#[rustfmt::skip]
const PLOTS: [(&str, &str, usize, &str); 4] = [
    ("throughput", "Requests answered, each on a new connection", 1, "Requests answered per second"),
    ("early", "Requests accepted in the first packet", 2, "Requests accepted as early data per second"),
    ("cpu", "The server's CPU", 5, "CPU (% of one core)"),
    ("memory", "The server's memory", 7, "Resident memory (MB)"),
];

pub(super) fn run(report: &mut Report, size: Size) -> Result<()> {
    let rates = size.pick(&[250.0, 500.0, 1000.0, 2000.0, 4000.0][..], &[20.0, 60.0]);
    let seconds = size.pick(1.0, 0.25);
    // Large enough that no successor is made meanwhile.
    let capacity = (2.0 * seconds * rates.iter().sum::<f64>()) as u64;
    let mut servers = Vec::new();
    for clients in Clients::ALL {
        let node = Node::start(clients.server(capacity))?;
        let mut crowd = Crowd::new(clients, &node)?;
        step(&node, &mut crowd, 200.0, size.pick(0.2, 0.02))?;
        servers.push((clients, node, crowd, Vec::new()));
    }
    let title = "Requests on new connections. CPU and memory are the server's";
    let mut table = Table::new(title, &COLUMNS);
    for &rate in rates {
        for (clients, node, crowd, steps) in &mut servers {
            progress(format_args!("{}: {rate} a second", clients.name()));
            steps.push(step(node, crowd, rate, seconds)?);
        }
    }
    for (clients, .., steps) in &servers {
        steps
            .iter()
            .for_each(|step| table.row(clients.name(), step));
    }
    report.table(&table);

    for (file, title, column, label) in PLOTS {
        let shown = servers.iter().map(|(clients, .., steps)| Line {
            name: clients.name().into(),
            is_peer: clients.is_tls(),
            points: steps.iter().map(|step| (step[0], step[column])).collect(),
        });
        let plot = Plot {
            title,
            subtitle: format!(
                "The server and its clients share {} cores. Solid lines are firstflight's.",
                sys::cores()
            ),
            x: Axis::Linear("New connections offered per second"),
            y: Axis::Linear(label),
            lines: shown.collect(),
        };
        report.plot(file, &plot)?;
    }
    for (clients, .., steps) in &servers {
        let any = |column: usize| steps.iter().any(|step| step[column] > 0.0);
        ensure!(
            any(1) && any(2) == clients.send_early(),
            "`{}` did not use the handshake that it names",
            clients.name()
        );
    }
    Ok(())
}

fn step(node: &Node, crowd: &mut Crowd, per_second: f64, seconds: f64) -> Result<[f64; 8]> {
    let count = (per_second * seconds) as usize;
    crowd.prepare(count)?;
    let before = node.usage()?;
    let outcome = crowd.play(Plan {
        count,
        per_second,
        at_once: usize::MAX,
        grace: Duration::from_secs(5),
    })?;
    let after = node.usage()?;
    let (cpu, answered) = (
        after.cpu_seconds - before.cpu_seconds,
        outcome.waits.len() as f64,
    );
    let elapsed = outcome.answering.as_secs_f64().max(seconds);
    Ok([
        count as f64 / outcome.arriving.as_secs_f64().max(seconds),
        answered / elapsed,
        outcome.early as f64 / elapsed,
        count as f64 - answered,
        quantile(outcome.waits.into_iter().map(millis), 0.5),
        100.0 * cpu / elapsed,
        1e6 * cpu / answered,
        after.resident,
    ])
}
