//! The server's states: it answers a hello in one flight, and then waits for the client's finish.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use firstflight_record::{Id, Record};
use firstflight_session::{
    ErrorKind, HandshakeError, Limits, Output, Secret, Session, Side, Step, codec::Put,
    delivery::Verdict, kdf::Transcript, select_alpn, x25519,
};

use super::{
    ServerConfig,
    admission::{Doorman, Prefix},
    decision::{Decision, Opened, Threads},
};
use crate::{
    lock,
    message::{
        self, Alpn, Answer, Finish, Greeting, Hello, Intent, NewTicket, Reply, TicketId, context,
    },
    post_quantum,
    schedule::{self, HandshakeStage, Salt},
};

/// Where a KEM offer is opened.
pub(super) enum Pairing {
    /// In the call from quinn.
    Here,
    /// It has been, for this hello.
    Done(Bytes, Box<Decision>),
    /// Nowhere: it is declined.
    Skip,
    /// Nowhere, and the hello came from an unvalidated address without the gate seeing it whole.
    /// It is too late for a Retry, so such hellos share one allowance, and past that get no verdict.
    Unadmitted(Arc<Mutex<Doorman>>),
}

pub(super) struct ExpectHello {
    pub(super) config: Arc<ServerConfig>,
    pub(super) parameters: Vec<u8>,
    pub(super) pairing: Pairing,
}

/// What an accepted offer leaves behind for the rest of the handshake.
#[derive(Clone, Copy)]
struct Accepted {
    client: Option<Id>,
    ticket_expiry: Option<Duration>,
}

impl Session for ExpectHello {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self {
            config,
            parameters,
            pairing,
        } = *self;
        let Hello { greeting, intent } = Hello::decode(message)?;
        let alpn = match select_alpn(&config.alpns, &greeting.alpns) {
            Ok(protocol) => protocol.map_or(Alpn::Unused, Alpn::Chosen),
            Err(_) => Alpn::Mismatch,
        };
        if let Pairing::Unadmitted(doorman) = &pairing
            && intent.punctures()
            && !lock(doorman).trusts_unvalidated(Prefix::UNKNOWN, config.env.clock.monotonic())
        {
            return Err(HandshakeError::new(
                ErrorKind::Internal,
                "the server is overloaded",
            ));
        }
        let mut transcript = schedule::transcript(message);
        let kind = super::telemetry::kind(&intent);
        let decision = decide(&config, &greeting, intent, pairing, message);
        // After the decision, so that no verdict is given once another process may be this node.
        let record = config.record_for(&greeting)?;
        let exchange = Exchange::new(&config, &greeting)?;

        let (verdict, accepted, salt) = match decision {
            Some(Ok(opened)) if can_honour(&config, alpn, &parameters) => {
                let (accepted, salt) = accept(opened, &greeting, &transcript, out);
                (Some(Verdict::Accepted), Some(accepted), Some(salt))
            }
            Some(Ok(opened)) => (
                Some(Verdict::Refused(opened.reservation.decline())),
                None,
                None,
            ),
            Some(Err(refusal)) => (Some(Verdict::Refused(refusal)), None, None),
            None => (None, None, None),
        };
        super::telemetry::judged(kind, verdict);
        out.peer_parameters(greeting.parameters);
        let stage = exchange.reply(&greeting, salt, &mut transcript, out);

        let ticket = config.new_ticket(accepted.and_then(|accepted| accepted.ticket_expiry));
        let answer = Answer {
            verdict,
            parameters: &parameters,
            alpn,
            chain: config.credential.chain(),
            node: config.node,
            time: config.env.clock.wall(),
            record: record.as_ref().map(Record::as_bytes),
            ticket: ticket.map(|(ticket, _)| ticket),
        };
        let mut answer = answer.encode();
        let signature = config.credential.sign(
            context::SERVER_HANDSHAKE,
            &message::hash_with(&transcript, &answer),
        )?;
        answer.put(signature.as_bytes());
        message::append_mac(&mut answer, &stage.finished_key(Side::Server), &transcript);
        transcript.add(&answer);
        out.send(answer);
        match alpn {
            Alpn::Chosen(protocol) => out.alpn(protocol),
            Alpn::Unused => {}
            Alpn::Mismatch => return Ok(Step::expect(ExpectClose)),
        }

        let traffic = stage.into_traffic(&transcript);
        out.ratchet(config.ratchet, config.env.clone());
        out.traffic_secrets(traffic.secrets, traffic.exporter);
        let ticket = ticket.map(|(ticket, expiry)| {
            lock(&config.vault)
                .tickets
                .issue(ticket.id, traffic.ticket, expiry);
            ticket.id
        });
        Ok(Step::expect(ExpectFinish {
            config,
            key: traffic.client_finished,
            transcript,
            accepted,
            ticket,
        }))
    }
}

fn decide(
    config: &Arc<ServerConfig>,
    greeting: &Greeting<'_>,
    intent: Intent<'_>,
    pairing: Pairing,
    message: &[u8],
) -> Option<Decision> {
    Some(match (intent, pairing) {
        (Intent::Nothing, _) => return None,
        (Intent::Withdrawal(name), _) => Err(config.decline(name)),
        (Intent::Ticket(id, sealed), _) => config.open_ticket(greeting, id, &sealed),
        (Intent::Kem(offer), Pairing::Here) => config.open_kem(greeting, &offer, Threads::One),
        (Intent::Kem(_), Pairing::Done(hello, decision)) if hello == message => *decision,
        (Intent::Kem(offer), _) => Err(config.decline(offer.name())),
    })
}

/// Whether the connection can take the early data that the record or ticket invited.
fn can_honour(config: &ServerConfig, alpn: Alpn<'_>, parameters: &[u8]) -> bool {
    let has_room =
        Limits::from_parameters(parameters).is_ok_and(|real| real.covers(&config.limits));
    if !has_room {
        tracing::warn!(
            "early data declined: give `ServerConfig::with_transport` the endpoint's transport settings"
        );
    }
    has_room && !matches!(alpn, Alpn::Mismatch)
}

fn accept(
    opened: Opened,
    greeting: &Greeting<'_>,
    transcript: &Transcript,
    out: &mut Output,
) -> (Accepted, Salt) {
    opened.reservation.keep();
    let (early, salt) = opened.secret.split(transcript);
    out.accept_early(greeting.cipher, early);
    if let Some(client) = opened.client {
        out.peer(client.into());
    }
    (
        Accepted {
            client: opened.client,
            ticket_expiry: opened.ticket_expiry,
        },
        salt,
    )
}

/// The server's half of the ephemeral exchange.
struct Exchange {
    share: x25519::PublicKey,
    shared: Secret,
    post_quantum: Option<(Vec<u8>, Secret)>,
}

impl Exchange {
    fn new(config: &ServerConfig, greeting: &Greeting<'_>) -> Result<Self, HandshakeError> {
        let random = &*config.env.random;
        let ephemeral = x25519::SecretKey::generate(random);
        let key = greeting.post_quantum_key.filter(|_| config.post_quantum);
        Ok(Self {
            shared: ephemeral.agree(&greeting.share)?,
            share: ephemeral.public_key(),
            post_quantum: key
                .map(|key| post_quantum::encapsulate(key, random))
                .transpose()?,
        })
    }

    fn reply(
        self,
        greeting: &Greeting<'_>,
        salt: Option<Salt>,
        transcript: &mut Transcript,
        out: &mut Output,
    ) -> HandshakeStage {
        let (ciphertext, post_quantum) = self.post_quantum.unzip();
        let reply = Reply {
            share: self.share,
            post_quantum: ciphertext.as_deref(),
            accepted: salt.is_some(),
        }
        .encode();
        transcript.add(&reply);
        let stage = HandshakeStage::new(
            greeting.cipher,
            salt,
            &self.shared,
            post_quantum.as_ref(),
            transcript,
        );
        out.send(reply);
        out.handshake_secrets(stage.secrets());
        stage
    }
}

impl ServerConfig {
    /// The current record, unless the client has its keys already.
    fn record_for(&self, greeting: &Greeting<'_>) -> Result<Option<Record>, HandshakeError> {
        let vault = lock(&self.vault);
        if vault.is_closed {
            return Err(HandshakeError::new(
                ErrorKind::Internal,
                "the server is shutting down",
            ));
        }
        let record = vault
            .record
            .as_ref()
            .filter(|(_, key)| key.is_none() || *key != greeting.known_key);
        Ok(record.map(|(record, _)| record.clone()))
    }

    /// A ticket and its expiry, unless tickets are off or this chain of them has run out.
    fn new_ticket(&self, inherited_expiry: Option<Duration>) -> Option<(NewTicket, Duration)> {
        let now = self.env.clock.monotonic();
        let expiry = inherited_expiry.unwrap_or(now.saturating_add(self.ticket_lifetime));
        let lifetime = expiry.saturating_sub(now);
        (self.early_data && lifetime.as_secs() > 0).then(|| {
            (
                NewTicket {
                    id: TicketId(self.env.random_bytes()),
                    lifetime,
                },
                expiry,
            )
        })
    }
}

struct ExpectFinish {
    config: Arc<ServerConfig>,
    key: Secret,
    transcript: Transcript,
    accepted: Option<Accepted>,
    /// Deleted if the handshake ends any other way, so that half-open ones crowd out no tickets.
    ticket: Option<TicketId>,
}

impl Session for ExpectFinish {
    fn receive(
        mut self: Box<Self>,
        message: &[u8],
        out: &mut Output,
    ) -> Result<Step, HandshakeError> {
        let Finish(proof) =
            Finish::decode(message::strip_mac(message, &self.key, &self.transcript)?)?;
        let client = match (self.accepted, proof) {
            (Some(_), Some(_)) => {
                return Err(HandshakeError::new(
                    ErrorKind::Malformed,
                    "the client names itself after its early data",
                ));
            }
            (Some(accepted), None) => accepted.client,
            (None, proof) => proof
                .map(|proof| proof.verify(context::CLIENT_HANDSHAKE, &self.transcript.hash()))
                .transpose()?,
        };
        if let Some(client) = client {
            out.peer(client.into());
        }
        if let Some(ticket) = self.ticket.take() {
            lock(&self.config.vault).tickets.confirm(ticket, client);
        }
        Ok(Step::Finished)
    }
}

impl Drop for ExpectFinish {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            lock(&self.config.vault).tickets.take(ticket);
        }
    }
}

/// The answer has told the client that no ALPN protocol matches, and it should hang up.
struct ExpectClose;

impl Session for ExpectClose {
    fn receive(self: Box<Self>, _: &[u8], _: &mut Output) -> Result<Step, HandshakeError> {
        Err(HandshakeError::new(
            ErrorKind::UnknownAlpn,
            "the server speaks none of the client's ALPN protocols",
        ))
    }
}
