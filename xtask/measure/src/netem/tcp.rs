//! The rows that run between namespaces: the kernel's TCP, with and without rustls.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use firstflight_testkit::{Setup, tls};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustls::{ClientConnection, ServerConnection, StreamOwned};

use super::{
    PATIENCE,
    hosts::{Hosts, SERVER},
    stage::{Contender, Sample},
};
use crate::REQUEST;

pub(super) async fn requests(hosts: Hosts, reply: Bytes, with_tls: bool) -> Result<Contender> {
    let listener = hosts.server().run(|| Ok(TcpListener::bind((SERVER, 0))?));
    let listener = Arc::new(listener.await?);
    set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
    let address = listener.local_addr()?;
    let (client, server) = tls::configs(tls::Mode::ServerOnly);
    let (client, server) = (Arc::new(client), Arc::new(server));

    Ok(Contender::new(async move || {
        let (listener, reply, len) = (listener.clone(), reply.clone(), reply.len());
        let (client, server) = (client.clone(), server.clone());
        let served = hosts.server().run(move || {
            let stream = tuned(listener.accept()?.0)?;
            Ok(match with_tls {
                true => answer(
                    StreamOwned::new(ServerConnection::new(server)?, stream),
                    &reply,
                ),
                false => answer(stream, &reply),
            }?)
        });
        let waited = hosts.client().run(move || {
            let started = Instant::now();
            let stream = tuned(TcpStream::connect_timeout(&address, PATIENCE)?)?;
            let answered = if with_tls {
                let session = ClientConnection::new(client, Setup::SERVER_NAME.try_into()?)?;
                ask(StreamOwned::new(session, stream), len)?
            } else {
                ask(stream, len)?
            };
            Ok(answered - started)
        });
        let waited = waited.await?;
        served.await?;
        Ok(sample(waited))
    }))
}

fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn ask(mut stream: impl Read + Write, len: usize) -> io::Result<Instant> {
    stream.write_all(REQUEST)?;
    stream.flush()?;
    stream.read_exact(&mut vec![0; len])?;
    Ok(Instant::now())
}

fn answer(mut stream: impl Read + Write, reply: &[u8]) -> io::Result<()> {
    stream.read_exact(&mut [0; REQUEST.len()])?;
    stream.write_all(reply)?;
    stream.flush()
}

/// Nothing sends a lost echo again, so it is given up on sooner than a request.
pub(super) fn echo_patience(round_trip: Duration) -> Duration {
    3 * round_trip + Duration::from_secs(3)
}

pub(super) async fn echo(hosts: Hosts) -> Result<Contender> {
    let patience = Some(echo_patience(hosts.round_trip));
    let server = hosts.server().run(|| Ok(UdpSocket::bind((SERVER, 0))?));
    let server = Arc::new(server.await?);
    server.set_read_timeout(patience)?;
    let address = server.local_addr()?;
    Ok(Contender::new(async move || {
        let server = server.clone();
        let served = hosts.server().run(move || {
            let (_, client) = server.recv_from(&mut [0; 64])?;
            Ok(server.send_to(REQUEST, client)?)
        });
        let waited = hosts.client().run(move || {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.set_read_timeout(patience)?;
            let started = Instant::now();
            socket.send_to(REQUEST, address)?;
            socket.recv(&mut [0; 64]).context("the datagram was lost")?;
            Ok(started.elapsed())
        });
        let waited = waited.await?;
        served.await?;
        Ok(sample(waited))
    }))
}

fn sample(waited: Duration) -> Sample {
    Sample {
        waited,
        is_as_named: true,
        bytes: None,
    }
}
