//! Every handshake beside TLS 1.3, all under quinn: `cargo bench --bench handshakes`.
//!
//! Each row of the first table is a new connection with a 28-byte request and a 58-byte reply, and
//! checks how many round trips that took. Each protocol's own bench has more of its modes.

use std::{sync::Arc, time::Duration};

use firstflight_record::Identity;
use firstflight_testkit::{
    Setup,
    bench::{
        self, BULK_COLUMNS, HANDSHAKE_COLUMNS, Table,
        Target::{AtLeast, AtMost},
        reply_in,
    },
    tls::{self, Mode},
};

fn request(setup: Setup, round_trips: u128) -> impl FnMut() -> [f64; 4] {
    bench::connections(setup, reply_in(round_trips))
}

fn bloom_server(identity: &Identity) -> Arc<bloom_quic::ServerConfig> {
    let server = bloom_quic::ServerConfig::new(identity.clone());
    server.maintain_now();
    Arc::new(server)
}

/// One client for every round, which from its second on has a ticket.
fn bloom(identity: &Identity) -> Setup {
    let client = bloom_quic::ClientConfig::new([identity.id()]);
    Setup::shared(Arc::new(client), bloom_server(identity))
}

fn bloom_newcomers(identity: &Identity, has_record: bool) -> impl FnMut() -> [f64; 4] {
    let (id, server) = (identity.id(), bloom_server(identity));
    let publisher = server.clone();
    let client = move || {
        publisher.maintain_now();
        let record = publisher.records().borrow().clone().filter(|_| has_record);
        let client = bloom_quic::ClientConfig::new([id]);
        record.into_iter().for_each(|record| client.learn(record));
        client
    };
    bench::newcomers(client, server, reply_in(if has_record { 1 } else { 2 }))
}

fn noise(is_mutual: bool) -> Setup {
    let key = noise_quic::PrivateKey::generate();
    let mut client = noise_quic::ClientConfig::for_keys([key.public_key()]);
    if is_mutual {
        client = client.with_key(noise_quic::PrivateKey::generate());
    }
    Setup::new(client, noise_quic::ServerConfig::from_key(key))
}

fn optls(identity: &Identity) -> Setup {
    let client = optls::ClientConfig::new([identity.id()]).with_mode(optls::Mode::SemiStatic);
    Setup::new(client, optls::ServerConfig::new(identity.clone()))
}

fn minimalt(identity: &Identity) -> Setup {
    let server = minimalt::ServerConfig::new(identity.clone()).expect("the key is in memory");
    Setup::new(minimalt::ClientConfig::new([identity.id()]), server)
}

fn main() {
    let identity = &Identity::generate();
    let handshakes = Table::new("A request on a new connection", HANDSHAKE_COLUMNS)
        .row("TLS", request(tls::setup(Mode::ServerOnly), 2))
        .row(
            "TLS with a ticket issued",
            request(tls::setup(Mode::Ticketing), 2),
        )
        .row("mutual TLS", request(tls::setup(Mode::Mutual), 2))
        .row("resumed TLS", request(tls::setup(Mode::Resumed), 1))
        .row("bloom, first contact", bloom_newcomers(identity, true))
        .against("TLS")
        .row("bloom, returning", request(bloom(identity), 1))
        .against("TLS")
        .against("resumed TLS")
        .target("server µs", AtMost(1.0))
        .row("bloom, no record", bloom_newcomers(identity, false))
        .against("TLS")
        .against("TLS with a ticket issued")
        .target("both µs", AtMost(1.1))
        .row("noise, anonymous", request(noise(false), 2))
        .against("TLS")
        .target("both µs", AtMost(1.0))
        .row("noise, mutual", request(noise(true), 2))
        .against("mutual TLS")
        .target("both µs", AtMost(0.8))
        .row("optls, cached credential", request(optls(identity), 2))
        .against("TLS")
        .target("client µs", AtMost(0.8))
        .target("server µs", AtMost(1.1))
        .row("minimalt under quinn", request(minimalt(identity), 2))
        .against("TLS");
    println!("{}", handshakes.run(bench::budget(Duration::from_secs(6))));

    let bulk = Table::new("Bulk transfer", BULK_COLUMNS)
        .row("TLS", bench::bulk(tls::setup(Mode::ServerOnly)))
        .row("no ratchet (optls)", bench::bulk(optls(identity)))
        .against("TLS")
        .target(BULK_COLUMNS[0], AtLeast(1.0))
        .row("ratchet (bloom)", bench::bulk(bloom(identity)))
        .against("TLS")
        .target(BULK_COLUMNS[0], AtLeast(0.95));
    println!("{}", bulk.run(bench::budget(Duration::from_secs(4))));
}
