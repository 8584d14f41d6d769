//! A tunnel's frames: a kind byte, a 16-bit length, and that many bytes.
//!
//! An abort is a frame, not a QUIC reset, because a reset would overtake the bytes before it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Fault;

/// The most that a frame holds.
pub(super) const MAX_DATA: usize = 16 << 10;

const DATA: u8 = 0;
const END: u8 = 1;
const ABORT: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Data(&'a [u8]),
    /// The sender's TCP peer has shut down its writing. Only an abort may follow.
    End,
    /// The tunnel has failed, for this reason.
    Abort(&'a [u8]),
}

impl<'a> Frame<'a> {
    /// The frame goes out in one write, so that the first one shares the first packet.
    pub(super) async fn write(self, stream: &mut (impl AsyncWrite + Unpin)) -> Result<(), Fault> {
        let (kind, payload) = match self {
            Self::Data(bytes) => (DATA, bytes),
            Self::End => (END, &[][..]),
            Self::Abort(reason) => (ABORT, reason),
        };
        let [high, low] = u16::try_from(payload.len())
            .expect("callers keep within MAX_DATA")
            .to_be_bytes();
        stream
            .write_all(&[&[kind, high, low], payload].concat())
            .await
            .map_err(fault)
    }

    pub(super) async fn read(
        stream: &mut (impl AsyncRead + Unpin),
        buffer: &'a mut Vec<u8>,
    ) -> Result<Self, Fault> {
        let mut header = [0; 3];
        stream.read_exact(&mut header).await.map_err(fault)?;
        let [kind, len @ ..] = header;
        let len = usize::from(u16::from_be_bytes(len));
        if len > MAX_DATA {
            return Err(Fault::Malformed);
        }
        buffer.resize(len, 0);
        stream.read_exact(buffer).await.map_err(fault)?;
        match (kind, len) {
            (DATA, _) => Ok(Self::Data(buffer)),
            (END, 0) => Ok(Self::End),
            (ABORT, _) => Ok(Self::Abort(buffer)),
            _ => Err(Fault::Malformed),
        }
    }
}

/// The only error that is not the transport's is a stream that ends too soon.
fn fault(error: io::Error) -> Fault {
    error.downcast().map_or(Fault::Malformed, Fault::Transport)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn frames_have_the_documented_bytes() {
        let cases: [(_, &[u8]); 4] = [
            (Frame::Data(b""), b"\0\0\0"),
            (Frame::Data(b"hi"), b"\0\0\x02hi"),
            (Frame::End, b"\x01\0\0"),
            (Frame::Abort(b"no"), b"\x02\0\x02no"),
        ];
        for (frame, mut wire) in cases {
            let mut written = Vec::new();
            frame.write(&mut written).await.unwrap();
            assert_eq!(written, wire);
            assert_eq!(
                Frame::read(&mut wire, &mut Vec::new()).await.unwrap(),
                frame
            );
        }
    }

    #[tokio::test]
    async fn bad_frames_are_errors() {
        let oversized = [&b"\0\x40\x01"[..], &[0; MAX_DATA + 1]].concat();
        for mut wire in [
            &b""[..],
            b"\0\0",
            b"\0\0\x02h",
            b"\x01\0\x01x",
            b"\x03\0\0",
            &oversized,
        ] {
            let mut buffer = Vec::new();
            let result = Frame::read(&mut wire, &mut buffer).await;
            assert!(matches!(result, Err(Fault::Malformed)), "{result:?}");
        }
    }
}
