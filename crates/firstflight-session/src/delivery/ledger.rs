//! A node's memory of the offers that it is opening or has accepted.
//!
//! Each method spends the offer's key or ticket through a closure, so that the lookup, the spending
//! and the entry happen under the one lock that guards the ledger.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use super::{Horizon, Refusal};
use crate::kdf;

/// Names an offer. Every copy of an offer, and its withdrawal, must give the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OfferId([u8; 16]);

impl OfferId {
    /// The id of the offer that `parts` identify.
    pub fn of(parts: &[&[u8]]) -> Self {
        let hash = kdf::hash("firstflight offer id", parts);
        Self(std::array::from_fn(|i| hash[i]))
    }
}

/// The sole right to accept an offer. Dropping it leaves the offer in the ledger as accepted.
#[derive(Debug)]
pub struct Claim(OfferId);

/// The offers of the last [`Ledger::RETENTION`]. None is forgotten sooner: a full ledger declines.
///
/// Every `now` is [`Clock::monotonic`](crate::Clock), read while the ledger's lock is held.
#[derive(Clone, Debug)]
pub struct Ledger {
    offers: HashSet<OfferId>,
    by_age: VecDeque<(Duration, OfferId)>,
    capacity: usize,
    born: Duration,
}

impl Ledger {
    /// How long an offer is remembered.
    pub const RETENTION: Duration = Duration::from_secs(60);

    /// A ledger for at most `capacity` offers, about 60 bytes each.
    ///
    /// No earlier process of this node may be able to accept an offer after `now`, so take the
    /// state directory's lock first.
    pub fn new(capacity: usize, now: Duration) -> Self {
        Self {
            offers: HashSet::new(),
            by_age: VecDeque::new(),
            capacity,
            born: now,
        }
    }

    /// Takes an offer for opening. `spend` makes the offer unusable for ever, and returns what
    /// opens it only if it was usable until then.
    pub fn claim<T>(
        &mut self,
        offer: OfferId,
        now: Duration,
        spend: impl FnOnce() -> Option<T>,
    ) -> Result<(Claim, T), Refusal> {
        let key = self.spend(offer, now, spend)?;
        if self.by_age.len() >= self.capacity {
            return Err(Refusal::Declined(Horizon::Unlimited));
        }
        self.offers.insert(offer);
        self.by_age.push_back((now, offer));
        Ok((Claim(offer), key))
    }

    /// Turns down an offer that was claimed and then not accepted.
    pub fn release(&mut self, claim: Claim) -> Refusal {
        self.offers.remove(&claim.0);
        Refusal::Declined(Horizon::Unlimited)
    }

    /// Turns down an offer unopened, or answers its withdrawal. `spend` makes the offer unusable
    /// for ever, and returns whether it was usable until then.
    pub fn decline(
        &mut self,
        offer: OfferId,
        now: Duration,
        spend: impl FnOnce() -> bool,
    ) -> Refusal {
        match self.spend(offer, now, || spend().then_some(())) {
            Ok(()) => Refusal::Declined(Horizon::Unlimited),
            Err(refusal) => refusal,
        }
    }

    /// Forgets the offers that are older than [`Self::RETENTION`], and gives back their memory.
    pub fn expire(&mut self, now: Duration) {
        while let Some(&(at, offer)) = self.by_age.front()
            && now.saturating_sub(at) > Self::RETENTION
        {
            self.offers.remove(&offer);
            self.by_age.pop_front();
        }
        if self.by_age.capacity() > 1024 && self.by_age.len() < self.by_age.capacity() / 8 {
            self.by_age.shrink_to_fit();
            self.offers.shrink_to_fit();
        }
    }

    fn spend<T>(
        &mut self,
        offer: OfferId,
        now: Duration,
        spend: impl FnOnce() -> Option<T>,
    ) -> Result<T, Refusal> {
        self.expire(now);
        if self.offers.contains(&offer) {
            return Err(Refusal::Seen);
        }
        let horizon = now.saturating_sub(self.born).min(Self::RETENTION);
        spend().ok_or(Refusal::Declined(Horizon::Within(horizon)))
    }
}
