//! Runs a handler for every request on every connection, and drains them on shutdown.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::SetOnce,
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::{
    Request, Server, listener,
    request::{Handler, Service},
};
use crate::{BoxError, Connection, protocol::Close, telemetry};

/// A connection that has brought no request for this long is closed, unless the application has kept
/// a handle to it. Otherwise a client could hold its place and fill its buffers for ever.
const MAX_IDLE: Duration = Duration::from_secs(60);

impl Server {
    /// Answers each [`call`](crate::Client::call) with `handler`, until [`shutdown`](Self::shutdown).
    ///
    /// The handler runs at most once for a request, and only when the whole request is in. Its error
    /// or panic reaches that caller as [`Error::Failed`](crate::Error::Failed), with the error's text,
    /// and harms no other request. If this future is dropped, so are the handlers in progress.
    ///
    /// Unidirectional streams and datagrams are discarded within 20 s, until the application first
    /// asks their connection for one of that kind.
    pub async fn serve<F, B>(&self, handler: impl Fn(Request) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Into<Bytes>,
    {
        let responder = self.responder(handler);
        self.serve_each(move |connection| responder.serve(connection))
            .await;
    }

    /// Like [`serve`](Self::serve), for a server that speaks other protocols too and so runs its own
    /// [`accept`](Self::accept) loop.
    ///
    /// ```
    /// use firstflight::{ALPN, Client, Identity, Server};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let builder = Server::builder(Identity::generate()).alpns([ALPN, b"chat/1"]);
    /// let server = builder.bind("127.0.0.1:0").await?;
    /// let target = server.target();
    /// let calls = server.responder(|request| async move { Ok(request.body) });
    /// tokio::spawn(async move {
    ///     while let Some(connection) = server.accept().await {
    ///         if connection.alpn().as_deref() == Some(ALPN) {
    ///             tokio::spawn(calls.serve(connection));
    ///         }
    ///     }
    /// });
    /// assert_eq!(Client::new()?.call(&target, b"hello").await?, "hello");
    /// # Ok(()) }
    /// ```
    pub fn responder<F, B>(
        &self,
        handler: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Responder
    where
        F: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Into<Bytes>,
    {
        let handler = Arc::new(handler);
        let handler: Handler = Box::new(move |request| {
            let handler = handler.clone();
            Box::pin(async move { handler(request).await.map(Into::into) })
        });
        Responder {
            service: Arc::new(Service::new(handler, self.0.limits)),
            stopping: self.0.stopping.clone(),
        }
    }
}

/// Answers calls on the connections that it is given. [`Server::responder`] makes it.
///
/// The server's limits on requests hold for all those connections together.
#[derive(Clone)]
pub struct Responder {
    service: Arc<Service>,
    stopping: Arc<SetOnce<()>>,
}

impl Responder {
    /// Answers calls until `connection` ends, or the server shuts down and they have all finished.
    /// It closes a connection that has brought no request for 60 s and has no other handle.
    pub fn serve(&self, connection: Connection) -> impl Future<Output = ()> + Send + use<> {
        serve(connection, self.service.clone(), self.stopping.clone())
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}

async fn serve(connection: Connection, service: Arc<Service>, stopping: Arc<SetOnce<()>>) {
    let mut stopped = std::pin::pin!(stopping.wait());
    let mut idle = std::pin::pin!(sleep(MAX_IDLE));
    let mut sweeping = std::pin::pin!(connection.sweep_unclaimed());
    let mut requests = JoinSet::new();
    let mut is_kept = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => break,
            never = &mut sweeping => match never {},
            Some(_) = requests.join_next() => {}
            streams = connection.accept_bi() => {
                let Ok((send, recv)) = streams else { break };
                idle.as_mut().reset(Instant::now() + MAX_IDLE);
                let span = telemetry::request_span(&connection, recv.id());
                requests.spawn(service.clone().answer(connection.clone(), send, recv).instrument(span));
            }
            () = &mut idle => {
                // What was sent through a handle that has only just gone gets time to arrive.
                let was_kept = std::mem::replace(&mut is_kept, connection.is_shared());
                if !(was_kept || is_kept) {
                    break;
                }
                idle.set(sleep(MAX_IDLE));
            }
        }
    }
    // A handler that has started runs to its end, even if its caller has gone.
    while requests.join_next().await.is_some() {}
    let accepted = connection.seal();
    let close = match stopping.initialized() {
        true => Close::ShuttingDown(Some(accepted)),
        false => Close::Idle(accepted),
    };
    listener::dismiss(&connection, close).await;
}
