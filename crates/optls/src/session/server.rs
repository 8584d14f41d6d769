//! The server's states. It answers a hello in one flight, and keeps no ephemeral key afterwards.

use std::sync::Arc;

use firstflight_session::codec::{DecodeError, Put, Reader};
use firstflight_session::kdf::Hash;
use firstflight_session::{
    ErrorKind, HandshakeError, Limits, Output, PeerIdentity, Secret, ServerHandshake, Session,
    Step, Version, select_alpn, x25519,
};

use super::message::{self, ClientHello, PskOffer, ServerHello, ServerTerms};
use super::tree::{EphemeralBranch, Proof, StaticBranch};
use super::{Details, Mode, ServerConfig, VERSION, lock};
use crate::credential::Owner;

impl ServerHandshake for ServerConfig {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        Box::new(ExpectClientHello {
            config: self,
            parameters,
        })
    }
}

struct ExpectClientHello {
    config: Arc<ServerConfig>,
    parameters: Vec<u8>,
}

/// How the server will prove who it is.
struct Choice {
    mode: Mode,
    static_secret: Secret,
    branch: StaticBranch,
    credential: Vec<u8>,
    /// Of the semi-static key, if that is the proof.
    owner: Option<Owner>,
    /// Whether the client keyed any early data from this branch.
    keyed_early_data: bool,
}

impl ServerConfig {
    /// A ticket stands for an anonymous client, and may come from a clone with other modes.
    fn uses_tickets(&self) -> bool {
        self.modes.contains(&Mode::SemiStatic)
            && self.modes.iter().any(|mode| *mode != Mode::SemiStatic)
    }

    /// `None` for a ticket that is of no use, which is not the client's fault.
    fn choose_psk(
        &self,
        offer: &PskOffer<'_>,
        has_share: bool,
        bound: &Hash,
        binder: &Hash,
    ) -> Result<Option<Choice>, HandshakeError> {
        let mode = [(Mode::Psk, offer.may_skip_dhe), (Mode::PskDhe, has_share)]
            .into_iter()
            .find_map(|(mode, offered)| (offered && self.modes.contains(&mode)).then_some(mode));
        let (mode, secret) = match (mode, offer.is_external) {
            (None, true) => return Err(unsupported("the server does not allow this PSK mode")),
            (None, false) => return Ok(None),
            (Some(_), false) if !self.uses_tickets() => return Ok(None),
            // An unknown label takes the same path as a wrong secret, so labels cannot be probed.
            (Some(mode), true) => {
                let decoy = Secret::random(&*self.env.random);
                (
                    mode,
                    self.psks.get(offer.identity).cloned().unwrap_or(decoy),
                )
            }
            (Some(mode), false) => match lock(&self.tickets).open(offer.identity, &self.env) {
                Some(secret) => (mode, secret),
                None => return Ok(None),
            },
        };
        let branch = StaticBranch::new(&secret);
        if !branch.verify(offer.binder(), bound, binder) {
            // Nothing tells which of the two sides has the wrong key.
            return Err(HandshakeError::new(
                ErrorKind::Forged,
                "the pre-shared key is unknown or wrong",
            ));
        }
        Ok(Some(Choice {
            mode,
            static_secret: secret,
            branch,
            credential: Vec::new(),
            owner: None,
            keyed_early_data: true,
        }))
    }

    fn choose_semi_static(&self, hello: &ClientHello<'_>) -> Result<Choice, HandshakeError> {
        let share = hello
            .share
            .filter(|_| self.modes.contains(&Mode::SemiStatic))
            .ok_or_else(|| unsupported("the server requires a pre-shared key"))?;
        let (key, owner, credential) = self.keys.answer(hello, &self.env)?;
        let static_secret = key.agree(&share.into())?;
        Ok(Choice {
            mode: Mode::SemiStatic,
            branch: StaticBranch::new(&static_secret),
            static_secret,
            keyed_early_data: credential.is_empty() && hello.psk.is_none(),
            credential,
            owner: Some(owner),
        })
    }
}

fn unsupported(detail: &'static str) -> HandshakeError {
    HandshakeError::new(ErrorKind::Unsupported, detail)
}

impl ExpectClientHello {
    fn takes_early_data(&self, hello: &ClientHello<'_>, hash: Hash, alpn: &[u8]) -> bool {
        let config = &self.config;
        let fits = hello.early.as_ref().is_some_and(|offer| {
            offer.alpn == alpn
                && Limits::from_parameters(&self.parameters)
                    .is_ok_and(|real| real.covers(&offer.limits))
        });
        let filter = config.replay_filter.as_deref();
        config.early_data
            && fits
            && filter
                .is_none_or(|filter| lock(filter).admit(hash, hello.time, config.env.clock.wall()))
    }
}

impl Session for ExpectClientHello {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let config = &*self.config;
        let env = &config.env;
        let (hello, hello_bytes, binder) = Reader::whole(message, "client hello", |r| {
            let (hello, bytes) = message::with_bytes(r, ClientHello::decode)?;
            let binder = hello.psk.as_ref().map(|_| r.array("binder")).transpose()?;
            Ok::<_, DecodeError>((hello, bytes, binder))
        })?;
        let alpn = select_alpn(&config.alpns, &hello.alpns)?.unwrap_or_default();

        let mut transcript = message::transcript();
        transcript.add(hello_bytes);
        let mut choice = None;
        if let Some((offer, binder)) = hello.psk.as_ref().zip(binder) {
            choice =
                config.choose_psk(offer, hello.share.is_some(), &transcript.hash(), &binder)?;
            transcript.add(&binder);
        }
        let Choice {
            mode,
            static_secret,
            branch,
            credential,
            owner,
            keyed_early_data,
        } = choice.map_or_else(|| config.choose_semi_static(&hello), Ok)?;

        let (share, ephemeral) = match hello.share.filter(|_| mode != Mode::Psk) {
            Some(theirs) => {
                let ours = x25519::SecretKey::generate(&*env.random);
                (
                    Some(ours.public_key()),
                    EphemeralBranch::new(&ours.agree(&theirs)?),
                )
            }
            None => (None, EphemeralBranch::new(&static_secret)),
        };

        out.peer_parameters(hello.parameters);
        out.details(Details {
            mode,
            sent_credential: !credential.is_empty(),
        });
        if !hello.server_name.is_empty() {
            out.server_name(hello.server_name);
        }
        if !alpn.is_empty() {
            out.alpn(alpn);
        }
        let hello_hash = message::early_hash(transcript.clone(), owner);
        let early_accepted = keyed_early_data && self.takes_early_data(&hello, hello_hash, alpn);
        if early_accepted {
            out.accept_early(hello.cipher, branch.early_secret(&hello_hash));
        }

        let server_hello = ServerHello {
            nonce: env.random_bytes(),
            mode,
            share,
        }
        .encode();
        transcript.add(&server_hello);
        out.send(server_hello);
        out.handshake_secrets(ephemeral.handshake_secrets(hello.cipher, &transcript.hash()));

        let terms = ServerTerms {
            alpn,
            parameters: &self.parameters,
            early_accepted,
            credential: &credential,
        };
        let mut flight = terms.encode();
        transcript.add(&flight);
        if let Some(owner) = owner {
            transcript.add(&owner.0);
        }
        let master = ephemeral.join(&branch, transcript.hash());
        let external = hello.psk.as_ref().filter(|offer| offer.is_external);
        let ticket = match hello.wants_ticket && config.uses_tickets() && external.is_none() {
            true => {
                let secret = master.resumption_secret();
                lock(&config.tickets).seal(&secret, env)
            }
            false => Vec::new(),
        };
        transcript.add(&ticket);
        let finished = branch.prove(Proof::ServerFinished, &transcript.hash());
        transcript.add(&finished);
        flight.put_vector(&ticket);
        flight.put(&finished);
        out.send(flight);

        if hello.wants_ratchet {
            out.ratchet(config.ratchet, env.clone());
        }
        let (secrets, exporter) = master.into_traffic(hello.cipher);
        out.traffic_secrets(secrets, exporter);
        Ok(Step::expect(ExpectFinished {
            branch,
            transcript: transcript.hash(),
            peer: external.map(|offer| PeerIdentity::PreShared(offer.identity.to_vec())),
        }))
    }
}

struct ExpectFinished {
    branch: StaticBranch,
    transcript: Hash,
    /// A hello can be replayed, so the holder of an external PSK is named only after its Finished.
    peer: Option<PeerIdentity>,
}

impl Session for ExpectFinished {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let finished = Reader::whole(message, "client Finished", |r| r.array("Finished"))?;
        if !self
            .branch
            .verify(Proof::ClientFinished, &self.transcript, &finished)
        {
            return Err(HandshakeError::new(
                ErrorKind::Forged,
                "the client's Finished is wrong",
            ));
        }
        if let Some(peer) = self.peer {
            out.peer(peer);
        }
        Ok(Step::Finished)
    }
}
