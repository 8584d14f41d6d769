//! Single-use tickets. Each exists only here, and is deleted when it is shown.

use std::time::Duration;

use firstflight_record::Id;
use firstflight_session::{Secret, Table};

use crate::message::TicketId;

/// About 250 bytes each. The oldest make room, and cost their clients one round trip.
const MAX_TICKETS: usize = 32_768;

#[derive(Clone)]
pub(super) struct Ticket {
    pub(super) secret: Secret,
    /// On the monotonic clock.
    pub(super) expiry: Duration,
    pub(super) holder: Holder,
}

#[derive(Clone, Copy)]
pub(super) enum Holder {
    /// The handshake that issued the ticket is not complete, so nobody knows whose it is.
    Unconfirmed,
    Confirmed(Option<Id>),
}

#[derive(Clone)]
pub(super) struct Tickets(Table<TicketId, Ticket>);

impl Tickets {
    pub(super) fn new() -> Self {
        Self(Table::new(MAX_TICKETS))
    }

    pub(super) fn issue(&mut self, id: TicketId, secret: Secret, expiry: Duration) {
        self.0.insert(
            id,
            Ticket {
                secret,
                expiry,
                holder: Holder::Unconfirmed,
            },
        );
    }

    pub(super) fn confirm(&mut self, id: TicketId, client: Option<Id>) {
        if let Some(ticket) = self.0.get_mut(&id) {
            ticket.holder = Holder::Confirmed(client);
        }
    }

    pub(super) fn take(&mut self, id: TicketId) -> Option<Ticket> {
        self.0.remove(&id)
    }

    /// Erases tickets from the oldest on, for as long as they have expired.
    pub(super) fn expire(&mut self, now: Duration) {
        while self
            .0
            .pop_oldest_if(|ticket| ticket.expiry <= now)
            .is_some()
        {}
    }
}
