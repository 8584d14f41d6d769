//! Prints tables and figures, and keeps the same numbers for a JSON file.

use std::{
    fmt::Display,
    fs,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use firstflight_testkit::bench::Target;
use serde_json::{Map, Value, json};

use crate::plot::Plot;

/// The layout of `results.json`.
const VERSION: u32 = 1;

pub(crate) struct Report {
    directory: PathBuf,
    tables: Vec<Value>,
    figures: Vec<Value>,
    /// The lines of the figures that have a target, to print again at the end.
    targets: Vec<String>,
}

/// Rows of text and numbers. A number that is not finite is missing.
pub(crate) struct Table {
    title: String,
    /// Each with its number of decimals.
    columns: Vec<(&'static str, usize)>,
    rows: Vec<(String, Vec<f64>)>,
}

impl Table {
    pub(crate) fn new(title: impl Into<String>, columns: &[(&'static str, usize)]) -> Self {
        Self {
            title: title.into(),
            columns: columns.to_vec(),
            rows: Vec::new(),
        }
    }

    pub(crate) fn row(&mut self, name: impl Into<String>, cells: &[f64]) {
        assert_eq!(cells.len(), self.columns.len(), "a cell for each column");
        self.rows.push((name.into(), cells.to_vec()));
    }

    fn print(&self) {
        let names = self.rows.iter().map(|(name, _)| name.chars().count());
        let width = names.max().unwrap_or(0);
        let cell_width = |column: &str| column.chars().count().max(7) + 2;
        print!("\n{}\n{:width$}", self.title, "");
        for (column, _) in &self.columns {
            print!("{column:>0$}", cell_width(column));
        }
        for (name, cells) in &self.rows {
            print!("\n{name:width$}");
            for (cell, &(column, decimals)) in cells.iter().zip(&self.columns) {
                print!("{:>1$}", number(*cell, decimals), cell_width(column));
            }
        }
        println!();
    }

    fn to_json(&self) -> Value {
        let rows = self.rows.iter().map(|(name, cells)| {
            let cells = self.columns.iter().zip(cells);
            let cells = cells.map(|((column, _), cell)| (column.to_string(), json!(cell)));
            Map::from_iter(cells.chain([("row".into(), json!(name))]))
        });
        json!({ "title": self.title, "rows": Vec::from_iter(rows) })
    }
}

impl Report {
    /// A report whose files go to `directory`, or else to `name` in cargo's target directory.
    pub(crate) fn new(directory: Option<&Path>, name: &str) -> Result<Self> {
        let program = std::env::current_exe()?;
        let target = program.ancestors().nth(2).unwrap_or(Path::new("target"));
        let directory = directory.map_or_else(|| target.join(name), Path::to_owned);
        fs::create_dir_all(&directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        if cfg!(debug_assertions) {
            println!("This build is not optimised, so its times say nothing about the product.");
        }
        Ok(Self {
            directory,
            tables: Vec::new(),
            figures: Vec::new(),
            targets: Vec::new(),
        })
    }

    pub(crate) fn table(&mut self, table: &Table) {
        progress("");
        table.print();
        self.tables.push(table.to_json());
    }

    pub(crate) fn figure(&mut self, name: &str, value: f64, unit: &str, target: Option<Target>) {
        progress("");
        let decimals = if value.abs() < 10.0 { 3 } else { 1 };
        let decimals = if value.fract() == 0.0 { 0 } else { decimals };
        let mut line = format!("* {name}: {}{unit}", number(value, decimals));
        let verdict = target.map(|target| target.judge(value));
        if let Some(verdict) = &verdict {
            line += &format!(" ({verdict})");
            self.targets.push(line.clone());
        }
        println!("{line}");
        self.figures.push(json!({
            "name": name, "value": value, "unit": unit.trim(), "verdict": verdict,
        }));
    }

    pub(crate) fn skipped(&mut self, name: &str, reason: impl Display) {
        progress("");
        let line = format!("* {name}: skipped, because {reason:#}");
        println!("{line}");
        self.targets.push(line);
        self.figures
            .push(json!({ "name": name, "skipped": format!("{reason:#}") }));
    }

    pub(crate) fn plot(&self, name: &str, plot: &Plot) -> Result<()> {
        self.write(&format!("{name}.svg"), &plot.to_svg())
    }

    /// Repeats the targets, and writes the JSON file. `settings` says how the run was made.
    pub(crate) fn finish(self, settings: Value) -> Result<()> {
        if !self.targets.is_empty() {
            println!("\nTargets\n{}", self.targets.join("\n"));
        }
        let results = json!({
            "version": VERSION,
            "optimised": !cfg!(debug_assertions),
            "cores": crate::sys::cores(),
            "settings": settings,
            "tables": self.tables,
            "figures": self.figures,
        });
        self.write("results.json", &format!("{results:#}\n"))?;
        println!("\nJSON and plots are in {}", self.directory.display());
        Ok(())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn number(value: f64, decimals: usize) -> String {
    match value.is_finite() {
        true => format!("{value:.decimals$}"),
        false => "–".into(),
    }
}

/// Shows what is going on, in a line that the next one replaces. A log gets none of them.
pub(crate) fn progress(text: impl Display) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

/// The least of `values` that at least `share` of them do not exceed, or NaN if there are none.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let rank = (values.len() as f64 * share).ceil() as usize;
    *values.get(rank.saturating_sub(1)).unwrap_or(&f64::NAN)
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_go_by_rank() {
        let of_100 = |share| quantile((1..=100).rev().map(f64::from), share);
        assert_eq!([0.0, 0.5, 0.99, 1.0].map(of_100), [1.0, 50.0, 99.0, 100.0]);
        assert!(quantile([], 0.5).is_nan());
    }
}
