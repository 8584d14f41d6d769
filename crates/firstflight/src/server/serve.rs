//! Runs a handler for every request on every connection, and drains them on shutdown.

use std::sync::Arc;

use bytes::Bytes;
use tokio::{sync::watch, task::JoinSet};

use super::{
    Request, Server, listener,
    request::{Handler, Service},
    stopped,
};
use crate::{BoxError, Connection, protocol::Close};

impl Server {
    /// Answers each [`call`](crate::Client::call) with `handler`, until [`shutdown`](Self::shutdown).
    ///
    /// The handler runs at most once for a request, and only when the whole request is in. Its error
    /// or panic reaches that caller as [`Error::Failed`](crate::Error::Failed), with the error's text,
    /// and harms no other request. If this future is dropped, so are the handlers in progress.
    pub async fn serve<F, B>(&self, handler: impl Fn(Request) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Into<Bytes>,
    {
        let handler = Arc::new(handler);
        let handler: Handler = Box::new(move |request| {
            let handler = handler.clone();
            Box::pin(async move { handler(request).await.map(Into::into) })
        });
        let service = Arc::new(Service::new(handler, self.0.limits));
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => {}
                connection = self.accept() => match connection {
                    Some(connection) => drop(connections.spawn(serve(connection, service.clone(), self.0.stopping.subscribe()))),
                    None => break,
                },
            }
        }
        while connections.join_next().await.is_some() {}
    }
}

async fn serve(connection: Connection, service: Arc<Service>, stopping: watch::Receiver<bool>) {
    let mut stopped = std::pin::pin!(stopped(stopping));
    let mut requests = JoinSet::new();
    let mut accepted = 0;
    loop {
        tokio::select! {
            biased;
            () = &mut stopped => break,
            Some(_) = requests.join_next() => {}
            streams = connection.accept_bi() => {
                let Ok((send, recv)) = streams else { break };
                accepted += 1;
                requests.spawn(service.clone().answer(connection.clone(), send, recv));
            }
        }
    }
    // A handler that has started runs to its end, even if its caller has gone.
    while requests.join_next().await.is_some() {}
    listener::dismiss(&connection, Close::ShuttingDown(Some(accepted))).await;
}
