//! Derives everything that QUIC needs from a finished Noise handshake.
//!
//! The traffic secrets can be had only by checking the peer's confirmation.

use firstflight_session::{
    Env, ErrorKind, HandshakeError, Output, RatchetPolicy, Secret, Secrets, Side, aead::Cipher,
};
use subtle::ConstantTimeEq;

/// The secret that a Noise handshake ends in.
pub(crate) struct Schedule(Secret);

/// The peer has shown that it holds the keys of this very handshake.
pub(crate) struct Confirmed(Schedule);

impl Schedule {
    pub(crate) fn new(root: Secret) -> Self {
        Self(root)
    }

    pub(crate) fn handshake_secrets(&self, cipher: Cipher) -> Secrets {
        Secrets {
            cipher,
            client: self.derive("client handshake"),
            server: self.derive("server handshake"),
        }
    }

    /// The message with which `sender` confirms the keys.
    pub(crate) fn confirmation(&self, sender: Side) -> Vec<u8> {
        let label = if sender.is_client() {
            "client confirmation"
        } else {
            "server confirmation"
        };
        self.derive(label).expose().to_vec()
    }

    pub(crate) fn check_confirmation(
        self,
        sender: Side,
        message: &[u8],
    ) -> Result<Confirmed, HandshakeError> {
        match bool::from(self.confirmation(sender).ct_eq(message)) {
            true => Ok(Confirmed(self)),
            false => Err(HandshakeError::new(
                ErrorKind::Forged,
                "the key confirmation is wrong",
            )),
        }
    }

    fn derive(&self, label: &str) -> Secret {
        self.0.expand(label, &[])
    }
}

impl Confirmed {
    /// The client's last message.
    pub(crate) fn client_confirmation(&self) -> Vec<u8> {
        self.0.confirmation(Side::Client)
    }

    /// Lets the application send and receive, under the ratchet.
    pub(crate) fn start_traffic(
        self,
        cipher: Cipher,
        policy: RatchetPolicy,
        env: &Env,
        out: &mut Output,
    ) {
        let secrets = Secrets {
            cipher,
            client: self.0.derive("client traffic"),
            server: self.0.derive("server traffic"),
        };
        out.ratchet(policy, env.clone());
        out.traffic_secrets(secrets, self.0.derive("exporter"));
    }
}
