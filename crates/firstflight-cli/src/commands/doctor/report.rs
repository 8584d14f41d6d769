//! Findings, and how they are printed. One that is not good always says what to change.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use firstflight::session::lock;

use crate::{
    exit::{Code, Failure},
    output,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Ok,
    /// The target works, and deserves attention.
    Warning,
    Problem,
}

#[derive(Debug)]
struct Finding {
    address: Option<SocketAddr>,
    level: Level,
    check: &'static str,
    text: String,
    fix: Option<String>,
}

/// Collects findings about the target, or about one of its addresses. Clones share them.
#[derive(Clone, Debug, Default)]
pub(super) struct Report {
    findings: Arc<Mutex<Vec<Finding>>>,
    address: Option<SocketAddr>,
}

impl Report {
    pub(super) fn about(&self, address: SocketAddr) -> Self {
        Self {
            address: Some(address),
            ..self.clone()
        }
    }

    pub(super) fn ok(&self, check: &'static str, text: impl Display) {
        self.add(Level::Ok, check, text, None);
    }

    pub(super) fn warning(&self, check: &'static str, text: impl Display, fix: &str) {
        self.add(Level::Warning, check, text, Some(fix));
    }

    pub(super) fn problem(&self, check: &'static str, text: impl Display, fix: &str) {
        self.add(Level::Problem, check, text, Some(fix));
    }

    fn add(&self, level: Level, check: &'static str, text: impl Display, fix: Option<&str>) {
        // Some of the text is a peer's.
        let text = text.to_string().replace(char::is_control, "?");
        let mut findings = lock(&self.findings);
        findings.push(Finding {
            address: self.address,
            level,
            check,
            text,
            fix: fix.map(str::to_owned),
        });
    }

    /// Requires exactly one finding, with `text` in it or in its fix.
    #[cfg(test)]
    #[track_caller]
    pub(super) fn assert_only(&self, level: &str, check: &str, text: &str) {
        let findings = lock(&self.findings);
        let fits = |f: &Finding| (f.level(), f.check) == (level, check) && f.text().contains(text);
        assert!(
            matches!(&findings[..], [only] if fits(only)),
            "{findings:#?}"
        );
    }

    /// Prints the findings, and fails if one is a problem.
    pub(super) fn finish(&self, is_json: bool) -> Result<(), Failure> {
        let mut findings = lock(&self.findings);
        findings.sort_by_key(|finding| finding.address);
        let mut heading = None;
        for finding in &*findings {
            if !is_json
                && let Some(address) = finding.address
                && heading.replace(address) != Some(address)
            {
                output::line(format_args!("\n{address}"))?;
            }
            output::line(if is_json {
                finding.json()
            } else {
                finding.text()
            })?;
        }
        let problems = findings.iter().filter(|f| f.level == Level::Problem);
        let (verdict, result) = match problems.count() {
            0 => ("healthy".to_owned(), Ok(())),
            1 => ("1 problem".to_owned(), Err(Failure::silent(Code::Failed))),
            n => (format!("{n} problems"), Err(Failure::silent(Code::Failed))),
        };
        if !is_json {
            output::line(format_args!("\n{verdict}"))?;
        }
        result
    }
}

impl Finding {
    fn level(&self) -> &'static str {
        match self.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "problem",
        }
    }

    fn text(&self) -> String {
        let line = format!("{:<8} {:<10} {}", self.level(), self.check, self.text);
        match &self.fix {
            Some(fix) => format!("{line}\n{:<20}fix: {fix}", ""),
            None => line,
        }
    }

    fn json(&self) -> String {
        output::object(&[
            ("level", self.level().into()),
            ("check", self.check.into()),
            ("address", self.address.map(|a| a.to_string()).into()),
            ("finding", self.text.as_str().into()),
            ("fix", self.fix.as_deref().into()),
        ])
    }
}
