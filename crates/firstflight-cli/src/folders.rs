//! The user's folders for state and for caches. The XDG variables win on every system.

use std::{env, path::PathBuf};

pub(crate) fn state() -> Option<PathBuf> {
    find(
        "XDG_STATE_HOME",
        ".local/state",
        "Library/Application Support",
        "state",
    )
}

pub(crate) fn cache() -> Option<PathBuf> {
    find("XDG_CACHE_HOME", ".cache", "Library/Caches", "cache")
}

fn find(xdg: &str, unix: &str, macos: &str, windows: &str) -> Option<PathBuf> {
    const NAME: &str = "firstflight";
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    if let Some(base) = absolute(xdg) {
        return Some(base.join(NAME));
    }
    if cfg!(windows) {
        // Never the roaming profile: state must not be copied to another host.
        return Some(absolute("LOCALAPPDATA")?.join(NAME).join(windows));
    }
    let home = env::home_dir().filter(|home| home.is_absolute())?;
    let base = if cfg!(target_os = "macos") {
        macos
    } else {
        unix
    };
    Some(home.join(base).join(NAME))
}
