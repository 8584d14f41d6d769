//! Runs the whole-system simulation in `tests/sim` over a range of seeds.

use anyhow::Result;

use crate::shell;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Prints every event of every run
    #[arg(long)]
    events: bool,
    /// Builds without optimisation, which is sooner done for a few seeds
    #[arg(long)]
    dev: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut command = shell::cargo();
    command
        .args(["test", "--test", "sim"])
        .args((!args.dev).then_some("--release"))
        .args(["--", "--nocapture", "--exact", "every_promise_holds"])
        .env("SIM_FROM", args.from.to_string())
        .env("SIM_SEEDS", args.seeds.to_string())
        .envs(args.events.then_some(("SIM_EVENTS", "1")));
    shell::run(&mut command)
}
