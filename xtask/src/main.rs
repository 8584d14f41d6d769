//! The project's chores, one module each. Run `cargo xtask --help`.

#![forbid(unsafe_code)]

mod fuzz;
mod interop;
mod lint;
mod measure;
mod package;
mod python;
mod shell;
mod sim;
mod steps;

use clap::Parser;

/// The project's chores.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Fuzzes the parsers and state machines
    Fuzz(fuzz::Args),
    /// Checks the protocols against outside test vectors and other implementations
    Interop(interop::Args),
    /// Checks the crates' layering, where `unsafe` is, licences and duplicate cryptographic crates
    Lint,
    /// Measures a server's throughput, CPU and memory, under load and under a flood
    Load(measure::Args),
    /// Times a request on a new connection at many network delays, beside TLS and TCP
    Netem(measure::Args),
    /// Checks the crates as their users get them: packaged, from git, and on other toolchains
    Package(package::Args),
    /// Checks all Python in the project with ruff and mypy
    Python,
    /// Simulates whole systems on bad networks, in virtual time
    Sim(sim::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Interop(args) => interop::run(&args),
        Task::Lint => lint::run(),
        Task::Load(args) => measure::run("load", &args),
        Task::Netem(args) => measure::run("netem", &args),
        Task::Package(args) => package::run(&args),
        Task::Python => python::run(),
        Task::Sim(args) => sim::run(&args),
    }
}
