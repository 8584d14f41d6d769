//! A 28-byte request and its 58-byte reply on a new connection, beside TLS 1.3, both under quinn:
//! `cargo bench -p bloom-quic`.
//!
//! Every row checks that its reply takes the round trips that it should.

use std::{sync::Arc, time::Duration};

use bloom_quic::{ClientConfig, ServerConfig};
use firstflight_record::Identity;
use firstflight_testkit::{
    Setup,
    bench::{self, HANDSHAKE_COLUMNS, Table, Target::AtMost, reply_in},
    tls::{self, Mode},
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Anonymous,
    Mutual,
    PostQuantum,
}

struct Parties {
    server: Arc<ServerConfig>,
    identity: Identity,
    kind: Kind,
}

impl Parties {
    fn new(kind: Kind) -> Self {
        let identity = Identity::generate();
        let server =
            ServerConfig::new(identity.clone()).with_post_quantum(kind == Kind::PostQuantum);
        server.maintain_now();
        Self {
            server: Arc::new(server),
            identity,
            kind,
        }
    }

    fn client(&self) -> ClientConfig {
        let client = ClientConfig::new([self.identity.id()])
            .with_post_quantum(self.kind == Kind::PostQuantum);
        match self.kind {
            Kind::Mutual => client.with_identity(Identity::generate()),
            _ => client,
        }
    }

    /// A new client that has the record. Unless it has prepared, it checks the KEM key's points and
    /// encapsulates as it connects.
    fn first_contact(self, is_prepared: bool) -> impl FnMut() -> [f64; 4] {
        let server = self.server.clone();
        let client = move || {
            self.server.maintain_now();
            let record = self.server.records().borrow().clone();
            let client = self.client().with_record(record.expect("a key was made"));
            if is_prepared {
                client.prepare();
            }
            client
        };
        bench::newcomers(client, server, reply_in(1))
    }

    fn returning(self) -> impl FnMut() -> [f64; 4] {
        let setup = Setup::shared(Arc::new(self.client()), self.server);
        bench::connections(setup, reply_in(1))
    }

    /// A new client that knows only the server's id. It leaves with a record and a ticket.
    fn no_record(self) -> impl FnMut() -> [f64; 4] {
        let server = self.server.clone();
        bench::newcomers(move || self.client(), server, reply_in(2))
    }
}

/// Like bloom-quic, the full TLS handshake issues a ticket, except where it is mutual.
fn table(title: &str, kind: Kind) -> Table<'static, 4> {
    let (setup, full): (fn(Mode) -> Setup, _) = match kind {
        Kind::Anonymous => (tls::setup, Mode::Ticketing),
        Kind::Mutual => (tls::setup, Mode::Mutual),
        Kind::PostQuantum => (tls::post_quantum_setup, Mode::Ticketing),
    };
    let aim = |table: Table<'static, 4>, column, target| match kind {
        Kind::Anonymous => table.target(column, target),
        _ => table,
    };
    let table = Table::new(title, HANDSHAKE_COLUMNS)
        .row("TLS", bench::connections(setup(full), reply_in(2)))
        .row(
            "resumed TLS",
            bench::connections(setup(Mode::Resumed), reply_in(1)),
        )
        .row("first contact", Parties::new(kind).first_contact(false))
        .against("TLS")
        .against("resumed TLS")
        .row(
            "first contact, prepared",
            Parties::new(kind).first_contact(true),
        )
        .against("TLS")
        .row("returning", Parties::new(kind).returning())
        .against("TLS")
        .against("resumed TLS");
    let table = aim(table, "server µs", AtMost(1.0))
        .row("no record", Parties::new(kind).no_record())
        .against("TLS");
    aim(table, "both µs", AtMost(1.1)).against("resumed TLS")
}

fn main() {
    for (title, kind) in [
        ("Anonymous client", Kind::Anonymous),
        ("Client with a key", Kind::Mutual),
        ("With ML-KEM-768 on every row", Kind::PostQuantum),
    ] {
        let budget = bench::budget(Duration::from_secs(4));
        println!("{}", table(title, kind).run(budget));
    }
}
