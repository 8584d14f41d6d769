//! The rows on plain quinn: TLS, and the modes of OPTLS that the `firstflight` crate does not offer.

use std::{net::UdpSocket, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use firstflight::{Identity, Target, optls};
use firstflight_testkit::Setup;
use quinn::{Endpoint, TokioRuntime};
use tokio::time::sleep;

use super::stage::{Contender, Dns, NAME, Stage, without_probes};
use crate::{LOOPBACK, REQUEST, quic};

impl Stage<'_> {
    /// The client keeps whatever its configuration remembers.
    pub(super) async fn quinn(
        &mut self,
        setup: Setup,
        is_early: bool,
        dns: Option<Dns>,
    ) -> Result<Contender> {
        let mut transport = quinn::TransportConfig::default();
        without_probes(&mut transport);
        let setup = setup.with_transport(transport);
        let (served, reply) = (setup.clone(), self.reply.clone());
        let server = self.on_server(async move { Ok(quic::serve(&served, reply)?.local_addr()?) });
        let (path, len) = (self.path(server.await?)?, self.reply.len());
        // With a port, the lookup asks for addresses alone, as a TLS client's does.
        let (anyone, port) = (Identity::generate().id(), path.address().port());
        let name: Target = format!("{anyone}@{NAME}:{port}").parse()?;
        Ok(Contender::new(async move || {
            let (config, socket) = (setup.endpoint.clone(), UdpSocket::bind(LOOPBACK)?);
            let endpoint = Endpoint::new(config, None, socket, Arc::new(TokioRuntime))?;
            let resolver = dns.as_ref().map(Dns::resolver).transpose()?;
            let mut open = None;
            let sample = path.time(async {
                let address = match &resolver {
                    Some(resolver) => resolver.lookup(&name).await?.addresses().first().copied(),
                    None => Some(path.address()),
                };
                let address = address.context("the name has no address")?;
                let connecting =
                    endpoint.connect_with(setup.client.clone(), address, &setup.server_name)?;
                Ok(quinn_request(connecting, &mut open, len).await? == is_early)
            });
            let sample = sample.await;
            // The next connection needs the ticket, which comes with the end of the handshake.
            while open.as_ref().is_some_and(is_unconfirmed) {
                sleep(Duration::from_millis(1)).await;
            }
            sample
        }))
    }
}

fn is_unconfirmed(connection: &quinn::Connection) -> bool {
    connection.stats().frame_rx.handshake_done == 0 && connection.close_reason().is_none()
}

/// Leaves the connection in `open`, and says whether the request was accepted as early data.
async fn quinn_request(
    connecting: quinn::Connecting,
    open: &mut Option<quinn::Connection>,
    len: usize,
) -> Result<bool> {
    let (connection, verdict) = match connecting.into_0rtt() {
        Ok((connection, verdict)) => (connection, Some(verdict)),
        Err(connecting) => (connecting.await?, None),
    };
    let connection = open.insert(connection);
    let exchange = async || {
        let (mut send, mut recv) = connection.open_bi().await?;
        send.write_all(REQUEST).await?;
        send.finish()?;
        let reply = recv.read_to_end(len).await?;
        ensure!(reply.len() == len, "the reply is cut short");
        Ok(())
    };
    let first = exchange().await;
    let Some(verdict) = verdict else {
        return first.map(|()| false);
    };
    match verdict.await {
        true => first.map(|()| true),
        false => exchange().await.map(|()| false),
    }
}

pub(super) fn optls_setup(mode: optls::Mode, is_early: bool) -> Setup {
    let identity = Identity::generate();
    let client = optls::ClientConfig::new([identity.id()]).with_mode(mode);
    let modes = [
        optls::Mode::SemiStatic,
        optls::Mode::PskDhe,
        optls::Mode::Psk,
    ];
    let server = optls::ServerConfig::new(identity).with_modes(modes);
    match is_early {
        true => Setup::new(
            client.with_early_data_replayable(),
            server.with_early_data_replayable(),
        ),
        false => Setup::new(client, server),
    }
}
