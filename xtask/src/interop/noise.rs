//! noise-quic against cacophony's test vectors, and against a client on another Noise library.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use firstflight_record::Identity;
use firstflight_session::{Random, x25519};
use noise_quic::resolver::{self, Static};
use noise_quic::{Keyring, Negotiated, PeerIdentity, PrivateKey, ServerConfig, ServerKey, Slot};
use serde_json::Value;

use super::install;
use crate::shell;

/// Runs every vector in the file through the crate's own primitives, in both roles.
pub(super) fn vectors(path: &Path) -> Result<()> {
    let file: Value = serde_json::from_slice(&fs::read(path)?)?;
    let vectors = file["vectors"]
        .as_array()
        .filter(|all| !all.is_empty())
        .context("there are no vectors")?;
    for vector in vectors {
        let name = vector["protocol_name"]
            .as_str()
            .context("a vector has no name")?;
        let count = check_vector(name, vector).context(name.to_owned())?;
        println!("{name}: {count} messages and the handshake hash match");
    }
    Ok(())
}

fn check_vector(name: &str, vector: &Value) -> Result<usize> {
    let messages = vector["messages"]
        .as_array()
        .context("there are no messages")?;
    let is_one_way = name.starts_with("Noise_N_");
    let roles = |index: usize| {
        if is_one_way || index.is_multiple_of(2) {
            (0, 1)
        } else {
            (1, 0)
        }
    };
    let mut numbered = messages.iter().enumerate();

    let mut sides = [side(name, vector, "init")?, side(name, vector, "resp")?];
    while !sides[0].is_handshake_finished() {
        let (index, message) = numbered.next().context("the handshake is incomplete")?;
        let (from, to) = roles(index);
        expect(message, "payload", "ciphertext", |input, out| {
            sides[from].write_message(input, out)
        })?;
        expect(message, "ciphertext", "payload", |input, out| {
            sides[to].read_message(input, out)
        })?;
    }
    let hash = bytes(vector, "handshake_hash")?;
    ensure!(
        sides.iter().all(|side| side.get_handshake_hash() == hash),
        "the handshake hash differs"
    );

    let [initiator, responder] = sides;
    let mut sides = [
        initiator.into_transport_mode()?,
        responder.into_transport_mode()?,
    ];
    for (index, message) in numbered {
        let (from, to) = roles(index);
        expect(message, "payload", "ciphertext", |input, out| {
            sides[from].write_message(input, out)
        })?;
        expect(message, "ciphertext", "payload", |input, out| {
            sides[to].read_message(input, out)
        })?;
    }
    Ok(messages.len())
}

/// Requires `convert` to turn one field of `message` into another.
fn expect(
    message: &Value,
    input: &str,
    output: &str,
    convert: impl FnOnce(&[u8], &mut [u8]) -> Result<usize, snow::Error>,
) -> Result<()> {
    let mut out = vec![0; 65_535];
    let len = convert(&bytes(message, input)?, &mut out)?;
    ensure!(
        out[..len] == bytes(message, output)?,
        "the {output} differs from {}",
        message[output]
    );
    Ok(())
}

fn side(name: &str, vector: &Value, role: &str) -> Result<snow::HandshakeState> {
    let key = |field: &str| {
        bytes(vector, &format!("{role}_{field}"))
            .ok()
            .and_then(|key| <[u8; 32]>::try_from(key).ok())
    };
    let remote = key("remote_static");
    let local = key("static")
        .map(|key| PrivateKey::from_bytes(&key))
        .transpose()?;
    let local =
        local.map(|local| Static::new(local, x25519::PublicKey(remote.unwrap_or_default())));
    let random: Arc<dyn Random> = Arc::new(Fixed(key("ephemeral").unwrap_or_default()));
    let prologue = bytes(vector, &format!("{role}_prologue"))?;

    let builder = resolver::builder(name.parse()?, local.as_ref(), &random)?.prologue(&prologue)?;
    Ok(match &remote {
        Some(remote) => builder.remote_public_key(remote)?.build_initiator()?,
        None => builder.build_responder()?,
    })
}

fn bytes(object: &Value, field: &str) -> Result<Vec<u8>> {
    Ok(hex::decode(
        object[field]
            .as_str()
            .with_context(|| format!("there is no {field}"))?,
    )?)
}

/// Makes the ephemeral key the one that a vector prescribes.
#[derive(Debug)]
struct Fixed([u8; 32]);

impl Random for Fixed {
    fn fill(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0);
    }
}

/// Has `noise_client.py` connect in three ways, and step the ratchet on each connection.
pub(super) fn run() -> Result<()> {
    let python = install::venv("noise", &["noiseprotocol==0.3.1", "cryptography>=42"])?;
    let (raw, front, client_key) = (PrivateKey::generate(), PrivateKey::generate(), [7; 32]);
    let (service, user) = (Identity::generate(), Identity::generate());
    let keyring = Keyring::new();
    keyring.set(Slot::Name("raw.test".into()), raw.clone());
    keyring.set(
        Slot::Name("id.test".into()),
        ServerKey::try_from(&(&service).into())?,
    );
    keyring.set(Slot::Front, front.clone());

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let _inside = runtime.enter();
    let config = ServerConfig::from_keyring(keyring).with_alpns(["interop"]);
    let endpoint = noise_quic::server_endpoint(([127, 0, 0, 1], 0).into(), config)?;
    let port = endpoint.local_addr()?.port().to_string();
    runtime.spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(answer(incoming));
        }
    });

    let check = |what: &str,
                 name: &str,
                 peer: Option<PeerIdentity>,
                 cipher: &str,
                 keys: &[(&str, &[u8; 32])]| {
        let mut client = Command::new(&python);
        client.arg(shell::root().join("xtask/src/interop/noise_client.py"));
        client.args(["--port", &port, "--name", name, "--cipher", cipher]);
        client.args(
            keys.iter()
                .map(|(flag, key)| format!("--{flag}={}", hex::encode(key))),
        );
        let printed =
            runtime.block_on(runtime.spawn_blocking(move || shell::read(&mut client)))??;
        let expected = (0..3).map(|epoch| describe(b"ping", name, &peer, epoch));
        ensure!(
            printed.lines().eq(expected),
            "{what}: the client printed\n{printed}"
        );
        println!("{what}: a request in each of three epochs was answered");
        Ok(())
    };
    let (raw, front) = (raw.public_key(), front.public_key());
    check(
        "anonymous, AES-GCM",
        "raw.test",
        None,
        "1",
        &[("server-key", raw.as_bytes())],
    )?;

    let peer = PrivateKey::from_bytes(&client_key)?.public_key().into();
    let keys = [
        ("server-key", raw.as_bytes()),
        ("front-key", front.as_bytes()),
        ("key", &client_key),
    ];
    check(
        "mutual, sealed name, ChaCha20",
        "raw.test",
        Some(peer),
        "2",
        &keys,
    )?;

    let (server_id, id, secret) = (service.id(), user.id(), user.to_x25519());
    let keys = [
        ("server-key", &server_id.to_x25519().0),
        ("server-id", server_id.as_bytes()),
        ("key", secret.as_secret().expose()),
        ("id", id.as_bytes()),
    ];
    check("Ed25519 ids", "id.test", Some(id.into()), "1", &keys)
}

/// Answers each request with what the server knows of its connection.
async fn answer(incoming: quinn::Incoming) -> Result<()> {
    let connection = incoming.await?;
    let negotiated = Negotiated::of(&connection).context("nothing was negotiated")?;
    let (name, ratchet) = (
        negotiated.server_name.context("no name")?,
        negotiated.ratchet.context("no ratchet")?,
    );
    let peer = connection
        .peer_identity()
        .and_then(|peer| peer.downcast().ok())
        .map(|peer| *peer);
    loop {
        let (mut reply, mut request) = connection.accept_bi().await?;
        let text = describe(
            &request.read_to_end(100).await?,
            &name,
            &peer,
            ratchet.epoch(),
        );
        reply.write_all(text.as_bytes()).await?;
    }
}

fn describe(request: &[u8], name: &str, peer: &Option<PeerIdentity>, epoch: u64) -> String {
    format!(
        "{} for {name} from {peer:?} in epoch {epoch}",
        request.escape_ascii()
    )
}
