//! A server and its clients on an emulated network, in virtual time.

use std::{cell::Cell, time::Duration};

use firstflight::{Client, ClientBuilder, Identity, Inline, Server, ServerBuilder};
use firstflight_testkit::{Link, Network, TestClock};

pub(crate) const ROUND_TRIP: Duration = Duration::from_millis(100);

pub(crate) struct World {
    pub(crate) network: Network,
    pub(crate) clock: TestClock,
    clients: Cell<u64>,
}

impl World {
    pub(crate) fn new() -> Self {
        Self {
            network: Network::new(1, Link::new(ROUND_TRIP / 2)),
            clock: TestClock::new(),
            clients: Cell::new(0),
        }
    }

    pub(crate) async fn server(&self, tune: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Server {
        let builder = Server::builder(Identity::generate())
            .env(self.clock.env(0))
            .workers(Inline);
        let socket = self.network.bind("192.0.2.1:4433".parse().unwrap());
        tune(builder).listen(socket).await.unwrap()
    }

    pub(crate) fn client(&self) -> ClientBuilder {
        self.clients.set(self.clients.get() + 1);
        Client::builder()
            .env(self.clock.env(self.clients.get()))
            .workers(Inline)
            .socket(self.network.bind("198.51.100.1:0".parse().unwrap()))
    }
}
