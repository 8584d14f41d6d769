//! A named service on an emulated network, with a mock DNS server on loopback.
//!
//! DNS uses real sockets, so time is real here. The clock that judges TTLs can still be moved.

use std::time::Duration;

use firstflight::{
    Client, ClientBuilder, EarlyData, Server, ServerBuilder, Target,
    dns::{Status, mock::MockServer},
    session::{Clock, SystemClock},
};
use firstflight_testkit::Link;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::world::{Node, World};

pub const NAME: &str = "api.example.test";
/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Service {
    pub world: World,
    pub dns: MockServer,
    pub target: Target,
}

impl Service {
    pub async fn new() -> Self {
        let world = World::new();
        world.net.set_link(Link::new(Duration::from_millis(1)));
        world.clock.set_wall(SystemClock.wall());
        Self {
            target: format!("{}@{NAME}", world.identity.id()).parse().unwrap(),
            dns: MockServer::start("example.test").await.unwrap(),
            world,
        }
    }

    pub fn publishing(&self, builder: ServerBuilder) -> ServerBuilder {
        builder.publish(self.dns.publisher(NAME).unwrap())
    }

    /// A node at 192.0.2.`host`, once its record is in DNS. Its port is not the default one.
    pub async fn node(&self, host: u8) -> Node {
        let (at, builder) = (format!("192.0.2.{host}:5000"), self.world.server());
        let node = self.world.start_at(&at, self.publishing(builder)).await;
        published(&node.server).await;
        node
    }

    pub fn builder(&self) -> ClientBuilder {
        // A loaded machine must not pass for a resolver that has lost a question.
        let resolver = self.dns.resolver().with_patience(PATIENCE);
        let builder = self.world.client().early_data(EarlyData::Always);
        builder.dns(resolver)
    }

    pub fn client(&self) -> Client {
        self.builder().build().unwrap()
    }

    /// The last byte of the address that a new connection goes to.
    pub async fn reached(&self, client: &Client) -> u8 {
        let connection = client.connect(&self.target).await.unwrap();
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        send.write_all(b"hello").await.unwrap();
        send.shutdown().await.unwrap();
        assert_eq!(recv.read_all(100).await.unwrap(), "\0hello");
        match connection.remote_address().unwrap().ip().to_canonical() {
            std::net::IpAddr::V4(ip) => ip.octets()[3],
            other => panic!("no node is at {other}"),
        }
    }

    pub async fn records_in_dns(&self) -> usize {
        let diagnosis = self.dns.resolver().diagnose(&self.target).await;
        diagnosis.found().records().len()
    }
}

/// Waits until the server's current record is in DNS.
pub async fn published(server: &Server) {
    let (mut status, records) = (server.publication(), server.records());
    let current = || Some(Status::Published(records.borrow().as_ref()?.record_id()));
    let wait = status.wait_for(|status| current().as_ref() == Some(status));
    timeout(PATIENCE, wait).await.unwrap().unwrap();
}
