//! `cargo xtask python`: checks every Python file with ruff and `mypy --strict`.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::interop::install;
use crate::shell;

/// The checkers, and the packages whose annotations the scripts use.
const PACKAGES: &[&str] = &[
    "aioquic==1.9.3",
    "cryptography>=42",
    "mypy==2.5.0",
    "ruff==0.17.8",
];

pub(crate) fn run() -> Result<()> {
    let mut git = Command::new("git");
    git.args([
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
        "*.py",
    ]);
    let files = shell::read(git.current_dir(shell::root()))?;
    ensure!(!files.is_empty(), "git lists no Python files");

    let python = install::venv("lint", PACKAGES)?;
    for check in [
        &["ruff", "check", "--no-cache"][..],
        &["ruff", "format", "--check", "--no-cache"],
        &["mypy", "--strict"],
    ] {
        shell::run(
            Command::new(&python)
                .current_dir(shell::root())
                .env("MYPY_CACHE_DIR", shell::target_dir().join("mypy"))
                .arg("-m")
                .args(check)
                .args(files.lines()),
        )?;
    }
    Ok(())
}
