//! An OPTLS echo server with no signing key in its process.
//!
//! ```text
//! cargo run --example optls                         all of the steps below, on loopback
//! cargo run --example optls -- keygen DIR           on the server: make the Diffie-Hellman key
//! cargo run --example optls -- issue IDENTITY DIR   offline: delegate to it, or renew; prints the id
//! cargo run --example optls -- serve DIR ADDRESS    serve, and pick up renewed credentials
//! cargo run --example optls -- call ID ADDRESS TEXT
//! ```
//!
//! Only `issue` reads the identity's private key, and it needs only the public half of the server's.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use optls::{
    CertifiedKey, ClientConfig, Curve, Id, Identity, Issuer, Period, PrivateKey, PublicKey, Role,
    ServerConfig, client_endpoint, server_endpoint,
};

const PRIVATE: &str = "server.key";
const PUBLIC: &str = "server.pub";
const CREDENTIAL: &str = "server.credential";
const RELOAD: Duration = Duration::from_millis(500);
const MAX_LEN: usize = 64 << 10;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => demonstrate().await,
        ["keygen", dir] => keygen(dir.as_ref()),
        ["issue", identity, dir] => issue(identity.as_ref(), dir.as_ref()),
        ["serve", dir, address] => {
            serve(dir.as_ref(), address.parse()?)?;
            std::future::pending().await
        }
        ["call", id, address, text] => call(id.parse()?, address.parse()?, text).await,
        _ => bail!(
            "usage: optls [keygen DIR | issue IDENTITY DIR | serve DIR ADDRESS | call ID ADDRESS TEXT]"
        ),
    }
}

fn keygen(dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir)?;
    let key = PrivateKey::generate(Curve::X25519);
    key.save_new(dir.join(PRIVATE))?;
    Ok(key.public_key().save(dir.join(PUBLIC))?)
}

fn issue(identity: &Path, dir: &Path) -> Result<()> {
    let key = PublicKey::load(dir.join(PUBLIC))?;
    let identity = Identity::load_or_generate(identity)?;
    let period = Period::from_now(Duration::from_secs(2 * 86_400));
    Issuer::from(&identity)
        .delegate(key, Role::Server, period)?
        .save(dir.join(CREDENTIAL))?;
    println!("{}", identity.id());
    Ok(())
}

fn serve(dir: &Path, address: SocketAddr) -> Result<SocketAddr> {
    let (credential, private) = (dir.join(CREDENTIAL), dir.join(PRIVATE));
    let mut current = CertifiedKey::load(&credential, &private)?;
    let config = ServerConfig::new(current.clone());
    let endpoint = server_endpoint(address, config.clone())?;
    let address = endpoint.local_addr()?;
    println!(
        "serving on {address} with a credential for {}",
        validity(&current)
    );

    // A file that does not load leaves the last good credential in use.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(RELOAD).await;
            match CertifiedKey::load(&credential, &private) {
                Ok(new) if new.credential() == current.credential() => {}
                Ok(new) => {
                    config.replace_key(new.clone());
                    println!("swapped in a credential for {}", validity(&new));
                    current = new;
                }
                Err(error) => eprintln!("{error}"),
            }
        }
    });
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(async {
                if let Err(error) = echo(incoming).await {
                    eprintln!("a connection failed: {error}");
                }
            });
        }
    });
    Ok(address)
}

fn validity(key: &CertifiedKey) -> String {
    key.credential()
        .period()
        .map_or("one nonce".into(), |period| period.to_string())
}

async fn echo(incoming: quinn::Incoming) -> Result<()> {
    let connection = incoming.await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    send.write_all(&receive.read_to_end(MAX_LEN).await?).await?;
    send.finish()?;
    connection.closed().await;
    Ok(())
}

async fn call(id: Id, address: SocketAddr, text: &str) -> Result<()> {
    let any = if address.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let endpoint = client_endpoint(any.parse()?, ClientConfig::new([id]))?;
    let connection = endpoint.connect(address, "localhost")?.await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(text.as_bytes()).await?;
    send.finish()?;
    println!(
        "{}",
        String::from_utf8_lossy(&receive.read_to_end(MAX_LEN).await?)
    );
    connection.close(0u32.into(), b"");
    endpoint.wait_idle().await;
    Ok(())
}

/// Runs `issue` in a process of its own, so that this one never holds the signing key.
async fn demonstrate() -> Result<()> {
    let (offline, online) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let issue_elsewhere = || -> Result<Id> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("issue")
            .arg(offline.path().join("identity.key"))
            .arg(online.path());
        let output = command.output().context("cannot start the issuer")?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
    };

    keygen(online.path())?;
    let id = issue_elsewhere()?;
    let address = serve(online.path(), "127.0.0.1:0".parse()?)?;
    call(id, address, "hello, with no signature").await?;

    // Periods have whole seconds, so an earlier renewal would be the same credential.
    tokio::time::sleep(Duration::from_secs(1)).await;
    issue_elsewhere()?;
    tokio::time::sleep(2 * RELOAD).await;
    call(id, address, "hello again, with no restart").await
}
