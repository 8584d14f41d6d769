//! Runs a tower service for every request on every connection, and drains them on shutdown.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use h3::{error::Code, server::RequestResolver};
use http::{Method, Request, Response, StatusCode};
use tokio::{
    sync::SetOnce,
    task::JoinSet,
    time::{sleep, timeout, timeout_at},
};
use tower_service::Service;
use tracing::Instrument;

use super::{
    Body, MAX_FIELD_SECTION,
    body::{self, Side, Unsent},
    drop_connection_fields,
    stream::small,
    transport::{Boxed, Transport},
};
use crate::{
    BoxError, Connection, Server,
    protocol::Close,
    server::{listener::dismiss, turns::Turns},
    task::deadline,
    telemetry::{self, Escaped, Served},
};

/// A connection is drained after this many requests that got no whole response. h3 and quinn keep a
/// few bytes for some of those, and so a flood of cancelled requests has to pay for handshakes.
const MAX_UNANSWERED: usize = 4096;
/// A connection without a request for this long is closed, so that it cannot hold its place for ever.
const MAX_IDLE: Duration = Duration::from_secs(60);
/// A response is given up when its client has taken none of it for this long. A slow link needs
/// minutes for one window of flow control.
const MAX_STALL: Duration = Duration::from_secs(300);

#[derive(Debug)]
struct Limits {
    /// A turn for each request whose response has no headers yet.
    turns: Turns,
    timeout: Duration,
}

impl Server {
    /// Answers HTTP/3 requests with `service`, until [`shutdown`](Self::shutdown). Build the server
    /// with [`http3`](crate::ServerBuilder::http3).
    ///
    /// Each request has its [`Connection`] among its extensions, which tells who the client is. An
    /// error or a panic becomes status 500. When a client cancels a request, its future is dropped.
    pub async fn serve_http<S, B>(&self, service: S)
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let responder = self.http_responder(service);
        self.serve_each(move |connection| responder.serve(connection))
            .await;
    }

    /// Like [`serve_http`](Self::serve_http), for a server that speaks other protocols too and so
    /// runs its own [`accept`](Self::accept) loop. See [`responder`](Self::responder).
    pub fn http_responder<S>(&self, service: S) -> HttpResponder<S> {
        let (requests, timeout) = self.request_limits();
        let limits = Arc::new(Limits {
            turns: Turns::new(requests),
            timeout,
        });
        HttpResponder {
            service,
            limits,
            stopping: self.stopping(),
        }
    }
}

/// Answers HTTP/3 requests on the connections that it is given. [`Server::http_responder`] makes it.
#[derive(Clone, Debug)]
pub struct HttpResponder<S> {
    service: S,
    limits: Arc<Limits>,
    stopping: Arc<SetOnce<()>>,
}

impl<S, B> HttpResponder<S>
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body + Send + 'static,
    B::Error: Into<BoxError>,
{
    /// Answers requests until `connection` ends, or the server shuts down and they have all finished.
    pub fn serve(&self, connection: Connection) -> impl Future<Output = ()> + Send + use<S, B> {
        serve(
            connection,
            self.service.clone(),
            self.limits.clone(),
            self.stopping.clone(),
        )
    }
}

async fn serve<S, B>(
    connection: Connection,
    service: S,
    limits: Arc<Limits>,
    stopping: Arc<SetOnce<()>>,
) where
    S: Service<Request<Body>, Response = Response<B>, Future: Send, Error: Into<BoxError>>
        + Clone
        + Send
        + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    let mut builder = h3::server::builder();
    builder
        .max_field_section_size(MAX_FIELD_SECTION)
        .send_grease(false);
    let Ok(Ok(mut h3)) = timeout(
        limits.timeout,
        builder.build(Transport::new(connection.clone())),
    )
    .await
    else {
        return;
    };
    let mut stopping = pin!(stopping.wait());
    let mut sweeping = pin!(connection.sweep_unclaimed());
    let mut requests = JoinSet::new();
    let (mut accepted, mut unanswered) = (0, 0);
    let is_idle = loop {
        let resolver = tokio::select! {
            biased;
            _ = &mut stopping => break false,
            never = &mut sweeping => match never {},
            Some(served) = requests.join_next() => {
                unanswered += usize::from(!matches!(served, Ok(Served::Done)));
                if unanswered == MAX_UNANSWERED {
                    break false;
                }
                continue;
            }
            resolver = h3.accept() => resolver,
            () = sleep(MAX_IDLE), if requests.is_empty() => break true,
        };
        let resolver = match resolver {
            Ok(Some(resolver)) => resolver,
            Ok(None) => break true,
            Err(error) => return tracing::debug!(error = %Escaped(error), "the connection ended"),
        };
        let exchange = Exchange {
            connection: connection.clone(),
            limits: limits.clone(),
            delivery: h3
                .inner
                .conn
                .delivery
                .take()
                .expect("it is set for each accepted stream"),
        };
        let stream = quinn::StreamId::new(quinn::Side::Client, quinn::Dir::Bi, accepted);
        let span = telemetry::request_span(&connection, stream);
        let answer = exchange.answer(resolver, service.clone());
        requests.spawn(async move { answer.await.count() }.instrument(span));
        accepted += 1;
    };

    let close = match is_idle {
        true => Close::Idle(connection.seal()),
        false => Close::ShuttingDown(Some(connection.seal())),
    };
    // GOAWAY names the first request that is not taken, which is one past the last that was.
    drop(timeout(limits.timeout, h3.shutdown(1)).await);
    tokio::select! {
        biased;
        () = reject_all(&connection) => {}
        () = async { while requests.join_next().await.is_some() {} } => {}
    }
    dismiss(&connection, close).await;
}

/// Ends with the connection.
async fn reject_all(connection: &Connection) {
    let Ok(quinn) = connection.underlying().await else {
        return;
    };
    while let Ok((mut send, mut recv)) = quinn.accept_bi().await {
        drop(send.reset(small(Code::H3_REQUEST_REJECTED).into()));
        drop(recv.stop(small(Code::H3_REQUEST_REJECTED).into()));
    }
}

struct Exchange {
    connection: Connection,
    limits: Arc<Limits>,
    delivery: Boxed<()>,
}

impl Exchange {
    async fn answer<S, B>(
        mut self,
        resolver: RequestResolver<Transport, Bytes>,
        service: S,
    ) -> Served
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>>,
        B: http_body::Body<Error: Into<BoxError>>,
    {
        let deadline = deadline(self.limits.timeout);
        let Ok(Ok((request, mut stream))) = timeout_at(deadline, resolver.resolve_request()).await
        else {
            return Served::Malformed;
        };
        let Ok(length) = body::length(request.headers()) else {
            stream.stop_stream(Code::H3_MESSAGE_ERROR);
            return Served::Malformed;
        };
        let turn = self.limits.turns.take(&self.connection);
        let Ok(turn) = timeout_at(deadline, turn).await else {
            stream.stop_stream(Code::H3_REQUEST_REJECTED);
            return Served::Busy;
        };

        let (mut send, recv) = stream.split();
        let mut request = request.map(|()| Body::new(Side::Server(recv), length, ()));
        request.extensions_mut().insert(self.connection);
        let is_head = request.method() == Method::HEAD;
        let held = (turn, request.body_mut().limit_silence(self.limits.timeout));
        let respond = async {
            let response = call(service, request).await;
            drop(held);
            let (mut head, body) = response.into_parts();
            let served = if body.is_some() {
                Served::Done
            } else {
                Served::Failed
            };
            drop_connection_fields(&mut head.headers);
            let has_body = !is_head && !matches!(head.status.as_u16(), 204 | 304);
            let head = send.send_response(Response::from_parts(head, ()));
            body::within(Some(MAX_STALL), head).await?;
            match body.filter(|_| has_body) {
                Some(body) => body::send(&mut Side::Server(send), body, Some(MAX_STALL)).await?,
                None => send.finish().await?,
            }
            Ok(served)
        };
        let result = tokio::select! {
            biased;
            result = respond => result,
            () = &mut self.delivery => Err(Unsent::Unwanted),
        };
        match result {
            Ok(served) => {
                // Closing the connection any sooner would lose the end of the response.
                let delivered = timeout(MAX_STALL, self.delivery).await;
                delivered.map_or(Served::Cancelled, |()| served)
            }
            Err(Unsent::Unwanted) => Served::Cancelled,
            Err(Unsent::Failed(error)) => {
                tracing::warn!(error = %Escaped(error), "the response broke off");
                Served::Failed
            }
        }
    }
}

/// The service's response, or status 500 without a body. The error may hold anything, so the client
/// is not sent it.
async fn call<S, B>(mut service: S, request: Request<Body>) -> Response<Option<B>>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>>,
{
    let mut response = pin!(async move {
        poll_fn(|cx| service.poll_ready(cx).map_err(Into::<BoxError>::into)).await?;
        service.call(request).await.map_err(Into::into)
    });
    let response = poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| response.as_mut().poll(cx)))
            .unwrap_or_else(|_| Poll::Ready(Err::<_, BoxError>("it panicked".into())))
    });
    match response.await {
        Ok(response) => response.map(Some),
        Err(error) => {
            tracing::warn!(error = %Escaped(error), "the service failed");
            let mut response = Response::new(None);
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            response
        }
    }
}
