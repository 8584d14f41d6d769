//! Sends HTTP/3 requests to one target over one shared connection, which is replaced as needed.
//!
//! A request moves to another connection only while none of it has been written.

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use firstflight_record::Target;
use h3::{
    ConnectionState,
    client::{RequestStream, SendRequest},
    error::StreamError,
};
use http::{Method, Request, Response, Uri, header::HOST, request, uri::Scheme};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout_at},
};
use tracing::Instrument;

use super::{
    Body, MAX_FIELD_SECTION,
    body::{self, Side, Unsent},
    broken, cause, drop_connection_fields, failure,
    stream::{Duplex, Reader},
    transport::{Boxed, Transport},
};
use crate::{
    BoxError, Cause, Client, Connection, Error,
    task::{Task, deadline, lock},
    telemetry,
};

/// A connection that has had no new request for this long takes no more. The server may be gone, or
/// the machine may have slept, and a new connection needs no more round trips.
const MAX_IDLE: Duration = Duration::from_secs(15);

/// Sends HTTP/3 requests to one target. [`Client::http`] makes it, and clones share its connection.
///
/// It is a tower `Service`, so a tonic client takes it in place of a `Channel`.
#[derive(Clone)]
pub struct HttpClient {
    shared: Arc<Shared>,
    expected_reply: usize,
}

struct Shared {
    client: Client,
    target: Target,
    /// Locked while a connection is made, so that requests made together share one.
    current: Arc<tokio::sync::Mutex<Option<Current>>>,
}

struct Current {
    session: Arc<Session>,
    /// On the monotonic clock, which counts sleep.
    used: Duration,
    _reaper: Task,
}

/// A connection, which closes when neither the client nor a response holds this.
struct Session {
    connection: Connection,
    requests: Mutex<SendRequest<Transport, Bytes>>,
}

/// Until it is dropped, h3 does not wait for the server, which would send the first flight off.
type Boarding = Option<oneshot::Sender<()>>;

impl Client {
    /// An HTTP/3 client for `target`, which connects when it has a request. Build this client with
    /// [`http3`](crate::ClientBuilder::http3).
    pub fn http(&self, target: Target) -> HttpClient {
        let shared = Shared {
            client: self.clone(),
            target,
            current: Arc::default(),
        };
        HttpClient {
            shared: Arc::new(shared),
            expected_reply: 0,
        }
    }
}

impl HttpClient {
    /// Pads first flights, as [`Call::expect_reply_of`](crate::Call::expect_reply_of) does.
    #[must_use]
    pub fn expect_reply_of(mut self, bytes: usize) -> Self {
        self.expected_reply = bytes;
        self
    }

    /// Sends `request`, and waits for the response's headers while the body goes on streaming.
    ///
    /// The URI may be just a path. The service sees the request at most once, and the error says
    /// whether it may have. The client's time limit covers connecting and sending the headers, but
    /// not the wait for the response. The response has its [`Connection`] among its extensions.
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<Body>, Error>
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let span = tracing::debug_span!("call", target = %self.shared.target);
        let result = self.exchange(request).instrument(span.clone()).await;
        span.in_scope(|| telemetry::called(&result));
        result
    }

    async fn exchange<B>(&self, request: Request<B>) -> Result<Response<Body>, Error>
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (mut head, body) = request.into_parts();
        complete(&mut head, &self.shared.target)
            .map_err(|error| Error::NotDelivered(broken(error)))?;
        let is_head = head.method == Method::HEAD;
        let (session, boarding, stream) = self.open(head).await?;
        let (send, mut recv) = stream.split();

        let (report, broke_off) = oneshot::channel();
        let mut upload = Box::pin(async move {
            let mut send = Side::Client(send);
            // A server that stops reading says why in its response, and a broken connection does too.
            if let Err(Unsent::Failed(error)) = body::send(&mut send, body, None).await {
                drop(report.send(error));
            }
        });
        // Whatever the body has ready joins the headers in the first flight.
        let is_done = poll_fn(|cx| Poll::Ready(upload.as_mut().poll(cx).is_ready())).await;
        let upload = (!is_done).then(|| Task::spawn(upload));
        drop(boarding);

        let mut response = tokio::select! {
            biased;
            Ok(error) = broke_off => {
                return Err(Error::OutcomeUnknown(broken(format!("the request's body failed: {error}"))));
            }
            response = final_response(&mut recv) => response?,
        };
        let has_body = !is_head && !matches!(response.status().as_u16(), 204 | 304);
        let length = body::length(response.headers()).map_err(Error::OutcomeUnknown)?;
        response.extensions_mut().insert(session.connection.clone());
        Ok(response.map(|()| {
            Body::new(
                Side::Client(recv),
                length.filter(|_| has_body),
                (upload, session),
            )
        }))
    }

    /// Writes the headers. If the shared connection turns out to take no more requests, a new one does.
    async fn open(
        &self,
        head: request::Parts,
    ) -> Result<(Arc<Session>, Boarding, RequestStream<Duplex, Bytes>), Error> {
        let deadline = deadline(self.shared.client.timeout());
        let opening = async {
            let mut is_retry = false;
            loop {
                let (session, boarding) = self.session().await?;
                let mut requests = lock(&session.requests).clone();
                let error = match requests
                    .send_request(Request::from_parts(head.clone(), ()))
                    .await
                {
                    Ok(stream) => return Ok((session, boarding, stream)),
                    Err(error @ StreamError::HeaderTooBig { .. }) => {
                        Error::NotDelivered(broken(error))
                    }
                    // No service is given a request without all of its headers.
                    Err(error) => match failure(error) {
                        Error::OutcomeUnknown(cause) => Error::NotDelivered(cause),
                        error => error,
                    },
                };
                if is_retry || boarding.is_some() || session.is_open() {
                    return Err(error);
                }
                telemetry::calling_again(&error);
                is_retry = true;
            }
        };
        let timed_out = Err(Error::NotDelivered(Cause::TimedOut));
        timeout_at(deadline, opening).await.unwrap_or(timed_out)
    }

    async fn session(&self) -> Result<(Arc<Session>, Boarding), Error> {
        let Shared {
            client,
            target,
            current: place,
        } = &*self.shared;
        let mut current = place.lock().await;
        let clock = client.clock();
        if let Some(current) = current
            .as_mut()
            .filter(|current| current.is_fresh(clock.monotonic()))
        {
            current.used = clock.monotonic();
            return Ok((current.session.clone(), None));
        }
        let (session, boarding) =
            Session::start(client.dial(target, self.expected_reply).await?).await?;
        let place = Arc::downgrade(place);
        *current = Some(Current {
            session: session.clone(),
            used: clock.monotonic(),
            _reaper: Task::spawn(async move {
                loop {
                    sleep(MAX_IDLE / 3).await;
                    let Some(place) = place.upgrade() else { return };
                    place
                        .lock()
                        .await
                        .take_if(|current| !current.is_fresh(clock.monotonic()));
                }
            }),
        });
        Ok((session, boarding))
    }
}

impl Current {
    fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.used) < MAX_IDLE && self.session.is_open()
    }
}

impl Session {
    async fn start(connection: Connection) -> Result<(Arc<Self>, Boarding), Error> {
        let mut builder = h3::client::builder();
        builder
            .max_field_section_size(MAX_FIELD_SECTION)
            .send_grease(false);
        let built = builder.build(Transport::new(connection.clone())).await;
        let (mut h3, requests) = built.map_err(|error| Error::NotDelivered(cause(error)))?;
        let (boarding, boarded) = oneshot::channel();
        let watched = connection.clone();
        // It ends with the connection, which h3 closes when the last `SendRequest` is dropped.
        tokio::spawn(async move {
            let _ = boarded.await;
            // If the handshake fails, the streams are told why before h3 can close the connection.
            drop(watched.established().await);
            h3.wait_idle().await
        });
        let session = Self {
            connection,
            requests: Mutex::new(requests),
        };
        Ok((Arc::new(session), Some(boarding)))
    }

    fn is_open(&self) -> bool {
        !self.connection.is_closed() && !lock(&self.requests).is_closing()
    }
}

/// Skips informational responses, such as 103 Early Hints.
async fn final_response(stream: &mut RequestStream<Reader, Bytes>) -> Result<Response<()>, Error> {
    loop {
        let response = stream.recv_response().await.map_err(failure)?;
        if !response.status().is_informational() {
            return Ok(response);
        }
    }
}

/// Gives the URI the scheme and the authority that HTTP/3 requires, from `host` or else the target.
fn complete(head: &mut request::Parts, target: &Target) -> Result<(), BoxError> {
    drop_connection_fields(&mut head.headers);
    let mut uri = head.uri.clone().into_parts();
    let authority = match (uri.authority.take(), head.headers.remove(HOST)) {
        (Some(authority), Some(host)) if authority.as_str() != host => {
            return Err("the host header contradicts the URI".into());
        }
        (Some(authority), _) => authority,
        (None, Some(host)) => host.as_bytes().try_into()?,
        (None, None) => match (target.address(), target.port()) {
            (Some(address), _) => {
                std::net::SocketAddr::new(address.ip(), address.port()).to_string()
            }
            (None, Some(port)) => format!("{}:{port}", target.host()),
            (None, None) => target.host().to_owned(),
        }
        .try_into()?,
    };
    uri.authority = Some(authority);
    if head.method != Method::CONNECT {
        uri.scheme.get_or_insert(Scheme::HTTPS);
        uri.path_and_query
            .get_or_insert(http::uri::PathAndQuery::from_static("/"));
    }
    head.uri = Uri::from_parts(uri)?;
    Ok(())
}

impl<B> tower_service::Service<Request<B>> for HttpClient
where
    B: http_body::Body + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = Boxed<Result<Response<Body>, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.clone();
        Box::pin(async move { client.send(request).await })
    }
}

impl fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HttpClient")
            .field(&self.shared.target)
            .finish()
    }
}
