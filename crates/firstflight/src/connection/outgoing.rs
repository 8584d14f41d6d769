//! A quinn send stream that is reset when it is dropped unfinished.
//!
//! quinn would finish it, and half a request would look whole.

use std::ops::{Deref, DerefMut};

use quinn::{StreamId, WriteError};

use crate::{Cause, Error, protocol};

/// The code of a stream that was dropped unfinished.
pub(super) const ABANDONED: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Finish,
    Reset(u32),
}

#[derive(Debug)]
pub(super) struct Outgoing {
    stream: quinn::SendStream,
    end: Option<End>,
}

impl Outgoing {
    pub(super) fn end(&mut self, end: End) {
        if self.end.replace(end) != Some(end) {
            // It fails only if the stream has ended already.
            let _ = match end {
                End::Finish => self.stream.finish(),
                End::Reset(code) => self.stream.reset(code.into()),
            };
        }
    }
}

impl From<quinn::SendStream> for Outgoing {
    fn from(stream: quinn::SendStream) -> Self {
        Self { stream, end: None }
    }
}

impl Deref for Outgoing {
    type Target = quinn::SendStream;

    fn deref(&self) -> &quinn::SendStream {
        &self.stream
    }
}

impl DerefMut for Outgoing {
    fn deref_mut(&mut self) -> &mut quinn::SendStream {
        &mut self.stream
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        if self.end.is_none() {
            self.end(End::Reset(ABANDONED));
        }
    }
}

pub(super) fn failure(
    error: WriteError,
    stream: StreamId,
    connection: Option<&quinn::Connection>,
) -> Error {
    match error {
        WriteError::ConnectionLost(error) => protocol::lost(error, stream, connection),
        WriteError::Stopped(code) => Error::OutcomeUnknown(Cause::Stopped(code.into_inner())),
        WriteError::ClosedStream | WriteError::ZeroRttRejected => {
            Error::OutcomeUnknown(Cause::Finished)
        }
    }
}
