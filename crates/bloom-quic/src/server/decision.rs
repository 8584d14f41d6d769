//! Gives an offer its verdict. Whatever the verdict, the offer can never be opened again.

use std::{sync::Arc, time::Duration};

use bloom_kem::Opening;
use firstflight_record::Id;
use firstflight_session::{
    delivery::{Claim, Refusal},
    x25519,
};

use super::{ServerConfig, key::Key, tickets::Holder};
use crate::{
    lock,
    message::{Greeting, KemOffer, OfferName, Sealed, SealedPart, TicketId, context},
    schedule::{Binding, EarlySecret},
};

pub(super) type Decision = Result<Opened, Refusal>;

/// An offer that opened.
pub(super) struct Opened {
    pub(super) reservation: Reservation,
    pub(super) secret: EarlySecret,
    pub(super) client: Option<Id>,
    /// The expiry of the ticket that was spent, which its successor keeps.
    pub(super) ticket_expiry: Option<Duration>,
}

/// An entry in the ledger. Unless it is kept, it is taken out again, so that the client can resend.
pub(super) struct Reservation {
    config: Arc<ServerConfig>,
    claim: Option<Claim>,
}

impl Reservation {
    fn new(config: &Arc<ServerConfig>, claim: Claim) -> Self {
        Self {
            config: config.clone(),
            claim: Some(claim),
        }
    }

    /// The early data is about to reach the application.
    pub(super) fn keep(mut self) {
        self.claim = None;
    }

    pub(super) fn decline(mut self) -> Refusal {
        self.release()
            .expect("a reservation holds its claim until it is consumed")
    }

    fn release(&mut self) -> Option<Refusal> {
        self.claim
            .take()
            .map(|claim| lock(&self.config.vault).ledger.release(claim))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

/// How many threads one decapsulation uses.
#[derive(Clone, Copy)]
pub(super) enum Threads {
    One,
    /// Sooner done, and more work in all. For an idle pool.
    Two,
}

impl ServerConfig {
    pub(super) fn decline(&self, name: OfferName) -> Refusal {
        let refusal = lock(&self.vault).decline(name, self.env.clock.monotonic());
        self.check_fill();
        refusal
    }

    /// Takes about two pairings.
    pub(super) fn open_kem(
        self: &Arc<Self>,
        greeting: &Greeting<'_>,
        offer: &KemOffer<'_>,
        threads: Threads,
    ) -> Decision {
        let Ok(ciphertext) = offer.ciphertext.verify(offer.associated) else {
            return Err(self.decline(offer.name()));
        };
        let (claim, (key, opening)) =
            lock(&self.vault).claim_kem(offer.key, &ciphertext, self.env.clock.monotonic())?;
        let reservation = Reservation::new(self, claim);
        self.check_fill();

        let binding = self.binding(&offer.sealed);
        let opened = self
            .decapsulate(&key, opening, &greeting.share, offer, &binding, threads)
            .and_then(|secret| {
                let proof = self.unseal(greeting, &offer.sealed, &secret)?.client;
                let client = proof
                    .map(|proof| proof.verify(context::CLIENT_OFFER, &binding.0))
                    .transpose()
                    .ok()?;
                Some((secret, client))
            });
        match opened {
            Some((secret, client)) => Ok(Opened {
                reservation,
                secret,
                client,
                ticket_expiry: None,
            }),
            None => Err(reservation.decline()),
        }
    }

    pub(super) fn open_ticket(
        self: &Arc<Self>,
        greeting: &Greeting<'_>,
        id: TicketId,
        sealed: &SealedPart<'_>,
    ) -> Decision {
        let (claim, ticket) = lock(&self.vault).claim_ticket(id, self.env.clock.monotonic())?;
        let reservation = Reservation::new(self, claim);
        let secret = EarlySecret::from_ticket(&self.binding(sealed), &ticket.secret);
        match (ticket.holder, self.unseal(greeting, sealed, &secret)) {
            (Holder::Confirmed(client), Some(Sealed { client: None, .. }))
                if self.env.clock.monotonic() < ticket.expiry =>
            {
                Ok(Opened {
                    reservation,
                    secret,
                    client,
                    ticket_expiry: Some(ticket.expiry),
                })
            }
            _ => Err(reservation.decline()),
        }
    }

    fn binding(&self, sealed: &SealedPart<'_>) -> Binding {
        Binding::new(self.credential.id(), self.node, sealed.preceding)
    }

    fn decapsulate(
        &self,
        key: &Key,
        opening: Opening,
        share: &x25519::PublicKey,
        offer: &KemOffer<'_>,
        binding: &Binding,
        threads: Threads,
    ) -> Option<EarlySecret> {
        let semi_static = key.semi_static().agree(share).ok()?;
        let post_quantum = match offer.post_quantum {
            Some(ciphertext) => Some(key.post_quantum()?.decapsulate(ciphertext).ok()?),
            None => None,
        };
        let kem = match threads {
            Threads::One => opening.open(&mut self.env.rng()),
            Threads::Two => opening.open_split(&mut self.env.rng()),
        };
        Some(EarlySecret::from_kem(
            binding,
            &kem.ok()?,
            &semi_static,
            post_quantum.as_ref(),
        ))
    }

    /// The sealed part, if it opens and its time is within the window.
    fn unseal(
        &self,
        greeting: &Greeting<'_>,
        sealed: &SealedPart<'_>,
        secret: &EarlySecret,
    ) -> Option<Sealed> {
        let sealed = sealed.open(&secret.sealing_key(greeting.cipher))?;
        let skew = sealed
            .time
            .since_epoch()
            .abs_diff(self.env.clock.wall().since_epoch());
        (skew <= self.time_window).then_some(sealed)
    }
}
