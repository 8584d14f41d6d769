//! An ordinary quinn program that has swapped TLS for Noise: `cargo run --example
//! noise-with-quinn`.
//!
//! Only `endpoints` knows of the swap. It stands where certificates and rustls were set up.

use anyhow::{Context, Result};
use noise_quic::{ClientConfig, Negotiated, PrivateKey, ServerConfig};
use quinn::{Connection, Endpoint};

fn endpoints() -> Result<(Endpoint, Endpoint)> {
    // A deployment reads these with `PrivateKey::load`, and each peer's with `PublicKey::load`.
    let (server_key, client_key) = (PrivateKey::generate(), PrivateKey::generate());
    let friend = client_key.public_key().into();

    let dial = ClientConfig::for_keys([server_key.public_key()]).with_key(client_key);
    let accept =
        ServerConfig::from_key(server_key).with_allowed_clients(move |peer| *peer == friend);
    let client = noise_quic::client_endpoint("127.0.0.1:0".parse()?, dial)?;
    let server = noise_quic::server_endpoint("127.0.0.1:0".parse()?, accept)?;
    Ok((client, server))
}

#[tokio::main]
async fn main() -> Result<()> {
    let (client, server) = endpoints()?;
    let address = server.local_addr()?;
    tokio::spawn(serve(server));

    let connection = client.connect(address, "localhost")?.await?;
    println!("{}", call(&connection, "hello").await?);

    // The ratchet steps by itself every two minutes. It can also be asked to.
    let ratchet = Negotiated::of(&connection)
        .and_then(|negotiated| negotiated.ratchet)
        .context("no ratchet")?;
    let fresh = ratchet.step();
    while ratchet.epoch() < fresh {
        println!(
            "{}",
            call(&connection, "the step rides on this request").await?
        );
    }
    println!("now in epoch {}", ratchet.epoch());

    connection.close(0u32.into(), b"done");
    client.wait_idle().await;
    Ok(())
}

async fn call(connection: &Connection, request: &str) -> Result<String> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(request.as_bytes()).await?;
    send.finish()?;
    Ok(String::from_utf8(receive.read_to_end(1024).await?)?)
}

async fn serve(endpoint: Endpoint) -> Result<()> {
    let connection = endpoint
        .accept()
        .await
        .context("the endpoint closed")?
        .await?;
    while let Ok((mut send, mut receive)) = connection.accept_bi().await {
        send.write_all(&receive.read_to_end(1024).await?).await?;
        send.finish()?;
    }
    Ok(())
}
