//! What `serve` serves: an echo, or a TCP backend. Each takes both calls and tunnels.
//!
//! The backend's address and its errors go to the log. A client is told only what kind of thing failed.

use std::{sync::Arc, time::Duration};

use firstflight::{BoxError, Bytes, Connection, Request, Server};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};

use crate::{
    events::Events,
    tunnel::{self, Fault, Tunnel},
};

/// The protocols that a service speaks.
pub(crate) const ALPNS: [&[u8]; 2] = [firstflight::ALPN, tunnel::ALPN];

/// A reply is large once it is longer than this.
const SMALL_REPLY: usize = 64 << 10;
/// How many large replies are read from the backend at once. The others wait in its sockets.
pub(crate) const LARGE_REPLIES: usize = 16;

const UNREACHABLE: &str = "the server cannot reach its backend";

#[derive(Debug)]
pub(crate) struct Service {
    /// `HOST:PORT`, or `None` for an echo.
    pub(crate) backend: Option<String>,
    pub(crate) events: Events,
    /// A permit for each tunnel, and for each call that is at the backend.
    pub(crate) places: Semaphore,
    /// A permit for each large reply that is being read.
    pub(crate) large_replies: Semaphore,
    pub(crate) timeout: Duration,
    pub(crate) max_size: usize,
}

impl Service {
    /// Serves until the server shuts down, and then lets the work in progress finish.
    pub(crate) async fn run(self, server: &Server) {
        let service = Arc::new(self);
        let responder = server.responder({
            let service = service.clone();
            move |request| service.clone().answer(request)
        });
        let (mut callers, mut tunnels) = (JoinSet::new(), JoinSet::new());
        loop {
            let connection = tokio::select! {
                Some(_) = callers.join_next() => continue,
                Some(_) = tunnels.join_next() => continue,
                connection = server.accept() => connection,
            };
            let Some(connection) = connection else { break };
            match connection.alpn().as_deref() {
                Some(tunnel::ALPN) => tunnels.spawn(service.clone().host(connection)),
                _ => callers.spawn(responder.serve(connection)),
            };
        }
        drop(
            timeout(tunnel::GRACE, async {
                while tunnels.join_next().await.is_some() {}
            })
            .await,
        );
        drop(tunnels);
        while callers.join_next().await.is_some() {}
    }

    async fn answer(self: Arc<Self>, request: Request) -> Result<Bytes, BoxError> {
        let report = self
            .events
            .request(&request.connection, request.body.len(), request.early);
        let Some(backend) = &self.backend else {
            report.await;
            return Ok(request.body);
        };
        let _place = self.places.acquire().await?;
        report.await;
        let mut tcp = self.connect(backend).await.ok_or(UNREACHABLE)?;
        let (reader, mut writer) = tcp.split();
        let broke_off = |error: std::io::Error| {
            tracing::warn!(backend, %error, "the backend broke off");
            BoxError::from("the backend broke off")
        };
        // Both at once, since a backend may answer before it has read everything.
        let write = async {
            writer.write_all(&request.body).await.map_err(broke_off)?;
            writer.shutdown().await.map_err(broke_off)
        };
        let read = async {
            let mut reply = Vec::new();
            let mut reader = reader.take((self.max_size as u64).saturating_add(1));
            let mut start = (&mut reader).take(SMALL_REPLY as u64 + 1);
            if start.read_to_end(&mut reply).await.map_err(broke_off)? > SMALL_REPLY {
                let _turn = self.large_replies.acquire().await?;
                reader.read_to_end(&mut reply).await.map_err(broke_off)?;
            }
            match reply.len() {
                len if len <= self.max_size => Ok(reply),
                _ => Err(format!("the reply is over the limit of {} bytes", self.max_size).into()),
            }
        };
        let ((), reply) = tokio::try_join!(write, read)?;
        tunnel::release(tcp);
        Ok(reply.into())
    }

    async fn host(self: Arc<Self>, connection: Connection) {
        let client = connection.remote_address();
        if let Err(fault) = self.try_host(connection).await {
            tracing::debug!(?client, %fault, "a tunnel failed");
        }
    }

    async fn try_host(&self, connection: Connection) -> Result<(), Fault> {
        let opening = timeout(self.timeout, Tunnel::accept(connection.clone())).await;
        let tunnel = opening.map_err(|_| Fault::Malformed)??;
        let Ok(_place) = self.places.try_acquire() else {
            tunnel
                .abort("the server is at its limit of connections")
                .await;
            return Ok(());
        };
        self.events
            .request(&connection, tunnel.first_len(), tunnel.is_early())
            .await;
        let Some(backend) = &self.backend else {
            return tunnel.echo().await;
        };
        match self.connect(backend).await {
            Some(tcp) => tunnel.carry(tcp).await?,
            None => tunnel.abort(UNREACHABLE).await,
        }
        Ok(())
    }

    async fn connect(&self, backend: &str) -> Option<TcpStream> {
        let connect = async {
            let tcp = timeout(self.timeout, TcpStream::connect(backend)).await??;
            tunnel::prepare(&tcp).map(|()| tcp)
        };
        let tcp = connect.await;
        tcp.inspect_err(|error| tracing::warn!(backend, %error, "cannot reach the backend"))
            .ok()
    }
}
