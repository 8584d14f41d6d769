//! `cargo xtask interop`: checks against outside test vectors and other implementations.
//!
//! Each step is a module with one entry in [`STEPS`]. A step installs the peers that it needs, and
//! a second run installs nothing. Every step runs even if an earlier one fails, and one that lacks
//! its vectors is reported as skipped.

mod aioquic;
mod bloom;
mod dns;
mod fleet;
mod forward;
pub(crate) mod install;
mod noise;
mod optls;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

const STEPS: &[(&str, Step)] = &[
    ("aioquic", Step::Peer(aioquic::run)),
    ("bloom", Step::Peer(bloom::run)),
    ("dns", Step::Peer(dns::run)),
    ("fleet", Step::Peer(fleet::run)),
    ("forward", Step::Peer(forward::run)),
    ("noise", Step::Peer(noise::run)),
    ("noise-vectors", Step::Vectors("noise.json", noise::vectors)),
    ("optls", Step::Peer(optls::run)),
    (
        "optls-certificate",
        Step::Vectors("x25519-certificate.pem", optls::thesis_certificate),
    ),
];

#[derive(Clone, Copy)]
enum Step {
    /// Runs against another implementation.
    Peer(fn() -> Result<()>),
    /// Takes the path of this file in the folder of vectors.
    Vectors(&'static str, fn(&Path) -> Result<()>),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The folder of outside test vectors. Without it, the steps that need them are skipped
    #[arg(long, value_name = "DIR")]
    vectors: Option<PathBuf>,
    /// Run this step alone (may be repeated)
    #[arg(long, value_name = "STEP", value_parser = PossibleValuesParser::new(STEPS.iter().map(|step| step.0)))]
    only: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    let mut summary = Vec::new();
    let mut failures = 0;
    for &(name, step) in STEPS.iter().filter(|step| chosen(step.0)) {
        println!("== {name}");
        let start = Instant::now();
        let result = match (step, &args.vectors) {
            (Step::Peer(run), _) => run(),
            (Step::Vectors(file, run), Some(folder)) => {
                locate(&folder.join(file)).and_then(|path| run(&path))
            }
            (Step::Vectors(file, _), None) => {
                summary.push(format!("skipped  {name}: needs --vectors with {file}"));
                continue;
            }
        };
        failures += usize::from(result.is_err());
        summary.push(match result {
            Ok(()) => format!("passed   {name} ({:.1} s)", start.elapsed().as_secs_f64()),
            Err(error) => format!("FAILED   {name}: {error:#}"),
        });
    }
    println!("\n{}", summary.join("\n"));
    ensure!(
        failures == 0,
        "{failures} of {} steps failed",
        summary.len()
    );
    Ok(())
}

fn locate(path: &Path) -> Result<PathBuf> {
    path.canonicalize()
        .with_context(|| format!("cannot find {}", path.display()))
}
