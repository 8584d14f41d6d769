//! All of a node's secret state and its ledger, under one lock.
//!
//! An offer is looked up, spent and entered in the ledger in a single call, so of any number of
//! racing copies exactly one gets the means to open it.

use std::{sync::Arc, time::Duration};

use bloom_kem::{Opening, Verified};
use firstflight_record::{Record, StateDir};
use firstflight_session::{
    Env,
    delivery::{Claim, Ledger, Refusal},
};

use super::{
    key::Key,
    tickets::{Ticket, Tickets},
};
use crate::{
    message::{OfferName, TicketId},
    section::KeyId,
};

/// Enough for 8,700 accepted offers a second. Beyond that the node declines.
const MAX_OFFERS: usize = 1 << 19;

pub(super) struct Vault {
    pub(super) ledger: Ledger,
    /// Oldest first.
    pub(super) keys: Vec<Arc<Key>>,
    pub(super) tickets: Tickets,
    /// The current record, and the keys in it.
    pub(super) record: Option<(Record, Option<KeyId>)>,
    pub(super) is_closed: bool,
    /// Last, so that the keys are dropped before its lock is.
    state: Option<StateDir>,
}

impl Vault {
    /// `state` is locked already, so the ledger is complete from now on.
    pub(super) fn new(state: Option<StateDir>, env: &Env) -> Self {
        Self {
            ledger: Ledger::new(MAX_OFFERS, env.clock.monotonic()),
            keys: Vec::new(),
            tickets: Tickets::new(),
            record: None,
            is_closed: false,
            state,
        }
    }

    pub(super) fn claim_kem(
        &mut self,
        id: KeyId,
        ciphertext: &Verified,
        now: Duration,
    ) -> Result<(Claim, (Arc<Key>, Opening)), Refusal> {
        let name = OfferName::Kem {
            key: id,
            tag: ciphertext.ciphertext().tag(),
        };
        let key = self.keys.iter().find(|key| key.id == id);
        self.ledger.claim(name.id(), now, || {
            key.and_then(|key| Some((key.clone(), key.kem.take(ciphertext)?)))
        })
    }

    pub(super) fn claim_ticket(
        &mut self,
        id: TicketId,
        now: Duration,
    ) -> Result<(Claim, Ticket), Refusal> {
        self.ledger
            .claim(OfferName::Ticket(id).id(), now, || self.tickets.take(id))
    }

    /// Makes an offer unusable without opening it.
    pub(super) fn decline(&mut self, name: OfferName, now: Duration) -> Refusal {
        self.ledger.decline(name.id(), now, || match name {
            OfferName::Kem { key: id, tag } => self
                .keys
                .iter()
                .any(|key| key.id == id && key.kem.puncture(&tag)),
            OfferName::Ticket(id) => self.tickets.take(id).is_some(),
        })
    }

    /// Erases every secret, and hands back the state directory.
    pub(super) fn close(&mut self) -> Option<StateDir> {
        self.is_closed = true;
        self.keys.drain(..).for_each(|key| key.kem.erase());
        self.tickets = Tickets::new();
        self.state.take()
    }
}
