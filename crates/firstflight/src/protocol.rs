//! What firstflight itself says on a connection: close codes, and the framing of a call.
//!
//! A call is one bidirectional stream. The request is all that the client sends on it. The reply is a
//! status byte and then the rest.

use std::time::Duration;

use firstflight_session::{ErrorKind, HandshakeError};
use quinn::{ConnectionError, StreamId, TransportConfig, TransportErrorCode, VarInt};

use crate::{Cause, Error, SetupError};

/// The ALPN of calls. It carries the version of this framing.
pub const ALPN: &[u8] = b"firstflight/1";

pub(crate) const DEFAULT_MAX_MESSAGE: usize = 16 << 20;
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The first byte of a reply.
pub(crate) mod status {
    /// The handler's reply follows.
    pub(crate) const DONE: u8 = 0;
    /// The handler's error follows, as text.
    pub(crate) const FAILED: u8 = 1;
    /// The handler did not run, for lack of room or time.
    pub(crate) const BUSY: u8 = 2;
    /// The handler did not run. The server's limit on requests follows, in 8 bytes.
    pub(crate) const TOO_LARGE: u8 = 3;
}

/// Application close codes. They lie above the 32-bit codes that applications can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Close {
    /// Nothing on this connection reached the application.
    Refused,
    /// Nor here, because the application did not take the connection in time.
    Busy,
    Revoked,
    /// Only the first so many bidirectional streams did. The reason holds the count, in 8 bytes.
    ShuttingDown(Option<u64>),
    /// The same, when the connection has long brought no request.
    Idle(u64),
}

const REFUSED: u64 = 1 << 32;
const REVOKED: u64 = REFUSED + 1;
const SHUTTING_DOWN: u64 = REFUSED + 2;
const BUSY: u64 = REFUSED + 3;
const IDLE: u64 = REFUSED + 4;

impl Close {
    pub(crate) fn parts(self) -> (VarInt, Vec<u8>) {
        let (code, count) = match self {
            Self::Refused => (REFUSED, None),
            Self::Busy => (BUSY, None),
            Self::Revoked => (REVOKED, None),
            Self::ShuttingDown(count) => (SHUTTING_DOWN, count),
            Self::Idle(count) => (IDLE, Some(count)),
        };
        let code = VarInt::from_u64(code).expect("the codes are small");
        (
            code,
            count.map_or(Vec::new(), |count| count.to_be_bytes().to_vec()),
        )
    }

    /// It is authenticated only if the connection is established.
    pub(crate) fn send(self, connection: &quinn::Connection) {
        let (code, reason) = self.parts();
        connection.close(code, &reason);
    }

    fn read(error: &ConnectionError) -> Option<Self> {
        let ConnectionError::ApplicationClosed(close) = error else {
            return None;
        };
        let count = close.reason[..].try_into().ok().map(u64::from_be_bytes);
        match close.error_code.into_inner() {
            REFUSED => Some(Self::Refused),
            BUSY => Some(Self::Busy),
            REVOKED => Some(Self::Revoked),
            SHUTTING_DOWN => Some(Self::ShuttingDown(count)),
            IDLE => count.map(Self::Idle),
            _ => None,
        }
    }
}

impl From<ConnectionError> for Cause {
    fn from(error: ConnectionError) -> Self {
        match (
            Close::read(&error),
            HandshakeError::from_quinn(&error),
            error,
        ) {
            (Some(Close::Refused), ..) => Self::Refused,
            (Some(Close::Busy), ..) => Self::Busy,
            (Some(Close::Revoked), ..) => Self::Revoked,
            (Some(Close::ShuttingDown(_)), ..) => Self::ShuttingDown,
            (Some(Close::Idle(_)), ..) => Self::Idle,
            (_, Some(error), _) if error.kind() == ErrorKind::ClientRefused => Self::Refused,
            (_, Some(error), _) => Self::Handshake(error),
            (.., ConnectionError::TimedOut) => Self::TimedOut,
            (.., ConnectionError::Reset) => Self::Restarted,
            (.., ConnectionError::VersionMismatch) => {
                Self::Unsupported("the server does not offer this handshake".into())
            }
            (.., ConnectionError::ConnectionClosed(close))
                if close.error_code == TransportErrorCode::CONNECTION_REFUSED =>
            {
                Self::Busy
            }
            (.., error) => Self::Closed(error),
        }
    }
}

/// What the end of an established connection means for the data sent on `stream`.
///
/// An application close travels only in authenticated packets, so it can be believed.
pub(crate) fn lost(error: ConnectionError, stream: StreamId) -> Error {
    let is_unseen = match Close::read(&error) {
        Some(Close::Refused | Close::Busy) => true,
        Some(Close::ShuttingDown(Some(count)) | Close::Idle(count)) => stream.index() >= count,
        _ => false,
    };
    if is_unseen {
        Error::NotDelivered(error.into())
    } else {
        Error::OutcomeUnknown(error.into())
    }
}

/// Checks `alpns` against what every handshake, and a record, can carry.
pub(crate) fn check_alpns(alpns: &[Vec<u8>]) -> Result<(), SetupError> {
    match alpns.len() <= 32 && alpns.iter().all(|alpn| (1..=255).contains(&alpn.len())) {
        true => Ok(()),
        false => Err(SetupError::invalid(
            "there can be at most 32 ALPN protocols, each of 1 to 255 bytes",
        )),
    }
}

/// quinn's defaults, but with a bound on what one connection can have buffered.
pub(crate) fn default_transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport.receive_window(VarInt::from_u32(8 << 20));
    transport
}
