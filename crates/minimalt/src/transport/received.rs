//! Which packets have arrived, and when to say so.
//!
//! No sequence number is accepted twice. One too old to remember counts as a duplicate.

use std::time::{Duration, Instant};

use super::{MAX_ACK_DELAY, body, ranges::Ranges, wrapping::expand};

/// How many runs of sequence numbers are remembered and reported.
const MAX_RUNS: usize = 32;
/// How far behind the newest packet another may be. It keeps 32-bit stream offsets unambiguous.
const MAX_REORDERING: u64 = u16::MAX as u64 - 1;
/// Far above any real count. A peer that leaps ahead with each packet stops here, short of overflow.
const MAX_NUMBER: u64 = 1 << 62;

#[derive(Debug, Default)]
pub(super) struct Received {
    numbers: Ranges,
    /// Everything below this is refused.
    floor: u64,
    newest_at: Option<Instant>,
    /// When the oldest packet that is owed an acknowledgment must get it.
    deadline: Option<Instant>,
    urgent: bool,
}

impl Received {
    /// The whole sequence number, if it has not been seen.
    pub(super) fn check(&self, wire: u32) -> Option<u64> {
        let Some(newest) = self.newest() else {
            return Some((1 << 32) + u64::from(wire));
        };
        let number = expand(wire, newest);
        let fresh = number > newest || (number >= self.floor && !self.numbers.contains(number));
        (fresh && number < MAX_NUMBER).then_some(number)
    }

    pub(super) fn newest(&self) -> Option<u64> {
        self.numbers.last().map(|run| run.end - 1)
    }

    pub(super) fn insert(&mut self, now: Instant, number: u64, elicits_ack: bool) {
        let newest = self.newest();
        if newest < Some(number) {
            self.newest_at = Some(now);
            self.floor = self.floor.max(number - MAX_REORDERING);
        }
        self.numbers.insert(number..number + 1);
        if self.numbers.len() > MAX_RUNS {
            let forgotten = self.numbers.pop_first();
            self.floor = self.floor.max(forgotten.map_or(0, |run| run.end));
        }
        if elicits_ack {
            let out_of_order = newest.is_some_and(|newest| number != newest + 1);
            self.urgent |= out_of_order || self.deadline.is_some();
            self.deadline.get_or_insert(now + MAX_ACK_DELAY);
        }
    }

    pub(super) fn is_owed(&self) -> bool {
        self.deadline.is_some()
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.urgent
    }

    pub(super) fn hurry(&mut self) {
        self.urgent = self.is_owed();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.urgent)
    }

    /// Writes an acknowledgment in at most `room` bytes, and returns the number that heads it.
    pub(super) fn write(&mut self, now: Instant, room: usize, out: &mut Vec<u8>) -> Option<u32> {
        let newest = self.newest()?;
        let oldest = newest - MAX_REORDERING;
        let delay = self.newest_at.map_or(Duration::ZERO, |at| now - at);
        let runs = self.numbers.iter().rev().take_while(|run| run.end > oldest);
        body::write_ack(
            delay,
            runs.map(|run| run.start.max(oldest)..run.end),
            room,
            out,
        )?;
        self.deadline = None;
        self.urgent = false;
        Some(newest as u32)
    }

    /// Forgets all but the newest run. Whatever the gaps held has been sent again long since.
    pub(super) fn shrink(&mut self) {
        while self.numbers.len() > 1 {
            let forgotten = self.numbers.pop_first();
            self.floor = self.floor.max(forgotten.map_or(0, |run| run.end));
        }
        self.numbers.shrink();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_cannot_be_driven_to_overflow() {
        let (mut received, newest) = (Received::default(), MAX_NUMBER - 2);
        received.insert(Instant::now(), newest, false);
        assert_eq!(received.check(newest as u32 + 1), Some(newest + 1));
        assert_eq!(received.check(1 << 30), None);
    }
}
