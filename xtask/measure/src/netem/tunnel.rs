//! The rows for MinimaLT's own transport.

use anyhow::{Result, ensure};
use firstflight::{
    Identity,
    minimalt::{self, Destination, Policy, Settings},
};

use super::stage::{Contender, Stage};
use crate::{LOOPBACK, REQUEST};

impl Stage<'_> {
    /// A call on a new connection, in a new tunnel from a new client, or in one that stays open.
    pub(super) async fn tunnel(&mut self, stays_open: bool) -> Result<Contender> {
        let (reply, len) = (self.reply.clone(), self.reply.len());
        let server = self.on_server(async move {
            let server =
                minimalt::Server::bind(Identity::generate(), LOOPBACK, Settings::default())?;
            let listener = server.listen("sweep", Policy::anonymous())?;
            tokio::spawn(listener.serve(move |_| std::future::ready(Ok(reply.clone()))));
            Ok(server)
        });
        let server = server.await?;
        let path = self.path(server.local_addr())?;
        let destination = Destination::from(server.record()).with_addresses([path.address()]);
        let destination = destination.with_reply_room(len);
        let dial = move || {
            let client = minimalt::Client::bind(LOOPBACK, Settings::default())?;
            anyhow::Ok(client.tunnel(destination.clone()))
        };
        let open = stays_open.then(&dial).transpose()?;
        Ok(Contender::new(async move || {
            let tunnel = open.clone().map_or_else(&dial, Ok)?;
            let sample = path.time(async {
                let reply = tunnel.call("sweep", REQUEST).await?;
                ensure!(reply.len() == len, "the reply is cut short");
                Ok(true)
            });
            let sample = sample.await;
            path.linger().await;
            sample
        }))
    }
}
