//! The primitives in [`resolver`] against test vectors in the format of the cacophony library.

use std::{env, fs, sync::Arc};

use anyhow::{Context, Result, ensure};
use firstflight_session::{Random, x25519};
use serde_json::Value;

use crate::{
    PrivateKey,
    resolver::{self, Static},
};

/// Runs the vectors of the two protocols in use through the crate's own primitives, in both roles.
#[test]
#[ignore = "needs outside vectors: `cargo xtask interop --only noise-vectors --vectors DIR`"]
fn both_protocols_match() -> Result<()> {
    let path = env::var_os("NOISE_VECTORS").context("NOISE_VECTORS is not set")?;
    let file: Value = serde_json::from_slice(&fs::read(path)?)?;
    let vectors = file["vectors"].as_array().context("there are no vectors")?;
    for name in [
        "Noise_IK_25519_AESGCM_SHA256",
        "Noise_N_25519_AESGCM_SHA256",
    ] {
        let vector = vectors
            .iter()
            .find(|vector| vector["protocol_name"] == name);
        let count = check_vector(name, vector.context(name)?).context(name)?;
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
