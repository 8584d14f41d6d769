//! Bodies in both directions, with their trailers. Neither is buffered, so QUIC's flow control
//! reaches the other end.

use std::{
    any::Any,
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use h3::error::StreamError;
use http::{HeaderMap, header::CONTENT_LENGTH};
use http_body::{Frame, SizeHint};
use tokio::{
    sync::oneshot,
    time::{Sleep, sleep, timeout},
};

use super::{
    broken, failure,
    stream::{Reader, Writer},
};
use crate::{BoxError, Cause, Error};

/// The most of a body that is written in one frame, and so within one limit of time.
const MAX_PIECE: usize = 64 << 10;

/// h3 has the same methods on a client's and a server's streams, but no trait for them.
pub(super) enum Side<C, S> {
    Client(C),
    Server(S),
}

pub(super) type Half<S> =
    Side<h3::client::RequestStream<S, Bytes>, h3::server::RequestStream<S, Bytes>>;

macro_rules! either {
    ($half:expr, $stream:ident => $action:expr) => {
        match $half {
            Side::Client($stream) => $action,
            Side::Server($stream) => $action,
        }
    };
}

/// The body of a request on a server, or of a response on a client.
///
/// A body that is cut off, or differs from its `content-length`, ends with an error. Dropping a
/// response's body cancels the request, along with what is left of its upload.
pub struct Body {
    stream: Box<Half<Reader>>,
    stage: Stage,
    /// What `content-length` says is still to come.
    left: Option<u64>,
    patience: Option<Patience>,
    /// The connection, and the upload.
    _owned: Box<dyn Any + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Data,
    Trailers,
    Ended,
}

/// Keeps a client that has gone quiet from holding one of the server's places.
struct Patience {
    limit: Duration,
    waiting: Option<Pin<Box<Sleep>>>,
    /// Closed once the place has been given back.
    place: oneshot::Sender<()>,
}

impl Body {
    pub(super) fn new(
        stream: Half<Reader>,
        length: Option<u64>,
        owned: impl Any + Send + Sync,
    ) -> Self {
        Self {
            stream: Box::new(stream),
            stage: Stage::Data,
            left: length,
            patience: None,
            _owned: Box::new(owned),
        }
    }

    /// Fails a read that waits longer than `limit`, for as long as the result is kept.
    pub(super) fn limit_silence(&mut self, limit: Duration) -> oneshot::Receiver<()> {
        let (place, held) = oneshot::channel();
        self.patience = Some(Patience {
            limit,
            waiting: None,
            place,
        });
        held
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let mismatch = || Error::OutcomeUnknown(broken("the body differs from its content-length"));
        if self.stage == Stage::Data {
            let data = either!(&mut *self.stream, stream => stream.poll_recv_data(cx).map_ok(|data| data.map(into_bytes)));
            if let Some(data) = ready!(data).map_err(failure)? {
                if let Some(left) = &mut self.left {
                    *left = left.checked_sub(data.len() as u64).ok_or_else(mismatch)?;
                }
                return Poll::Ready(Ok(Some(Frame::data(data))));
            }
            if self.left.is_some_and(|left| left > 0) {
                return Poll::Ready(Err(mismatch()));
            }
            self.stage = Stage::Trailers;
        }
        let trailers = ready!(either!(&mut *self.stream, stream => stream.poll_recv_trailers(cx)));
        self.stage = Stage::Ended;
        Poll::Ready(Ok(trailers.map_err(failure)?.map(Frame::trailers)))
    }
}

impl Patience {
    fn has_run_out(&mut self, is_waiting: bool, cx: &mut Context<'_>) -> bool {
        if !is_waiting || self.place.is_closed() {
            self.waiting = None;
            return false;
        }
        let waiting = self
            .waiting
            .get_or_insert_with(|| Box::pin(sleep(self.limit)));
        waiting.as_mut().poll(cx).is_ready()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        if this.stage == Stage::Ended {
            return Poll::Ready(None);
        }
        let mut next = this.poll_next(cx);
        if let Some(patience) = &mut this.patience
            && patience.has_run_out(next.is_pending(), cx)
        {
            next = Poll::Ready(Err(Error::OutcomeUnknown(Cause::TimedOut)));
        }
        // Part of the message has arrived, so nothing can be said to be undelivered any more.
        let next = ready!(next)
            .map_err(|error| error.cause().cloned().map_or(error, Error::OutcomeUnknown));
        if next.is_err() {
            this.stage = Stage::Ended;
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.stage == Stage::Ended
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("stage", &self.stage)
            .finish_non_exhaustive()
    }
}

/// The `content-length` in `headers`. It is an error if that is no number, or they give several.
pub(super) fn length(headers: &HeaderMap) -> Result<Option<u64>, Cause> {
    let mut values = headers.get_all(CONTENT_LENGTH).iter();
    let Some(first) = values.next() else {
        return Ok(None);
    };
    let digits = first
        .to_str()
        .ok()
        .filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    match digits.and_then(|digits| digits.parse().ok()) {
        Some(length) if values.all(|other| other == first) => Ok(Some(length)),
        _ => Err(broken("the content-length is not one number")),
    }
}

fn into_bytes(mut data: impl Buf) -> Bytes {
    data.copy_to_bytes(data.remaining())
}

/// Why a body was not sent to its end.
pub(super) enum Unsent {
    /// The peer stopped reading it, or the connection ended.
    Unwanted,
    Failed(BoxError),
}

impl From<StreamError> for Unsent {
    fn from(error: StreamError) -> Self {
        match error {
            StreamError::HeaderTooBig { .. } => Self::Failed(error.into()),
            _ => Self::Unwanted,
        }
    }
}

/// Takes a peer that holds up `write` for longer than `patience` to have stopped reading.
pub(super) async fn within(
    patience: Option<Duration>,
    write: impl Future<Output = Result<(), StreamError>>,
) -> Result<(), Unsent> {
    match patience {
        Some(limit) => Ok(timeout(limit, write).await.or(Err(Unsent::Unwanted))??),
        None => Ok(write.await?),
    }
}

/// Sends `body` and finishes `stream`. After an error, dropping the stream resets it.
pub(super) async fn send<B>(
    stream: &mut Half<Writer>,
    body: B,
    patience: Option<Duration>,
) -> Result<(), Unsent>
where
    B: http_body::Body<Error: Into<BoxError>>,
{
    let mut body = pin!(body);
    let mut poll_next = |cx: &mut Context<'_>| {
        let frame = body
            .as_mut()
            .poll_frame(cx)
            .map_ok(|frame| frame.map_data(into_bytes));
        frame.map_err(|error| Unsent::Failed(error.into()))
    };
    while let Some(frame) = poll_fn(&mut poll_next).await {
        match frame?.into_data().map_err(Frame::into_trailers) {
            Ok(mut data) => {
                while !data.is_empty() {
                    let piece = data.split_to(data.len().min(MAX_PIECE));
                    either!(stream, stream => within(patience, stream.send_data(piece)).await)?;
                }
            }
            Err(Ok(trailers)) => {
                either!(stream, stream => within(patience, stream.send_trailers(trailers)).await)?;
                break;
            }
            Err(Err(_unknown)) => {}
        }
    }
    Ok(either!(stream, stream => stream.finish().await)?)
}
