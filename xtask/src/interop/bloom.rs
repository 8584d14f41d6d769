//! bloom-quic against a Python client that follows the specification, on another pairing library.
//!
//! The server is `tests/interop/bloom.rs`, and the client is `bloom_client.py`.

use anyhow::Result;

use super::install;
use crate::shell;

pub(super) fn run() -> Result<()> {
    let python = install::venv("bloom", &["py-ecc==8.0.0", "cryptography>=42"])?;
    shell::run(
        shell::cargo()
            .args(["test", "--quiet", "--test", "bloom-python"])
            .env("BLOOM_PYTHON", python),
    )
}
