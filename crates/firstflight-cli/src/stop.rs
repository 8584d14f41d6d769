//! Requests to stop: SIGTERM and Ctrl-C.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal as Interrupt, Signal as Terminate, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak as Terminate, CtrlC as Interrupt, ctrl_break, ctrl_c};

/// From its creation on, the signals no longer end the process. Make it before `listening` is said.
#[derive(Debug)]
pub(crate) struct Stop(Interrupt, Terminate);

impl Stop {
    #[cfg(unix)]
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self(
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ))
    }

    #[cfg(windows)]
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_break()?))
    }

    /// Waits for the next signal.
    pub(crate) async fn requested(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }

    /// Runs `draining` to its end, unless another signal comes first.
    pub(crate) async fn drain(&mut self, draining: impl Future) {
        tracing::info!("stopping; signal again to stop at once");
        tokio::select! {
            _ = draining => {}
            () = self.requested() => tracing::warn!("abandoning the work in progress"),
        }
    }
}
