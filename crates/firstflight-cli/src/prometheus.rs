//! The endpoint that Prometheus scrapes: `GET /metrics`, one request a connection.
//!
//! Connections, request size and time are all bounded, so a scraper cannot harm the server.

use std::{io, net::SocketAddr, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{exit::Failure, options};

/// Further connections wait.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST: u64 = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Starts to record metrics, and serves them for the life of the process.
pub(crate) async fn start(address: &str) -> Result<SocketAddr, Failure> {
    let listener = options::listen_tcp(address).await?;
    let (address, metrics) = (
        listener.local_addr()?,
        PrometheusBuilder::new().install_recorder()?,
    );
    firstflight::telemetry::describe();
    tokio::spawn(serve(listener, metrics));
    Ok(address)
}

async fn serve(listener: TcpListener, metrics: PrometheusHandle) {
    let mut scrapes = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = scrapes.join_next() => {}
            accepted = listener.accept(), if scrapes.len() < MAX_CONNECTIONS => match accepted {
                Ok((tcp, _)) => drop(scrapes.spawn(timeout(TIMEOUT, answer(tcp, metrics.clone())))),
                Err(_) => sleep(Duration::from_millis(200)).await,
            },
        }
    }
}

async fn answer(mut tcp: TcpStream, metrics: PrometheusHandle) -> io::Result<()> {
    let mut lines = BufReader::new(&mut tcp).take(MAX_REQUEST).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while !lines
        .next_line()
        .await?
        .ok_or(io::ErrorKind::UnexpectedEof)?
        .is_empty()
    {}

    let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
        ["GET", "/metrics", ..] => ("200 OK", metrics.render()),
        _ => ("404 Not Found", "Try GET /metrics.\n".to_owned()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    tcp.write_all(response.as_bytes()).await?;
    tcp.shutdown().await
}
