//! aioquic, a stock HTTP/3 client, on the port that also serves firstflight's own handshakes.
//!
//! `cargo xtask interop --only aioquic` installs it and runs this.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use firstflight::http3::Body;
use firstflight::{Certificate, Client, Connection, Handshake, Identity, Server};
use http::{Request, Response};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let python =
        std::env::var_os("AIOQUIC_PYTHON").context("run `cargo xtask interop --only aioquic`")?;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let (old_root, certificate) = issue(folder, "old")?;
    let (new_root, renewed) = issue(folder, "new")?;
    let server = Server::builder(Identity::generate())
        .http3()
        .certificate(certificate.clone());
    let server = server.bind("127.0.0.1:0").await?;
    tokio::spawn({
        let server = server.clone();
        async move { server.serve_http(tower::service_fn(echo)).await }
    });
    let aioquic = |trusted: &Path, untrusted: &Path| {
        let mut command = Command::new(&python);
        command
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("xtask/src/interop/aioquic_client.py"));
        command
            .arg(server.local_addr().port().to_string())
            .args([trusted, untrusted]);
        tokio::task::spawn_blocking(move || {
            ensure!(command.status()?.success(), "aioquic failed");
            Ok(())
        })
    };

    aioquic(&old_root, &new_root).await??;
    println!("replacing the certificate");
    certificate.replace(&renewed);
    aioquic(&new_root, &old_root).await??;

    for handshake in [Handshake::Tls, Handshake::Bloom] {
        let identity = Identity::generate();
        let expected = format!("https://localhost/ {handshake} {}", identity.id());
        let client = Client::builder()
            .http3()
            .handshake(handshake)
            .identity(identity)
            .build()?;
        let request = Request::get("https://localhost/").body(String::new())?;
        let response = client.http(server.target()).send(request).await?;
        ensure!(
            response.headers()["x-seen"] == expected,
            "the server saw {response:?}"
        );
        println!("firstflight: the {handshake} handshake works on the same port, with both ids");
    }
    Ok(())
}

async fn echo(request: Request<Body>) -> Result<Response<Body>> {
    let connection: &Connection = request
        .extensions()
        .get()
        .context("there is no connection")?;
    let peer = connection
        .peer()
        .map_or("anonymous".to_owned(), |id| id.to_string());
    let seen = format!("{} {} {peer}", request.uri(), connection.handshake());
    Ok(Response::builder()
        .header("x-seen", seen)
        .body(request.into_body())?)
}

/// A new root's file, and a P-256 certificate for `localhost` under it.
fn issue(folder: &Path, name: &str) -> Result<(PathBuf, Certificate)> {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name.push(DnType::CommonName, name);
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    let path = folder.join(format!("{name}.pem"));
    fs::write(&path, root.pem())?;

    let key = KeyPair::generate()?;
    let leaf = CertificateParams::new(["localhost".to_owned()])?.signed_by(&key, &root)?;
    Ok((
        path,
        Certificate::from_pem(&leaf.pem(), &key.serialize_pem())?,
    ))
}
