//! A handshake with fixed keys and no security, whose shape a test can choose.

use std::sync::Arc;

use firstflight_session::aead::Cipher;
use firstflight_session::codec::{Put, Reader};
use firstflight_session::{
    ClientHandshake, Env, HandshakeError, Limits, Output, RatchetPolicy, Secret, Secrets,
    ServerHandshake, Session, Step, Version,
};

const CIPHER: Cipher = Cipher::Aes128Gcm;

#[derive(Clone, Default)]
pub(super) struct Toy {
    /// The client offers early data within these limits.
    pub(super) early: Option<Limits>,
    pub(super) rejects_early: bool,
    /// The server has no traffic keys until the client has confirmed.
    pub(super) withholds_keys: bool,
    /// Both sides finish after the two Initial messages.
    pub(super) skips_confirmations: bool,
    pub(super) ratchet: bool,
    pub(super) hello_padding: usize,
    pub(super) confirmation_padding: usize,
}

enum Expect {
    Hello(Vec<u8>),
    Reply,
    ServerConfirmation,
    ClientConfirmation,
}

struct State(Arc<Toy>, Expect);

impl Toy {
    /// Offers early data within quinn's default limits.
    pub(super) fn early() -> Self {
        Self {
            early: Some(Limits::of(Arc::default())),
            ..Self::default()
        }
    }

    fn start_traffic(&self, out: &mut Output) {
        if self.ratchet {
            out.ratchet(RatchetPolicy::default(), Env::default());
        }
        out.traffic_secrets(secrets(3), secret(5));
    }
}

impl ClientHandshake for Toy {
    fn version(&self) -> Version {
        Version(0x544f_5901)
    }

    fn start(
        self: Arc<Self>,
        _: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let mut hello = Vec::new();
        hello.put_vector(parameters);
        hello.put(&vec![0; self.hello_padding]);
        out.send(hello);
        if let Some(limits) = self.early {
            out.offer_early(CIPHER, secret(0), limits);
        }
        Ok(Box::new(State(self, Expect::Reply)))
    }
}

impl ServerHandshake for Toy {
    fn version(&self) -> Version {
        ClientHandshake::version(self)
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        Box::new(State(self, Expect::Hello(parameters)))
    }
}

impl Session for State {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self(toy, expect) = *self;
        let accepts_early = toy.early.is_some() && !toy.rejects_early;
        let next = match expect {
            Expect::Hello(parameters) => {
                out.peer_parameters(Reader::new(message).vector("parameters")?);
                if accepts_early {
                    out.accept_early(CIPHER, secret(0));
                }
                out.send(parameters);
                out.handshake_secrets(secrets(1));
                if !toy.skips_confirmations {
                    out.send(vec![0; toy.confirmation_padding]);
                }
                if !toy.withholds_keys {
                    toy.start_traffic(out);
                }
                Some(Expect::ClientConfirmation)
            }
            Expect::Reply => {
                out.peer_parameters(message);
                if accepts_early {
                    out.early_accepted();
                }
                out.handshake_secrets(secrets(1));
                if toy.skips_confirmations {
                    toy.start_traffic(out);
                }
                Some(Expect::ServerConfirmation)
            }
            Expect::ServerConfirmation => {
                out.send(Vec::new());
                toy.start_traffic(out);
                None
            }
            Expect::ClientConfirmation => {
                if toy.withholds_keys {
                    toy.start_traffic(out);
                }
                None
            }
        };
        let next = next.filter(|_| !toy.skips_confirmations);
        Ok(next.map_or(Step::Finished, |next| Step::expect(Self(toy, next))))
    }
}

fn secret(byte: u8) -> Secret {
    Secret::new([byte; 32])
}

fn secrets(byte: u8) -> Secrets {
    Secrets {
        cipher: CIPHER,
        client: secret(byte),
        server: secret(byte + 1),
    }
}
