//! The two Noise patterns in use, each with its prologue, and with errors that name their cause.

use std::sync::{Arc, LazyLock};

use firstflight_record::Id;
use firstflight_session::{ErrorKind, HandshakeError, Random, codec::Put, kdf, x25519};
use snow::{HandshakeState, params::NoiseParams};
use zeroize::Zeroizing;

use crate::{
    VERSION,
    resolver::{self, Static},
    schedule::Schedule,
    wire::Tie,
};

/// The most that a message adds to its payload: two keys and two tags.
const MAX_OVERHEAD: usize = 2 * (32 + 16);

static IK: LazyLock<NoiseParams> = LazyLock::new(|| protocol("Noise_IK_25519_AESGCM_SHA256"));
static N: LazyLock<NoiseParams> = LazyLock::new(|| protocol("Noise_N_25519_AESGCM_SHA256"));

fn protocol(name: &str) -> NoiseParams {
    name.parse().expect("snow knows this protocol")
}

/// What both sides must agree on before message 1.
pub(crate) struct Prologue(Vec<u8>);

impl Prologue {
    /// `route` is as it travels. Two ids convert to each X25519 key, so the server's is bound too.
    pub(crate) fn new(route: &[u8], tie: Option<&Tie>, server: Option<&Id>) -> Self {
        let mut prologue = Self::labelled("noise-quic");
        prologue.0.put_vector(route);
        prologue.0.put_option(tie, |tie, out| out.put(tie));
        prologue
            .0
            .put_option(server, |id, out| out.put(id.as_bytes()));
        prologue
    }

    /// For the message that seals a route to a front key.
    fn front() -> Self {
        Self::labelled("noise-quic front")
    }

    fn labelled(label: &str) -> Self {
        let mut bytes = Vec::with_capacity(128);
        bytes.put_vector(label.as_bytes());
        bytes.put_u32(VERSION.0);
        Self(bytes)
    }
}

/// One side of a Noise handshake.
pub(crate) struct Noise(HandshakeState);

impl Noise {
    /// Starts IK towards the usual peer of `local`.
    pub(crate) fn initiator(
        local: &Arc<Static>,
        prologue: &Prologue,
        random: &Arc<dyn Random>,
    ) -> Result<Self, HandshakeError> {
        Self::new(&IK, Some(local), Some(&local.usual_peer), prologue, random)
    }

    /// Waits for IK's first message.
    pub(crate) fn responder(
        local: &Arc<Static>,
        prologue: &Prologue,
        random: &Arc<dyn Random>,
    ) -> Result<Self, HandshakeError> {
        Self::new(&IK, Some(local), None, prologue, random)
    }

    /// Encrypts `payload` to a front key.
    pub(crate) fn seal(
        front: &x25519::PublicKey,
        payload: &[u8],
        random: &Arc<dyn Random>,
    ) -> Result<Vec<u8>, HandshakeError> {
        Self::new(&N, None, Some(front), &Prologue::front(), random)?.write(payload)
    }

    /// Undoes [`Self::seal`].
    pub(crate) fn open(
        front: &Arc<Static>,
        sealed: &[u8],
        random: &Arc<dyn Random>,
    ) -> Result<Vec<u8>, HandshakeError> {
        Self::new(&N, Some(front), None, &Prologue::front(), random)?.read(sealed)
    }

    /// In both patterns, the initiator is the side that knows the other's key.
    fn new(
        protocol: &NoiseParams,
        local: Option<&Arc<Static>>,
        remote: Option<&x25519::PublicKey>,
        prologue: &Prologue,
        random: &Arc<dyn Random>,
    ) -> Result<Self, HandshakeError> {
        let build = || {
            let builder =
                resolver::builder(protocol.clone(), local, random)?.prologue(&prologue.0)?;
            match remote {
                Some(remote) => builder
                    .remote_public_key(remote.as_bytes())?
                    .build_initiator(),
                None => builder.build_responder(),
            }
        };
        build().map(Self).map_err(explain)
    }

    pub(crate) fn write(&mut self, payload: &[u8]) -> Result<Vec<u8>, HandshakeError> {
        let mut message = vec![0; payload.len() + MAX_OVERHEAD];
        let len = self
            .0
            .write_message(payload, &mut message)
            .map_err(explain)?;
        message.truncate(len);
        Ok(message)
    }

    pub(crate) fn read(&mut self, message: &[u8]) -> Result<Vec<u8>, HandshakeError> {
        let mut payload = vec![0; message.len()];
        let len = self
            .0
            .read_message(message, &mut payload)
            .map_err(explain)?;
        payload.truncate(len);
        Ok(payload)
    }

    /// The static key that the peer claims.
    pub(crate) fn remote_static(&self) -> Option<x25519::PublicKey> {
        self.0
            .get_remote_static()?
            .try_into()
            .ok()
            .map(x25519::PublicKey)
    }

    /// Ends the handshake, after its second message. The ephemeral key is erased here.
    pub(crate) fn finish(mut self) -> Schedule {
        let keys = Zeroizing::new(self.0.dangerously_get_raw_split());
        Schedule::new(kdf::extract(
            self.0.get_handshake_hash(),
            &[&keys.0, &keys.1],
        ))
    }
}

fn explain(error: snow::Error) -> HandshakeError {
    match error {
        snow::Error::Dh => x25519::LowOrder.into(),
        snow::Error::Decrypt => {
            HandshakeError::new(ErrorKind::Forged, "a Noise message did not open")
        }
        snow::Error::Input => HandshakeError::new(
            ErrorKind::Malformed,
            "a Noise message has an impossible length",
        ),
        other => HandshakeError::new(ErrorKind::Internal, format!("Noise failed: {other}")),
    }
}
