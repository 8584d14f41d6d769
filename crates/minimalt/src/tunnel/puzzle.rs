//! Client puzzles. A server can pose one and check its solution without remembering either.
//!
//! The answer r is a MAC of the context, the time and the difficulty. The client gets r with its
//! last w bits cleared, and a hash of r.

use std::time::{Duration, Instant};

use firstflight_session::{
    Env, Secret,
    codec::{DecodeError, Put, Reader},
};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

pub(crate) const MAX_PUZZLE_BITS: u8 = 24;

/// The paper's q, H(r), w and n′.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Puzzle {
    /// A solution whose answer lacks its last bits.
    partial: Solution,
    digest: [u8; 32],
}

/// The paper's r and n′, with the w that r covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Solution {
    pub(crate) answer: [u8; 16],
    pub(crate) bits: u8,
    stamp: u64,
}

impl Solution {
    pub(crate) const LEN: usize = 25;

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put(&self.answer);
        out.put_u8(self.bits);
        out.put_u64(self.stamp);
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            answer: reader.array("puzzle answer")?,
            bits: reader.u8("puzzle difficulty")?,
            stamp: reader.u64("puzzle time")?,
        })
    }
}

impl Puzzle {
    pub(crate) fn bits(&self) -> u8 {
        self.partial.bits
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.partial.encode(out);
        out.put(&self.digest);
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            partial: Solution::decode(reader)?,
            digest: reader.array("puzzle hash")?,
        })
    }

    /// Searches for the missing bits. A forged puzzle may have no solution.
    pub(crate) fn solve(&self) -> Option<Solution> {
        let known = u128::from_be_bytes(self.partial.answer);
        let mut candidates =
            (0..1u32 << self.bits().min(MAX_PUZZLE_BITS)).map(|low| known | u128::from(low));
        let answer = candidates.find(|answer| digest(answer.to_be_bytes()) == self.digest)?;
        Some(Solution {
            answer: answer.to_be_bytes(),
            ..self.partial
        })
    }
}

fn digest(answer: [u8; 16]) -> [u8; 32] {
    Sha256::digest(answer).into()
}

/// A server's puzzle key.
#[derive(Debug)]
pub(crate) struct Puzzler {
    key: Secret,
    epoch: Instant,
    /// Keeps the time in a puzzle from telling how long the server has run.
    offset: u64,
}

impl Puzzler {
    pub(crate) fn new(now: Instant, env: &Env) -> Self {
        Self {
            key: Secret::random(&*env.random),
            epoch: now,
            offset: u64::from_be_bytes(env.random_bytes()),
        }
    }

    pub(crate) fn pose(&self, now: Instant, bits: u8, context: &[u8]) -> Puzzle {
        let stamp = self.stamp(now);
        let answer = self.answer(bits, stamp, context);
        Puzzle {
            partial: Solution {
                answer: (u128::from_be_bytes(answer) >> bits << bits).to_be_bytes(),
                bits,
                stamp,
            },
            digest: digest(answer),
        }
    }

    /// Whether this solves a puzzle that was posed for `context` no more than `max_age` ago.
    pub(crate) fn verify(
        &self,
        now: Instant,
        solution: &Solution,
        max_age: Duration,
        context: &[u8],
    ) -> bool {
        let age = Duration::from_nanos(self.stamp(now).wrapping_sub(solution.stamp));
        age <= max_age
            && self
                .answer(solution.bits, solution.stamp, context)
                .ct_eq(&solution.answer)
                .into()
    }

    fn stamp(&self, now: Instant) -> u64 {
        self.offset
            .wrapping_add((now - self.epoch).as_nanos() as u64)
    }

    fn answer(&self, bits: u8, stamp: u64, context: &[u8]) -> [u8; 16] {
        let mac = self
            .key
            .mac(&[&[bits][..], &stamp.to_be_bytes(), context].concat());
        std::array::from_fn(|i| mac[i])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_solution_holds_for_one_context_difficulty_and_time() {
        let (now, second) = (Instant::now(), Duration::from_secs(1));
        let puzzler = Puzzler::new(now, &firstflight_testkit::env(1));
        let puzzle = puzzler.pose(now, 10, b"here");
        let solution = puzzle.solve().unwrap();
        assert!(puzzler.verify(now + second, &solution, second, b"here"));

        assert!(!puzzler.verify(now + 2 * second, &solution, second, b"here"));
        assert!(!puzzler.verify(now, &solution, second, b"there"));
        assert!(!puzzler.verify(now, &puzzle.partial, second, b"here"));
        assert!(!puzzler.verify(
            now,
            &Solution {
                bits: 20,
                ..solution
            },
            second,
            b"here"
        ));
    }
}
