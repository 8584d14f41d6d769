//! Runs a chore's steps, each even if an earlier one fails, and prints how they went.

use std::time::Instant;

use anyhow::{Result, ensure};

/// Runs the `steps` that `only` names, or all if it is empty. `run` gives the reason if it skips one.
pub(crate) fn run<S>(
    steps: &[(&str, S)],
    only: &[String],
    run: impl Fn(&S) -> Result<Option<String>>,
) -> Result<()> {
    let chosen = |name: &str| only.is_empty() || only.iter().any(|only| only == name);
    let (mut summary, mut failures) = (Vec::new(), 0);
    for (name, step) in steps.iter().filter(|step| chosen(step.0)) {
        println!("== {name}");
        let start = Instant::now();
        let result = run(step);
        failures += usize::from(result.is_err());
        summary.push(match result {
            Ok(None) => format!("passed   {name} ({:.1} s)", start.elapsed().as_secs_f64()),
            Ok(Some(reason)) => format!("skipped  {name}: {reason}"),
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
