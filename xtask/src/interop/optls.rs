//! Checks optls's certificates, key files and stock handshake against the OpenSSL program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use firstflight_record::Identity;
use firstflight_session::{Clock, SystemClock, UnixTime};
use optls::tls::{Authentication, Client, Scheme, Server};
use optls::x509::Signer;
use optls::{
    CertifiedKey, Credential, Curve, Error, Issuer, Period, PrivateKey, PublicKey, Role, Roots,
    Trust,
};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::install;

const NAME: &str = "server.test";
const TIME_LIMIT: Duration = Duration::from_secs(30);
const GREETING: &str = "greetings from optls";

const X25519: &str = "-algorithm x25519";
const P256: &str = "-algorithm EC -pkeyopt ec_paramgen_curve:P-256";
const CURVES: [(Curve, &str, Scheme); 2] = [
    (Curve::X25519, X25519, Scheme::X25519Mixed),
    (Curve::P256, P256, Scheme::P256Mixed),
];

/// The OpenSSL program, in a folder of its own.
struct OpenSsl {
    program: PathBuf,
    dir: tempfile::TempDir,
}

impl OpenSsl {
    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(args.split(' '))
            .current_dir(&self.dir)
            .stdin(Stdio::null());
        command
    }

    fn run(&self, args: &str) -> Result<String> {
        text_of(self.command(args).output()?).with_context(|| format!("openssl {args}"))
    }

    /// Has the authority in `ca.pem` and `ca.key` certify the key in `leaf.key`, as `leaf.pem`.
    fn certify(&self, extensions: &str) -> Result<()> {
        fs::write(
            self.path("extensions"),
            format!("subjectAltName=DNS:{NAME}\n{extensions}\n"),
        )?;
        self.run("pkey -in leaf.key -pubout -out leaf.pub")?;
        let issuer = "-CA ca.pem -CAkey ca.key -days 1 -extfile extensions";
        self.run(&format!(
            "x509 -new -subj /CN={NAME} -force_pubkey leaf.pub {issuer} -out leaf.pem"
        ))?;
        Ok(())
    }
}

fn text_of(output: Output) -> Result<String> {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{}: {text}", output.status);
    Ok(text)
}

fn period() -> Period {
    Period::from_now(Duration::from_secs(86_400))
}

pub(super) fn run() -> Result<()> {
    let openssl = OpenSsl {
        program: install::apt("openssl", "openssl")?,
        dir: tempfile::tempdir()?,
    };
    print!("{}", openssl.run("version")?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;

    let root = Signer::root("Interop root, \"quoted\"", &Identity::generate(), period())?;
    root.save_certificates(openssl.path("ca.pem"))?;
    it_accepts_our_certificates(&openssl, &root)?;
    runtime.block_on(its_client_gets_a_signed_handshake(&openssl, &root))?;

    for algorithm in ["-algorithm ed25519", P256, "-algorithm RSA"] {
        println!("an OpenSSL authority made with {algorithm}:");
        openssl.run(&format!("genpkey {algorithm} -out ca.key"))?;
        let usage = "-addext keyUsage=critical,keyCertSign";
        openssl.run(&format!(
            "req -x509 -key ca.key -subj /CN=OpenSSL -days 1 {usage} -out ca.pem"
        ))?;
        let authority = Signer::load(openssl.path("ca.pem"), openssl.path("ca.key"))?;
        it_accepts_our_certificates(&openssl, &authority)?;
        runtime.block_on(we_accept_its_certificates(&openssl, algorithm))?;
    }
    Ok(())
}

fn it_accepts_our_certificates(openssl: &OpenSsl, authority: &Signer) -> Result<()> {
    for (curve, ..) in CURVES {
        let key = PrivateKey::generate(curve);
        fs::write(openssl.path("ours.key"), key.to_pem())?;
        authority
            .certify(key.public_key(), &[NAME], Role::Server, period())?
            .save(openssl.path("ours.pem"))?;

        let verify = |name| {
            format!(
                "verify -x509_strict -purpose sslserver -CAfile ca.pem -verify_hostname {name} ours.pem"
            )
        };
        openssl.run(&verify(NAME))?;
        ensure!(
            openssl.run(&verify("other.test")).is_err(),
            "OpenSSL accepts any name"
        );
        for args in [
            "x509 -in ours.pem -noout -pubkey",
            "pkey -in ours.key -pubout",
        ] {
            let found = openssl.run(args)?.replace('\r', "");
            ensure!(
                found == key.public_key().to_pem(),
                "openssl {args} finds another key"
            );
        }
        println!("  openssl verify accepts our {curve} certificate");
    }
    Ok(())
}

async fn we_accept_its_certificates(openssl: &OpenSsl, signing_algorithm: &str) -> Result<()> {
    let trust = Trust::default().with_roots(Roots::load(openssl.path("ca.pem"))?);
    let (certificate, private) = (openssl.path("leaf.pem"), openssl.path("leaf.key"));
    for (curve, algorithm, scheme) in CURVES {
        openssl.run(&format!("genpkey {algorithm} -out leaf.key"))?;
        openssl.certify("keyUsage=critical,keyAgreement\nextendedKeyUsage=serverAuth")?;
        let key = CertifiedKey::load(&certificate, &private)?;
        ensure!(key.credential().public_key() == PublicKey::load(openssl.path("leaf.pub"))?);
        semi_static_handshake(&trust, &Server::builder(key).build(), scheme).await?;

        openssl.certify("keyUsage=critical,digitalSignature")?;
        let verdict =
            trust.verify_server(&Credential::load(&certificate)?, NAME, SystemClock.wall());
        ensure!(
            matches!(verdict, Err(Error::KeyUsage(_))),
            "a wrong key usage gave {verdict:?}"
        );
        println!("  we accept its {curve} certificate, and only with keyAgreement");
    }

    openssl.run(&format!("genpkey {signing_algorithm} -out leaf.key"))?;
    openssl.certify("keyUsage=critical,digitalSignature\n1.3.6.1.4.1.44363.44=ASN1:NULL")?;
    let (issuer, key) = (
        Issuer::from(Signer::load(&certificate, &private)?),
        PrivateKey::generate(Curve::X25519),
    );
    let key = CertifiedKey::new(
        issuer.delegate(key.public_key(), Role::Server, period())?,
        key,
    )?;
    semi_static_handshake(&trust, &Server::builder(key).build(), Scheme::X25519Mixed).await?;
    println!("  its signing certificate delegates");
    Ok(())
}

async fn semi_static_handshake(trust: &Trust, server: &Server, scheme: Scheme) -> Result<()> {
    let (client, (near, far)) = (
        Client::builder(trust.clone()).build(),
        tokio::io::duplex(16 << 10),
    );
    let ((_, how), _) = tokio::try_join!(client.connect(NAME, near), server.accept(far))?;
    ensure!(
        how.server == Some(scheme),
        "the handshake used {:?}",
        how.server
    );
    Ok(())
}

async fn its_client_gets_a_signed_handshake(openssl: &OpenSsl, authority: &Signer) -> Result<()> {
    let key = PrivateKey::generate(Curve::X25519);
    let key = CertifiedKey::new(
        authority.certify(key.public_key(), &[NAME], Role::Server, period())?,
        key,
    )?;
    let signer =
        authority.certify_signer(&Identity::generate(), &[NAME], Role::Server, period())?;
    let server = Server::builder(key).with_signed(signer.resolver()).build();
    let trust = Trust::default().with_roots(Roots::new(authority.certificates())?);
    semi_static_handshake(&trust, &server, Scheme::X25519Mixed).await?;

    for (group, suite) in [
        ("X25519", "TLS_AES_128_GCM_SHA256"),
        ("P-256", "TLS_AES_256_GCM_SHA384"),
        ("P-384:X25519", "TLS_CHACHA20_POLY1305_SHA256"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let checks = format!(
            "-CAfile ca.pem -verify_return_error -verify_hostname {NAME} -servername {NAME}"
        );
        let offer = format!(
            "-groups {group} -ciphersuites {suite} -connect {}",
            listener.local_addr()?
        );
        let mut command = openssl.command(&format!("s_client -brief -ign_eof {checks} {offer}"));
        let client = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let served = tokio::time::timeout(TIME_LIMIT, greet(listener, &server)).await;

        // The sockets are closed by now, so the client ends.
        let said = text_of(client.wait_with_output()?).context("openssl s_client")?;
        ensure!(
            served?? == Authentication::default(),
            "a stock client got a semi-static handshake"
        );
        for words in ["TLSv1.3", suite, "ed25519", "Verification: OK", GREETING] {
            ensure!(
                said.to_lowercase().contains(&words.to_lowercase()),
                "no {words:?} in:\n{said}"
            );
        }
        println!("  openssl s_client completes a signed handshake with {group} and {suite}");
    }
    Ok(())
}

async fn greet(listener: TcpListener, server: &Server) -> Result<Authentication> {
    let (mut stream, how) = server.accept(listener.accept().await?.0).await?;
    stream.write_all(GREETING.as_bytes()).await?;
    stream.shutdown().await?;
    Ok(how)
}

/// The thesis's certificate is X.509 version 1 and expired in 2018. Its issuer is not published.
pub(super) fn thesis_certificate(path: &Path) -> Result<()> {
    let credential = Credential::load(path)?;
    let key = credential.public_key();
    ensure!(
        key.curve() == Curve::X25519 && key.as_bytes().starts_with(&[0x7e, 0x44, 0xaa, 0x5f]),
        "it has {key:?}"
    );

    // It is refused for its version even at a time when it had not expired.
    for now in [SystemClock.wall(), UnixTime::from_secs(1_520_000_000)] {
        match Trust::default().verify_server(&credential, NAME, now) {
            Err(error) if error.to_string().contains("version 1") => println!("  refused: {error}"),
            other => bail!("it gave {other:?}"),
        }
    }
    Ok(())
}
