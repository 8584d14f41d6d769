//! `firstflight keygen`: a new identity. It never overwrites a file.

use std::{io::ErrorKind, path::PathBuf};

use firstflight::Identity;

use crate::{exit::Failure, output};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file to create: PKCS#8 PEM, readable only by its owner
    file: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let identity = Identity::generate();
    match identity.save_new(&args.file) {
        Ok(()) => output::line(identity.id()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(Failure::usage(format_args!(
                "{} already exists, and a key is never overwritten; `firstflight id` prints a key's id",
                args.file.display()
            )))
        }
        Err(error) => Err(error.into()),
    }
}
