//! The options that keep a server's record in DNS.

use std::{convert::Infallible, future::pending, net::SocketAddr, path::PathBuf, time::Duration};

use firstflight::{
    Server, ServerBuilder,
    dns::{Rfc2136, Status, TsigKey, ZonePublisher},
};
use tokio::time::sleep;

use super::names::dns_server;
use crate::{events::Events, exit::Failure};

#[derive(Debug, clap::Args)]
pub(crate) struct PublishOptions {
    /// Keep the record in DNS, for clients whose target is ID@NAME
    #[arg(long, value_name = "NAME", requires_all = ["dns_primary", "tsig_key"])]
    publish: Option<String>,
    /// The zone's primary server, which takes RFC 2136 updates
    #[arg(long, value_name = "IP[:PORT]", requires = "publish", value_parser = dns_server)]
    dns_primary: Option<SocketAddr>,
    /// The key that signs the updates, as `tsig-keygen` or `keymgr -t` writes it
    #[arg(long, value_name = "FILE", requires = "publish")]
    tsig_key: Option<PathBuf>,
    /// How long resolvers and clients may keep the record [default: 60]
    #[arg(long, value_name = "SECONDS", requires = "publish", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    ttl: Option<u64>,
    /// When told to stop, go on serving for this long after the record is withdrawn. With the TTL,
    /// no client sends a first flight to a closed port
    #[arg(long, value_name = "SECONDS", requires = "publish", value_parser = super::seconds)]
    linger: Option<Duration>,
}

impl PublishOptions {
    pub(super) fn apply(&self, builder: ServerBuilder) -> Result<ServerBuilder, Failure> {
        let (Some(name), Some(primary), Some(key)) =
            (&self.publish, self.dns_primary, &self.tsig_key)
        else {
            return Ok(builder);
        };
        let mut zone = ZonePublisher::new(name, Rfc2136::new(primary, TsigKey::load(key)?))?;
        if let Some(seconds) = self.ttl {
            zone = zone.with_ttl(Duration::from_secs(seconds));
        }
        Ok(builder.publish(zone))
    }

    /// Reports each record that reaches DNS, and each new reason why one does not.
    pub(crate) async fn follow(&self, server: &Server, events: &Events) -> Infallible {
        let (mut statuses, mut last) = (server.publication(), Status::Pending);
        while let Some(name) = self.publish.as_deref()
            && let Ok(status) = (statuses.wait_for(|new| *new != last).await).map(|new| new.clone())
        {
            match &status {
                Status::Published(_) => {
                    tracing::info!("the record is in DNS under {name}");
                    events.emit("published", &[("name", name.into())]).await;
                }
                Status::Retrying(error) => {
                    let fields = [("name", name.into()), ("error", error.to_string().into())];
                    events.emit("publish-failed", &fields).await;
                }
                _ => {}
            }
            last = status;
        }
        pending().await
    }

    /// Withdraws the record, and lingers. A failure is logged where it happens.
    pub(crate) async fn leave(&self, server: &Server) {
        if self.publish.is_some() && server.withdraw().await.is_ok() {
            tracing::info!("the record is withdrawn from DNS");
        }
        if let Some(linger) = self.linger {
            sleep(linger).await;
        }
    }
}
