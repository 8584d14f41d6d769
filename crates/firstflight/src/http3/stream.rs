//! h3's stream traits on firstflight's streams.
//!
//! Writing does not send a connection's first flight off. Finishing a stream does, and so does any
//! wait for the server, so h3's control streams and a whole request share that flight.

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h3::{
    error::Code,
    quic::{self, StreamErrorIncoming, StreamId, WriteBuf},
};

use super::{
    broken,
    framing::{Framing, Violation},
};
use crate::{Connection, Error, RecvStream, SendStream};

/// How many chunks of ignored frames one poll reads before it lets other tasks run.
const MAX_IGNORED: usize = 32;

type Outcome<T> = Result<T, StreamErrorIncoming>;

pub(super) fn opaque(error: Error) -> StreamErrorIncoming {
    StreamErrorIncoming::Unknown(Box::new(error))
}

/// HTTP/3's error codes are all small.
pub(super) fn small(code: impl Into<u64>) -> u32 {
    code.into().try_into().unwrap_or(u32::MAX)
}

fn id(id: quinn::StreamId) -> StreamId {
    u64::from(id)
        .try_into()
        .expect("both are QUIC's stream ids")
}

pub(super) struct Writer {
    stream: SendStream,
    writing: Option<WriteBuf<Bytes>>,
    has_ended: bool,
}

impl Writer {
    pub(super) fn new(stream: SendStream) -> Self {
        Self {
            stream,
            writing: None,
            has_ended: false,
        }
    }
}

impl quic::SendStream<Bytes> for Writer {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<()>> {
        while let Some(frame) = self.writing.as_mut().filter(|frame| frame.has_remaining()) {
            let written = match self.stream.stage(frame.chunk()) {
                0 => ready!(self.stream.poll_send(cx, frame.chunk())).map_err(opaque)?,
                staged => staged,
            };
            frame.advance(written);
        }
        self.writing = None;
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, frame: T) -> Outcome<()> {
        if self.writing.is_some() {
            return Err(opaque(Error::OutcomeUnknown(broken(
                "a frame was left half written",
            ))));
        }
        self.writing = Some(frame.into());
        Ok(())
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Outcome<()>> {
        self.has_ended = true;
        self.stream.finish();
        Poll::Ready(Ok(()))
    }

    fn reset(&mut self, code: u64) {
        self.has_ended = true;
        self.stream.reset(small(code));
    }

    fn send_id(&self) -> StreamId {
        id(self.stream.id())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.has_ended {
            self.stream.reset(small(Code::H3_REQUEST_CANCELLED));
        }
    }
}

pub(super) struct Reader {
    stream: RecvStream,
    framing: Framing,
    connection: Connection,
    /// What the peer is told if this is dropped before the stream's end.
    farewell: Code,
}

impl Reader {
    pub(super) fn new(stream: RecvStream, connection: Connection, farewell: Code) -> Self {
        let framing = Framing::new(stream.id().dir());
        Self {
            stream,
            framing,
            connection,
            farewell,
        }
    }

    fn punish(&mut self, violation: Violation) -> StreamErrorIncoming {
        let code = small(violation.code());
        match violation {
            Violation::TooLong => self.stream.stop(code),
            _ => self
                .connection
                .close(code, violation.to_string().as_bytes()),
        }
        opaque(Error::OutcomeUnknown(broken(violation)))
    }
}

impl quic::RecvStream for Reader {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<Option<Bytes>>> {
        for _ in 0..MAX_IGNORED {
            if let Some(piece) = self
                .framing
                .next()
                .map_err(|violation| self.punish(violation))?
            {
                return Poll::Ready(Ok(Some(piece)));
            }
            let Some(chunk) = ready!(self.stream.poll_chunk(cx, usize::MAX)).map_err(opaque)?
            else {
                self.framing
                    .end()
                    .map_err(|violation| self.punish(violation))?;
                return Poll::Ready(Ok(None));
            };
            self.framing.feed(chunk);
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn stop_sending(&mut self, code: u64) {
        self.stream.stop(small(code));
    }

    fn recv_id(&self) -> StreamId {
        id(self.stream.id())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stream.stop(small(self.farewell));
    }
}

pub(super) struct Duplex(pub(super) Writer, pub(super) Reader);

impl quic::SendStream<Bytes> for Duplex {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<()>> {
        self.0.poll_ready(cx)
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, frame: T) -> Outcome<()> {
        self.0.send_data(frame)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<()>> {
        self.0.poll_finish(cx)
    }

    fn reset(&mut self, code: u64) {
        self.0.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.0.send_id()
    }
}

impl quic::RecvStream for Duplex {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<Option<Bytes>>> {
        self.1.poll_data(cx)
    }

    fn stop_sending(&mut self, code: u64) {
        self.1.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.1.recv_id()
    }
}

impl quic::BidiStream<Bytes> for Duplex {
    type SendStream = Writer;
    type RecvStream = Reader;

    fn split(self) -> (Writer, Reader) {
        (self.0, self.1)
    }
}
