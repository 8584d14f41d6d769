//! Errors that say first what the caller may do, and then why.

use std::{io, sync::Arc};

use firstflight_record::{FileError, StateError};
use firstflight_session::HandshakeError;

/// What a request handler can fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a request, a stream or a connection failed.
///
/// ```
/// use firstflight::{Bytes, Client, Error, Target};
///
/// /// Tries three times, and never pays twice.
/// async fn pay(client: &Client, bank: &Target) -> Result<Bytes, Error> {
///     for _ in 0..2 {
///         match client.call(bank, "pay 10").await {
///             Err(Error::NotDelivered(_)) => {}
///             result => return result,
///         }
///     }
///     client.call(bank, "pay 10").await
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer's application has not seen the data and never will. It is safe to send it again.
    #[error("not delivered: {0}")]
    NotDelivered(Cause),
    /// The peer's application may have seen the data, once. Send it again only if twice is harmless.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(Cause),
    /// The handler ran and failed, with this message. Control characters in it are escaped.
    #[error("the service failed: {0}")]
    Failed(String),
}

impl Error {
    /// What went wrong, unless it was the handler.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::NotDelivered(cause) | Self::OutcomeUnknown(cause) => Some(cause),
            Self::Failed(_) => None,
        }
    }
}

/// The error is inside, and `io::Error::downcast` gets it back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.cause() {
            Some(Cause::TimedOut) => io::ErrorKind::TimedOut,
            Some(Cause::Refused | Cause::Revoked) => io::ErrorKind::PermissionDenied,
            Some(Cause::Stopped(_) | Cause::Finished) => io::ErrorKind::BrokenPipe,
            Some(Cause::Reset(_) | Cause::Restarted) => io::ErrorKind::ConnectionReset,
            Some(Cause::Closed(_) | Cause::ShuttingDown | Cause::Idle) => {
                io::ErrorKind::ConnectionAborted
            }
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The reason behind an [`Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The handshake failed. Its kind tells a wrong server from an unknown ALPN, and so on.
    #[error("{0}")]
    Handshake(HandshakeError),
    /// The server does not accept this client's identity, or its lack of one.
    #[error("the server refused this client")]
    Refused,
    /// The server took this client off its allow list while it was connected.
    #[error("the server no longer accepts this client")]
    Revoked,
    /// The server is stopping.
    #[error("the server is shutting down")]
    ShuttingDown,
    /// The server closed a connection that had brought no request for a long time.
    #[error("the server closed the connection because it was idle")]
    Idle,
    /// The server is at one of its limits.
    #[error("the server is too busy")]
    Busy,
    /// The server has forgotten this connection.
    #[error("the server has restarted, or lost the connection")]
    Restarted,
    /// No answer came in time.
    #[error("timed out")]
    TimedOut,
    /// A request, reply or datagram is over this many bytes.
    #[error("the message is over the limit of {0} bytes")]
    TooLarge(usize),
    /// The target's name gave no address.
    #[error("cannot resolve the name: {0}")]
    Resolve(Arc<io::Error>),
    /// The peer abandoned the stream that it was sending, with this code.
    #[error("the peer reset the stream with code {0}")]
    Reset(u64),
    /// The peer stopped reading the stream, with this code.
    #[error("the peer stopped reading the stream with code {0}")]
    Stopped(u64),
    /// This side has already ended the stream.
    #[error("the stream has been ended")]
    Finished,
    /// The connection was closed, or broke in some other way.
    #[error("the connection ended: {}", .0.to_string().escape_debug())]
    Closed(quinn::ConnectionError),
    /// An HTTP message, ours or the peer's, is malformed, too large or broke off.
    #[error("{0}")]
    Http(String),
    /// The settings of the two sides, or of this side alone, rule out what was asked.
    #[error("{0}")]
    Unsupported(String),
}

/// Why a client or a server could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The socket could not be opened.
    #[error("cannot open a UDP socket: {0}")]
    Socket(io::Error),
    /// The state directory is locked or unusable.
    #[error(transparent)]
    State(#[from] StateError),
    /// A file could not be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// The settings cannot work.
    #[error("{0}")]
    Invalid(String),
}

impl SetupError {
    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }
}
