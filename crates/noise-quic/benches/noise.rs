//! noise-quic beside TLS 1.3, both under quinn: `cargo bench -p noise-quic`.

use std::time::Duration;

use firstflight_record::Identity;
use firstflight_testkit::{
    Setup,
    bench::{self, BULK_COLUMNS, HANDSHAKE_COLUMNS, Table},
    tls::{self, Mode},
};
use noise_quic::{ClientConfig, PrivateKey, RatchetPolicy, ServerConfig, Slot};

const BUDGET: Duration = Duration::from_secs(5);

fn noise(client: impl FnOnce(ClientConfig) -> ClientConfig) -> Setup {
    let key = PrivateKey::generate();
    Setup::new(
        client(ClientConfig::for_keys([key.public_key()])),
        ServerConfig::from_key(key),
    )
}

fn sealed() -> Setup {
    let (key, front) = (PrivateKey::generate(), PrivateKey::generate());
    let client = ClientConfig::for_keys([key.public_key()]).with_front_key(front.public_key());
    let server = ServerConfig::from_key(key);
    server.keyring().set(Slot::Front, front);
    Setup::new(client, server)
}

fn with_ids() -> Setup {
    let service = Identity::generate();
    let client = ClientConfig::new([service.id()]).with_identity(Identity::generate());
    let server = ServerConfig::new(service);
    Setup::new(client, server.expect("the key is in memory"))
}

fn main() {
    let handshakes = Table::new("CPU for a handshake", HANDSHAKE_COLUMNS)
        .row("TLS", bench::handshake(tls::setup(Mode::ServerOnly)))
        .row("mutual TLS", bench::handshake(tls::setup(Mode::Mutual)))
        .row("resumed TLS", bench::handshake(tls::setup(Mode::Resumed)))
        .row("noise, anonymous", bench::handshake(noise(|client| client)))
        .against("TLS")
        .against("resumed TLS")
        .row("noise, anonymous, sealed name", bench::handshake(sealed()))
        .against("TLS")
        .row(
            "noise, mutual",
            bench::handshake(noise(|client| client.with_key(PrivateKey::generate()))),
        )
        .against("mutual TLS")
        .against("TLS")
        .row("noise, mutual, Ed25519 ids", bench::handshake(with_ids()))
        .against("mutual TLS");
    println!("{}", handshakes.run(BUDGET));

    let eager = RatchetPolicy::default().with_packets(1000);
    let bulk = Table::new("Bulk transfer", BULK_COLUMNS)
        .row("TLS", bench::bulk(tls::setup(Mode::ServerOnly)))
        .row(
            "noise with the ratchet",
            bench::bulk(noise(|client| client)),
        )
        .against("TLS")
        .row(
            "a step every 1,000 packets",
            bench::bulk(noise(|client| client.with_ratchet(eager))),
        )
        .against("TLS");
    println!("{}", bulk.run(BUDGET));
}
