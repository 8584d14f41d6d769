//! `firstflight id`: the id of a key.

use std::path::PathBuf;

use firstflight::Identity;

use crate::{exit::Failure, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// An Ed25519 private key: PKCS#8, or unencrypted OpenSSH
    file: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    output::line(Identity::load(&args.file)?.id())
}
