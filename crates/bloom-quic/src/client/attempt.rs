//! One connection's handshake as its caller sees it: what it offered, and what became of that.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use firstflight_session::{
    ClientHandshake, ErrorKind, HandshakeError, Output, Session, Version,
    delivery::{Fate, SentOffer},
    x25519,
};

use super::{ClientConfig, offer::Offer, states::ExpectReply};
use crate::{
    VERSION, lock,
    message::{Greeting, OfferName},
    post_quantum, schedule,
};

/// A server may send an unproven address three times what it received, of which the handshake
/// takes about this much: QUIC pads the datagram that holds it.
const HANDSHAKE_BYTES: usize = 1400;
/// Past this, the congestion window bounds the first reply.
const MAX_PADDING: usize = 3600;

/// An offer of early data that has been made.
#[derive(Clone, Copy, Debug)]
pub struct Offered {
    pub(super) name: OfferName,
    pub(super) sent: SentOffer,
}

/// The handshake of exactly one connection. [`ClientConfig::attempt`] makes it.
#[derive(Debug)]
pub struct Attempt {
    pub(super) config: Arc<ClientConfig>,
    pub(super) withdrawal: Option<Offered>,
    pub(super) is_idempotent: bool,
    may_offer: bool,
    padding: usize,
    started: AtomicBool,
    offered: OnceLock<Offered>,
    pub(super) fate: OnceLock<Fate>,
}

impl Attempt {
    pub(super) fn new(config: Arc<ClientConfig>) -> Self {
        Self {
            config,
            withdrawal: None,
            is_idempotent: false,
            may_offer: true,
            padding: 0,
            started: AtomicBool::new(false),
            offered: OnceLock::new(),
            fate: OnceLock::new(),
        }
    }

    /// Makes no offer, and asks the server for the fate of `offer`, which went to an address that
    /// has not answered.
    #[must_use]
    pub fn withdrawing(mut self, offer: Offered) -> Self {
        self.withdrawal = Some(offer);
        self.without_offer()
    }

    /// Makes no offer, and so spends no ticket and no pairing.
    #[must_use]
    pub fn without_offer(mut self) -> Self {
        self.may_offer = false;
        self
    }

    /// Keeps the connection even if the early data may have been delivered, so that it can be sent
    /// again. Only for data that is harmless to deliver twice.
    #[must_use]
    pub fn idempotent(mut self) -> Self {
        self.is_idempotent = true;
        self
    }

    /// Pads an offer so that a reply of `bytes`, up to about 9 kB, comes in the first round trip.
    #[must_use]
    pub fn expecting_reply_of(mut self, bytes: usize) -> Self {
        self.padding = (bytes.saturating_add(HANDSHAKE_BYTES) / 3).min(MAX_PADDING);
        self
    }

    /// The offer that `connect` made, if it made one.
    pub fn offered(&self) -> Option<Offered> {
        self.offered.get().copied()
    }

    /// The fate of the offer that was made or withdrawn, once the server's authenticated verdict is
    /// in. If the connection fails without one, the early data may have been delivered.
    pub fn fate(&self) -> Option<Fate> {
        self.fate.get().copied()
    }
}

impl ClientHandshake for Attempt {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        _: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        if self.started.swap(true, Ordering::Relaxed) {
            return Err(HandshakeError::new(
                ErrorKind::Internal,
                "an attempt serves one connection",
            ));
        }
        let config = &self.config;
        let ephemeral = x25519::SecretKey::generate(&*config.env.random);
        let post_quantum = config
            .post_quantum
            .then(|| post_quantum::SecretKey::generate(&*config.env.random));
        let post_quantum_key = post_quantum
            .as_ref()
            .map(post_quantum::SecretKey::public_key);
        let mut greeting = Greeting {
            cipher: config.cipher,
            share: ephemeral.public_key(),
            post_quantum_key: post_quantum_key.as_deref(),
            parameters,
            alpns: config.alpns.iter().map(Vec::as_slice).collect(),
            known_key: config
                .usable_keys(&lock(&config.memory))
                .map(|keys| keys.id),
            // QUIC pads the first datagram anyway, and a request may need the room.
            padding: if self.padding > 1200 { self.padding } else { 0 },
        };

        let offer = match self.may_offer {
            true => Offer::make(config, &greeting, &ephemeral)?,
            false => None,
        };
        let (hello, transcript, salt) = match offer {
            Some(offer) => {
                let sent = SentOffer::new(offer.node, config.env.clock.monotonic());
                self.offered.get_or_init(|| Offered {
                    name: offer.name,
                    sent,
                });
                let transcript = schedule::transcript(&offer.hello);
                let (early, salt) = offer.secret.split(&transcript);
                out.offer_early(config.cipher, early, offer.limits);
                (offer.hello, transcript, Some(salt))
            }
            None => {
                greeting.padding = 0;
                let hello = greeting.without_offer(self.withdrawal.map(|offer| offer.name));
                let transcript = schedule::transcript(&hello);
                (hello, transcript, None)
            }
        };
        out.send(hello);
        Ok(Box::new(ExpectReply {
            attempt: self.clone(),
            ephemeral,
            post_quantum,
            salt,
            transcript,
        }))
    }
}
