//! Tells when a file that is in use should be read again.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

/// Follows a file by its time and length. Make it before the file is first read.
#[derive(Clone, Debug)]
pub struct Changes {
    path: PathBuf,
    reported: Stamp,
    seen: Stamp,
}

type Stamp = Option<(SystemTime, u64)>;

impl Changes {
    /// Starts from the file as it is now.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let seen = stamp(&path);
        Self {
            path,
            reported: seen,
            seen,
        }
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks at the file. It is true once for each change, at the second look that finds it, since
    /// a file that is still changing may be half written.
    pub fn poll(&mut self) -> bool {
        let before = std::mem::replace(&mut self.seen, stamp(&self.path));
        before == self.seen && std::mem::replace(&mut self.reported, before) != before
    }
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.modified().ok()?, metadata.len()))
}
