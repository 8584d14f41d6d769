//! aioquic, a stock HTTP/3 client, on the port that also serves firstflight's own handshakes.
//!
//! The server is `tests/http/aioquic.rs`, and the client is `aioquic_client.py`.

use anyhow::Result;

use super::install;
use crate::shell;

pub(super) fn run() -> Result<()> {
    let python = install::venv("aioquic", &["aioquic==1.9.3"])?;
    shell::run(
        shell::cargo()
            .args(["test", "--quiet", "--test", "aioquic"])
            .env("AIOQUIC_PYTHON", python),
    )
}
