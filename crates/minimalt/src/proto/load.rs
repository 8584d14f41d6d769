//! Decides whether a server poses puzzles, and how hard.
//!
//! Puzzles start as soon as public-key work passes its budget. They get harder only while solved
//! ones keep it there, so a flood that solves nothing costs real clients little.

use std::time::{Duration, Instant};

use crate::tunnel::MAX_PUZZLE_BITS;

const PERIOD: Duration = Duration::from_millis(100);
const MIN_BITS: u8 = 8;

#[derive(Debug)]
pub(crate) struct Load {
    /// The work allowed in a period.
    budget: u32,
    period_start: Instant,
    /// The work that has been asked for in this period, and the part of it that was done.
    demand: u32,
    work: u32,
    bits: Option<u8>,
}

impl Load {
    pub(super) fn new(now: Instant, per_second: u32) -> Self {
        Self {
            budget: per_second.div_ceil(10),
            period_start: now,
            demand: 0,
            work: 0,
            bits: None,
        }
    }

    /// Counts a request for work, and returns the difficulty that it must meet, if any.
    pub(crate) fn on_demand(&mut self, now: Instant, strained: bool) -> Option<u8> {
        self.difficulty(now);
        self.demand = self.demand.saturating_add(1);
        if strained || self.work >= self.budget {
            self.bits.get_or_insert(MIN_BITS);
        }
        self.bits
    }

    pub(crate) fn on_work(&mut self) {
        self.work = self.work.saturating_add(1);
    }

    pub(crate) fn difficulty(&mut self, now: Instant) -> Option<u8> {
        let periods = (now - self.period_start).as_millis() / PERIOD.as_millis();
        for _ in 0..periods.min(MAX_PUZZLE_BITS.into()) {
            self.bits = match self.bits {
                Some(bits) if self.work > self.budget => Some(MAX_PUZZLE_BITS.min(bits + 1)),
                Some(bits) if bits > MIN_BITS && self.work <= self.budget / 2 => Some(bits - 1),
                Some(MIN_BITS) if self.demand <= self.budget / 2 => None,
                unchanged => unchanged,
            };
            (self.demand, self.work, self.period_start) = (0, 0, now);
        }
        self.bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn difficulty_follows_the_work_that_is_paid_for() {
        let mut now = Instant::now();
        let mut load = Load::new(now, 100);
        let mut period = |demand: u32, solved: u32| {
            for n in 0..demand {
                if load.on_demand(now, false).is_none() || n < solved {
                    load.on_work();
                }
            }
            now += PERIOD;
            load.difficulty(now)
        };
        assert_eq!(period(10, 0), None);
        assert_eq!([period(1000, 0), period(1000, 0)], [Some(8); 2]);
        assert_eq!(
            [period(1000, 50), period(1000, 25), period(1000, 8)],
            [Some(9), Some(10), Some(10)]
        );
        assert_eq!(
            [period(1, 1), period(1, 1), period(1, 1)],
            [Some(9), Some(8), None]
        );
    }
}
