//! Seeded choices.

use std::time::Duration;

use firstflight::session::Random;
use firstflight_testkit::SeededRandom;

pub(crate) struct Dice(SeededRandom);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(SeededRandom::new(seed))
    }

    /// The seed of another generator.
    pub(crate) fn seed(&self) -> u64 {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }

    pub(crate) fn below(&self, bound: usize) -> usize {
        (self.seed() % bound as u64) as usize
    }

    pub(crate) fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub(crate) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A number up to one of `scales`, so that small and large ones are both common.
    pub(crate) fn up_to(&self, scales: &[usize]) -> usize {
        self.below(self.pick(scales) + 1)
    }

    pub(crate) fn millis(&self, scales: &[usize]) -> Duration {
        Duration::from_millis(self.up_to(scales) as u64)
    }
}
