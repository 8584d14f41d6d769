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

    /// Erases the expired tickets. A successor keeps its expiry, so they need not be the oldest.
    pub(super) fn expire(&mut self, now: Duration) {
        self.0.retain(|ticket| now < ticket.expiry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: usize) -> TicketId {
        TicketId((number as u128).to_be_bytes())
    }

    #[test]
    fn an_expired_ticket_is_erased_though_an_older_one_lives() {
        let mut tickets = Tickets::new();
        for (number, seconds) in [(0, 9), (1, 5)] {
            tickets.issue(
                id(number),
                Secret::new([0; 32]),
                Duration::from_secs(seconds),
            );
        }
        tickets.expire(Duration::from_secs(5));
        assert_eq!([0, 1].map(|n| tickets.take(id(n)).is_some()), [true, false]);
    }

    #[test]
    fn past_the_limit_the_oldest_ticket_goes() {
        let mut tickets = Tickets::new();
        for number in 0..=MAX_TICKETS {
            tickets.issue(id(number), Secret::new([0; 32]), Duration::MAX);
        }
        assert_eq!([0, 1].map(|n| tickets.take(id(n)).is_some()), [false, true]);
    }
}
