//! The client's states. It hands over no traffic secret, and caches nothing, until the server's
//! Finished has verified.

use std::sync::Arc;

use firstflight_session::codec::{Put, Reader};
use firstflight_session::kdf::{self, Hash, Transcript};
use firstflight_session::{
    ClientHandshake, ErrorKind, HandshakeError, Limits, Output, PeerIdentity, Secret, Session,
    Step, UnixTime, Version, x25519,
};

use super::cache::{Entry, Terms, Ticket};
use super::message::{
    self, CLOCK_STEP, ClientHello, EarlyOffer, PskOffer, ServerFlight, ServerHello,
};
use super::tree::{EphemeralBranch, Proof, StaticBranch};
use super::{ClientConfig, Details, Mode, VERSION, ticket};
use crate::credential::Owner;
use crate::trust::{Standing, Subject, Verified};
use crate::{Credential, Error};

/// What the client sent, and the secrets behind it.
struct Offer {
    config: Arc<ClientConfig>,
    server_name: String,
    cache_key: Hash,
    nonce: [u8; 32],
    ephemeral: Option<x25519::SecretKey>,
    /// The semi-static key that the hello named, with its branch if early data needed that.
    known: Option<(Verified, Option<StaticBranch>)>,
    psk: Option<OfferedPsk>,
    /// The ALPN that early data was written for.
    early_alpn: Option<Vec<u8>>,
    transcript: Transcript,
}

struct OfferedPsk {
    secret: Secret,
    branch: StaticBranch,
    standing: Standing,
}

impl ClientHandshake for ClientConfig {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        server_name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let env = &self.env;
        let now = env.clock.wall();
        let cache_key = kdf::hash(
            "optls cache",
            &[self.trust.digest(), server_name.as_bytes()],
        );
        let wants_ticket = self.mode != Mode::SemiStatic && self.psk.is_none();
        let cached = self.cache.take(&cache_key, wants_ticket);

        // A record is for the very node that is being dialled, so it goes before the cache.
        let (known, terms) = match self.read_record(now) {
            Some((key, terms)) => (Some(key), terms),
            None => (
                cached.key.filter(|key| key.standing.holds_at(now)),
                cached.terms,
            ),
        };
        let ticket = cached.ticket.filter(|ticket| {
            ticket.standing.holds_at(now) && env.clock.monotonic() < ticket.expires
        });
        let (identity, psk) = match (&self.psk, ticket) {
            (Some(psk), _) => {
                let standing = Standing::always(PeerIdentity::PreShared(psk.label.clone()));
                (psk.label.clone(), Some((psk.secret.clone(), standing)))
            }
            (None, Some(ticket)) => (ticket.sealed, Some((ticket.secret, ticket.standing))),
            (None, None) => (Vec::new(), None),
        };
        let psk = psk.map(|(secret, standing)| OfferedPsk {
            branch: StaticBranch::new(&secret),
            secret,
            standing,
        });

        // A ticket may be refused, so it always comes with a share to fall back on.
        let needs_share = self.psk.is_none() || self.mode != Mode::Psk;
        let ephemeral = needs_share.then(|| x25519::SecretKey::generate(&*env.random));
        let early = terms.filter(|terms| {
            self.early_data && (psk.is_some() || known.is_some()) && self.offers_alpn(&terms.alpn)
        });
        let step = if early.is_some() { 1 } else { CLOCK_STEP };
        let hello = ClientHello {
            nonce: env.random_bytes(),
            cipher: self.cipher,
            time: UnixTime::from_secs(now.as_secs() / step * step),
            wants_ticket,
            wants_ratchet: self.ratchet.is_some(),
            server_name,
            alpns: self.alpns.iter().map(Vec::as_slice).collect(),
            parameters,
            share: ephemeral.as_ref().map(x25519::SecretKey::public_key),
            known_key: known
                .as_ref()
                .map(|known| message::key_name(&known.key, known.owner)),
            psk: psk.as_ref().map(|_| PskOffer {
                is_external: self.psk.is_some(),
                may_skip_dhe: self.mode == Mode::Psk,
                identity: &identity,
            }),
            early: early.as_ref().map(|terms| EarlyOffer {
                limits: terms.limits,
                alpn: &terms.alpn,
            }),
        };

        let mut bytes = hello.encode();
        let mut transcript = message::transcript();
        transcript.add(&bytes);
        if let Some((psk, offer)) = psk.as_ref().zip(hello.psk.as_ref()) {
            let binder = psk.branch.prove(offer.binder(), &transcript.hash());
            transcript.add(&binder);
            bytes.put(&binder);
        }
        out.send(bytes);

        let mut known_branch = None;
        if let Some(terms) = &early {
            let branch = match (&psk, &known) {
                (Some(psk), _) => &psk.branch,
                (None, known) => {
                    known_branch.insert(static_branch(ephemeral.as_ref(), known.as_ref())?)
                }
            };
            let owner = known.as_ref().filter(|_| psk.is_none()).map(|k| k.owner);
            let hash = message::early_hash(transcript.clone(), owner);
            out.offer_early(self.cipher, branch.early_secret(&hash), terms.limits);
        }
        let nonce = hello.nonce;
        Ok(Box::new(ExpectServerHello(Offer {
            server_name: server_name.to_owned(),
            cache_key,
            nonce,
            ephemeral,
            known: known.map(|known| (known, known_branch)),
            psk,
            early_alpn: early.map(|terms| terms.alpn),
            transcript,
            config: self,
        })))
    }
}

/// The branch of `DH(x, s)`.
fn static_branch(
    ephemeral: Option<&x25519::SecretKey>,
    server: Option<&Verified>,
) -> Result<StaticBranch, HandshakeError> {
    let (ephemeral, server) = ephemeral.zip(server).ok_or_else(|| unoffered("a mode"))?;
    Ok(StaticBranch::new(&ephemeral.agree(&server.key.x25519()?)?))
}

fn unoffered(what: &str) -> HandshakeError {
    HandshakeError::new(
        ErrorKind::Malformed,
        format!("the server chose {what} that was not offered"),
    )
}

struct ExpectServerHello(Offer);

impl Session for ExpectServerHello {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self(mut offer) = *self;
        let hello = Reader::whole(message, "server hello", ServerHello::decode)?;
        let allowed = match hello.mode {
            // An external PSK is the only thing that its holder trusts.
            Mode::SemiStatic => offer.config.psk.is_none(),
            Mode::PskDhe => offer.psk.is_some(),
            Mode::Psk => offer.psk.is_some() && offer.config.mode == Mode::Psk,
        };
        let ephemeral = match (allowed, hello.share, &offer.ephemeral, &offer.psk) {
            (true, Some(share), Some(ours), _) => EphemeralBranch::new(&ours.agree(&share)?),
            (true, None, _, Some(psk)) => EphemeralBranch::new(&psk.secret),
            _ => return Err(unoffered("a mode")),
        };
        offer.transcript.add(message);
        out.handshake_secrets(
            ephemeral.handshake_secrets(offer.config.cipher, &offer.transcript.hash()),
        );
        Ok(Step::expect(ExpectServerFlight {
            offer,
            mode: hello.mode,
            ephemeral,
        }))
    }
}

struct ExpectServerFlight {
    offer: Offer,
    mode: Mode,
    ephemeral: EphemeralBranch,
}

/// Whom the server must be if its Finished verifies under `branch`.
struct Claim {
    branch: StaticBranch,
    standing: Standing,
    /// Of the semi-static key. A ticket's secret has it mixed in already.
    owner: Option<Owner>,
    /// A credential that arrived in this handshake and may serve in others.
    fresh_key: Option<Verified>,
    keyed_early_data: bool,
}

impl Offer {
    fn claim(&mut self, mode: Mode, credential: &[u8]) -> Result<Claim, HandshakeError> {
        match (mode, self.psk.take(), self.known.take(), credential) {
            (Mode::Psk | Mode::PskDhe, Some(psk), _, []) => Ok(Claim {
                branch: psk.branch,
                standing: psk.standing,
                owner: None,
                fresh_key: None,
                keyed_early_data: true,
            }),
            (Mode::SemiStatic, _, Some((known, branch)), []) => Ok(Claim {
                keyed_early_data: branch.is_some(),
                branch: branch
                    .map_or_else(|| static_branch(self.ephemeral.as_ref(), Some(&known)), Ok)?,
                standing: known.standing,
                owner: Some(known.owner),
                fresh_key: None,
            }),
            (Mode::SemiStatic, _, _, [_, ..]) => {
                let verified = self.config.trust.check(
                    &Credential::from_bytes(credential)?,
                    Subject::Server(&self.server_name),
                    self.config.env.clock.wall(),
                    Some(&self.nonce),
                )?;
                Ok(Claim {
                    branch: static_branch(self.ephemeral.as_ref(), Some(&verified))?,
                    standing: verified.standing.clone(),
                    owner: Some(verified.owner),
                    fresh_key: verified.is_reusable.then_some(verified),
                    keyed_early_data: false,
                })
            }
            _ => Err(HandshakeError::new(
                ErrorKind::Malformed,
                "the credential does not fit the mode",
            )),
        }
    }
}

impl Session for ExpectServerFlight {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self {
            mut offer,
            mode,
            ephemeral,
        } = *self;
        let flight = Reader::whole(message, "server flight", ServerFlight::decode)?;
        let terms = &flight.terms;
        let claim = offer.claim(mode, terms.credential)?;
        let Offer {
            config,
            mut transcript,
            ..
        } = offer;

        transcript.add(flight.terms_bytes);
        if let Some(owner) = claim.owner {
            transcript.add(&owner.0);
        }
        let master = ephemeral.join(&claim.branch, transcript.hash());
        transcript.add(flight.ticket);
        if !claim
            .branch
            .verify(Proof::ServerFinished, &transcript.hash(), &flight.finished)
        {
            return Err(match mode {
                Mode::SemiStatic => Error::WrongKey.into(),
                _ => HandshakeError::new(
                    ErrorKind::Forged,
                    "the server does not hold the pre-shared key",
                ),
            });
        }
        transcript.add(&flight.finished);

        if !config.offers_alpn(terms.alpn) {
            return Err(unoffered("an ALPN protocol"));
        }
        if terms.early_accepted {
            if !claim.keyed_early_data || offer.early_alpn.as_deref() != Some(terms.alpn) {
                return Err(unoffered("early data"));
            }
            out.early_accepted();
        }
        let ticket = (flight.ticket.len() == ticket::LEN && config.psk.is_none()).then(|| Ticket {
            sealed: flight.ticket.to_vec(),
            secret: master.resumption_secret(),
            standing: claim.standing.clone(),
            expires: config.env.clock.monotonic() + ticket::LIFETIME,
        });
        let news = Entry {
            key: claim.fresh_key,
            ticket,
            terms: Some(Terms {
                limits: Limits::from_parameters(terms.parameters)?,
                alpn: terms.alpn.to_vec(),
            }),
        };
        config.cache.update(offer.cache_key, news);

        out.peer_parameters(terms.parameters);
        out.peer(claim.standing.peer);
        if !terms.alpn.is_empty() {
            out.alpn(terms.alpn);
        }
        out.details(Details {
            mode,
            sent_credential: !terms.credential.is_empty(),
        });
        out.send(
            claim
                .branch
                .prove(Proof::ClientFinished, &transcript.hash())
                .to_vec(),
        );
        if let Some(policy) = config.ratchet {
            out.ratchet(policy, config.env.clone());
        }
        let (secrets, exporter) = master.into_traffic(config.cipher);
        out.traffic_secrets(secrets, exporter);
        Ok(Step::Finished)
    }
}
