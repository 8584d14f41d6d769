//! The key tree of OPTLS, as in TLS 1.3 draft 09.
//!
//! ```text
//! SS -> StaticBranch ----+--> binder, early secret, Finished keys
//!                        +--> Master --> traffic, exporter and resumption secrets
//! ES -> EphemeralBranch -+--> handshake secrets
//! ```
//!
//! Each node is a type that offers only its own leaves, and a [`Master`] needs both branches. Every
//! expansion takes its own label and the hash of the transcript so far.

use firstflight_session::aead::Cipher;
use firstflight_session::kdf::{self, Hash};
use firstflight_session::{Secret, Secrets};

/// A MAC under a key of the static branch.
#[derive(Clone, Copy)]
pub(super) enum Proof {
    TicketBinder,
    ExternalBinder,
    ServerFinished,
    ClientFinished,
}

/// `xSS`, which authenticates.
pub(super) struct StaticBranch(Secret);

impl StaticBranch {
    pub(super) fn new(static_secret: &Secret) -> Self {
        Self(kdf::extract(&[0; 32], &[static_secret.expose()]))
    }

    pub(super) fn early_secret(&self, hello: &Hash) -> Secret {
        self.0.expand("optls early data", hello)
    }

    pub(super) fn prove(&self, proof: Proof, transcript: &Hash) -> Hash {
        let label = match proof {
            Proof::TicketBinder => "optls ticket binder",
            Proof::ExternalBinder => "optls external binder",
            Proof::ServerFinished => "optls server finished",
            Proof::ClientFinished => "optls client finished",
        };
        self.0.expand(label, transcript).mac(transcript)
    }

    /// Whether `mac` is that proof, compared in constant time.
    #[must_use]
    pub(super) fn verify(&self, proof: Proof, transcript: &Hash, mac: &Hash) -> bool {
        Secret::new(self.prove(proof, transcript)) == Secret::new(*mac)
    }
}

/// `xES`, which gives forward secrecy.
pub(super) struct EphemeralBranch(Secret);

impl EphemeralBranch {
    pub(super) fn new(ephemeral_secret: &Secret) -> Self {
        Self(kdf::extract(&[0; 32], &[ephemeral_secret.expose()]))
    }

    pub(super) fn handshake_secrets(&self, cipher: Cipher, hellos: &Hash) -> Secrets {
        Secrets {
            cipher,
            client: self.0.expand("optls client handshake", hellos),
            server: self.0.expand("optls server handshake", hellos),
        }
    }

    /// Joins the branches, over the transcript up to the server's terms.
    pub(super) fn join(self, static_branch: &StaticBranch, transcript: Hash) -> Master {
        let salt = static_branch
            .0
            .expand("optls expanded static secret", &transcript);
        let input = self
            .0
            .expand("optls expanded ephemeral secret", &transcript);
        Master {
            secret: kdf::extract(salt.expose(), &[input.expose()]),
            transcript,
        }
    }
}

/// The master secret, and the transcript that it was made over.
pub(super) struct Master {
    secret: Secret,
    transcript: Hash,
}

impl Master {
    pub(super) fn resumption_secret(&self) -> Secret {
        self.secret.expand("optls resumption", &self.transcript)
    }

    /// The traffic secrets and the exporter secret.
    pub(super) fn into_traffic(self, cipher: Cipher) -> (Secrets, Secret) {
        let leaf = |label| self.secret.expand(label, &self.transcript);
        let secrets = Secrets {
            cipher,
            client: leaf("optls client traffic"),
            server: leaf("optls server traffic"),
        };
        (secrets, leaf("optls exporter"))
    }
}
