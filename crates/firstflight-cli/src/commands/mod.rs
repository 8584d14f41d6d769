//! The commands. Each is a module with its `Args` and its `run`.

mod call;
mod completions;
mod id;
mod keygen;
mod serve;

use crate::exit::Failure;

#[derive(Debug, clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one value in a process")]
pub(crate) enum Command {
    /// Write a new key and print its id
    Keygen(keygen::Args),
    /// Print a key's id
    Id(id::Args),
    /// Answer requests, with every handshake on one UDP port
    Serve(serve::Args),
    /// Send standard input as a request, and write the reply to standard output
    Call(call::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    pub(crate) async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Call(args) => call::run(args).await,
            Self::Completions(args) => completions::run(&args),
            Self::Id(args) => id::run(&args),
            Self::Keygen(args) => keygen::run(&args),
            Self::Serve(args) => serve::run(args).await,
        }
    }
}
