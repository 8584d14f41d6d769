//! `firstflight completions`: a completion script for a shell.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, exit::Failure, output};

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  source <(firstflight completions bash)")]
pub(crate) struct Args {
    /// The shell that will load the script
    shell: Shell,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    // The generator panics if a write fails, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "firstflight", &mut script);
    output::bytes(&script)
}
