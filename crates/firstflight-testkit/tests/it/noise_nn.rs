//! A handshake from outside the workspace: Noise NN, written against the public trait alone.

use std::sync::Arc;

use firstflight_session::codec::{Put, Reader};
use firstflight_session::{
    ClientHandshake, ErrorKind, HandshakeError, Output, Secret, Secrets, ServerHandshake, Session,
    Step, Version, aead::Cipher, kdf, select_alpn,
};
use firstflight_testkit::conformance::{Case, Subject};

firstflight_testkit::conformance!(|case: &Case| {
    Subject::new(Nn(case.client_alpns.clone()), Nn(case.server_alpns.clone()))
});

const VERSION: Version = Version(0x4e4e_0001);

/// Either side's configuration: its ALPN protocols.
struct Nn(Vec<Vec<u8>>);

enum State {
    Hello(Arc<Nn>, Vec<u8>),
    Reply(Box<snow::HandshakeState>),
    ServerConfirmation(Secret),
    ClientConfirmation(Secret),
}

impl ClientHandshake for Nn {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        _: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let mut noise = noise(snow::Builder::build_initiator);
        out.send(write(&mut noise, parameters, &self.0)?);
        Ok(Box::new(State::Reply(Box::new(noise))))
    }
}

impl ServerHandshake for Nn {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        Box::new(State::Hello(self, parameters))
    }
}

impl Session for State {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        match *self {
            Self::Hello(config, parameters) => {
                let mut noise = noise(snow::Builder::build_responder);
                let alpn = select_alpn(&config.0, &read(&mut noise, message, out)?)?;
                alpn.inspect(|alpn| out.alpn(alpn));
                out.send(write(&mut noise, &parameters, alpn.as_slice())?);
                let root = split(&mut noise, out);
                confirm(&root, b"server", out);
                Ok(Step::expect(Self::ClientConfirmation(root)))
            }
            Self::Reply(mut noise) => {
                read(&mut noise, message, out)?
                    .first()
                    .inspect(|alpn| out.alpn(alpn));
                Ok(Step::expect(Self::ServerConfirmation(split(
                    &mut noise, out,
                ))))
            }
            Self::ServerConfirmation(root) if root.verify_mac(b"server", message) => {
                confirm(&root, b"client", out);
                Ok(Step::Finished)
            }
            Self::ClientConfirmation(root) if root.verify_mac(b"client", message) => {
                Ok(Step::Finished)
            }
            _ => Err(HandshakeError::new(ErrorKind::Forged, "wrong confirmation")),
        }
    }
}

fn noise(
    build: fn(snow::Builder<'static>) -> Result<snow::HandshakeState, snow::Error>,
) -> snow::HandshakeState {
    const PROLOGUE: [u8; 4] = VERSION.0.to_be_bytes();
    let builder = snow::Builder::new("Noise_NN_25519_ChaChaPoly_SHA256".parse().unwrap());
    builder.prologue(&PROLOGUE).and_then(build).unwrap()
}

fn write(
    noise: &mut snow::HandshakeState,
    parameters: &[u8],
    alpns: &[impl AsRef<[u8]>],
) -> Result<Vec<u8>, HandshakeError> {
    let mut payload = Vec::new();
    payload.put_vector(parameters);
    payload.put_vectors(alpns);
    let mut message = vec![0; payload.len() + 48];
    let len = noise
        .write_message(&payload, &mut message)
        .map_err(failed)?;
    Ok(message[..len].to_vec())
}

/// Passes on the peer's transport parameters, and returns its ALPN protocols.
fn read(
    noise: &mut snow::HandshakeState,
    message: &[u8],
    out: &mut Output,
) -> Result<Vec<Vec<u8>>, HandshakeError> {
    let mut payload = vec![0; message.len()];
    let len = noise.read_message(message, &mut payload).map_err(failed)?;
    Reader::whole(&payload[..len], "payload", |reader| {
        out.peer_parameters(reader.vector("parameters")?);
        Ok(reader
            .vectors(16, "ALPN list")?
            .into_iter()
            .map(Vec::from)
            .collect())
    })
}

fn split(noise: &mut snow::HandshakeState, out: &mut Output) -> Secret {
    let (first, second) = noise.dangerously_get_raw_split();
    let root = kdf::extract(noise.get_handshake_hash(), &[&first, &second]);
    out.handshake_secrets(secrets(&root, "handshake"));
    root
}

fn confirm(root: &Secret, side: &[u8], out: &mut Output) {
    out.send(root.mac(side).to_vec());
    out.traffic_secrets(secrets(root, "traffic"), root.expand("exporter", &[]));
}

fn secrets(root: &Secret, label: &str) -> Secrets {
    Secrets {
        cipher: Cipher::Aes128Gcm,
        client: root.expand(label, b"client"),
        server: root.expand(label, b"server"),
    }
}

fn failed(error: snow::Error) -> HandshakeError {
    HandshakeError::new(ErrorKind::Forged, error.to_string())
}
