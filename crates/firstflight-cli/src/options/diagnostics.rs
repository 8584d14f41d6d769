//! Key logs and qlog traces. `SSLKEYLOGFILE` alone turns nothing on.

use std::{
    env,
    fs::File,
    io::LineWriter,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use firstflight::{KeyLog, KeyLogFile};

#[derive(Debug, clap::Args)]
pub(super) struct Diagnostics {
    /// Append every connection's secrets to the file that SSLKEYLOGFILE names. Whoever reads it can
    /// decrypt the traffic
    #[arg(long, help_heading = "Debugging")]
    key_log: bool,
    /// Write a qlog trace of every connection to this file
    #[arg(long, value_name = "FILE", help_heading = "Debugging")]
    qlog: Option<PathBuf>,
}

impl Diagnostics {
    pub(super) fn key_log(&self) -> Result<Option<Arc<dyn KeyLog>>> {
        if !self.key_log {
            return Ok(None);
        }
        let path = env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty());
        let path = path.context("--key-log needs SSLKEYLOGFILE to name a file")?;
        // rustls would say nothing if it could not open the file.
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.append(true).create(true).open(&path);
        file.with_context(|| cannot_write(path.as_ref()))?;
        Ok(Some(Arc::new(KeyLogFile::new())))
    }

    /// Each event is a line, so the trace is whole however the process ends.
    pub(super) fn qlog(&self) -> Result<Option<LineWriter<File>>> {
        let Some(path) = &self.qlog else {
            return Ok(None);
        };
        super::spare_keys(path)?;
        let file = File::create(path).with_context(|| cannot_write(path))?;
        Ok(Some(LineWriter::new(file)))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
