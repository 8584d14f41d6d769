//! The project's chores, one module each. Run `cargo xtask --help`.

#![forbid(unsafe_code)]

mod interop;
mod package;
mod shell;
mod sim;

use clap::Parser;

/// The project's chores.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Checks the protocols against outside test vectors and other implementations
    Interop(interop::Args),
    /// Checks the crates as their users get them: packaged, from git, and on other toolchains
    Package(package::Args),
    /// Simulates whole systems on bad networks, in virtual time
    Sim(sim::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Interop(args) => interop::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Sim(args) => sim::run(&args),
    }
}
