//! A server on plain quinn, for the peers and for modes that the `firstflight` crate does not offer.

use std::{io, net::UdpSocket, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use firstflight_testkit::Setup;
use quinn::{Endpoint, Incoming, TokioRuntime};

use crate::{LOOPBACK, REQUEST};

/// Answers each request with `reply`, as early as the handshake allows, until the runtime stops.
pub(crate) fn serve(setup: &Setup, reply: Bytes) -> io::Result<Endpoint> {
    let socket = UdpSocket::bind(LOOPBACK)?;
    // As large as a firstflight server's. A smaller one only loses more of a burst.
    _ = rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 2 << 20);
    let (config, server) = (setup.endpoint.clone(), setup.server.clone());
    let endpoint = Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))?;
    let listener = endpoint.clone();
    tokio::spawn(async move {
        while let Some(incoming) = listener.accept().await {
            tokio::spawn(answer(incoming, reply.clone()));
        }
    });
    Ok(endpoint)
}

/// It ends with an error when the client closes. Clients count the requests that fail.
async fn answer(incoming: Incoming, reply: Bytes) -> Result<()> {
    let connection = match incoming.accept()?.into_0rtt() {
        Ok((connection, _)) => connection,
        Err(connecting) => connecting.await?,
    };
    loop {
        let (mut send, mut recv) = connection.accept_bi().await?;
        recv.read_to_end(REQUEST.len()).await?;
        send.write_chunk(reply.clone()).await?;
        send.finish()?;
    }
}
