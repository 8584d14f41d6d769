//! Decides when a key is replaced, how large the next one is, and which old ones are erased.
//!
//! A key is judged by its measured fill, since a client that grinds its tags can fill a key faster
//! than a count of punctures would show.

use std::time::Duration;

use bloom_kem::Params;

/// A key this small is ready within a fraction of a second.
const FIRST_CAPACITY: u64 = 1024;
/// The next key is started at this share of the capacity, to be ready before the rest is used.
const REPLACE_AT: f64 = 0.6;
/// The most that capacity grows from one key to the next, for the same reason.
const MAX_GROWTH: u64 = 16;
/// An old key that fails this often is full.
const FULL: f64 = 0.5;
/// The most keys that live at once.
const MAX_KEYS: usize = 8;

/// How a server sizes and replaces its keys.
///
/// By default it starts with a small key and sizes each next one from the rate of first contacts.
#[derive(Clone, Copy, Debug)]
pub struct KeyPolicy {
    /// The parameters of every key, or of the first if the size adapts.
    pub(super) params: Params,
    is_fixed: bool,
    memory: usize,
    pub(super) lifetime: Duration,
}

/// How far a key has been used.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) params: Params,
    pub(super) failure_rate: f64,
    pub(super) age: Duration,
}

impl Usage {
    /// The share of the key's slots that have been erased.
    pub(super) fn fill(&self) -> f64 {
        self.failure_rate
            .powf((self.params.hashes() as f64).recip())
    }

    /// The number of honest punctures that gives the measured fill.
    fn punctures(&self) -> f64 {
        let hashes = self.params.hashes() as f64;
        -(self.params.slots() as f64 / hashes) * (-self.fill()).ln_1p()
    }

    pub(super) fn is_filling(&self) -> bool {
        self.punctures() >= REPLACE_AT * self.params.capacity() as f64
    }
}

/// No key can have the capacity and failure rate that were asked for.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct KeyPolicyError(bloom_kem::Error);

impl Default for KeyPolicy {
    fn default() -> Self {
        Self {
            params: Params::new(FIRST_CAPACITY, 0.01).expect("these parameters are valid"),
            is_fixed: false,
            memory: 32 << 20,
            lifetime: Duration::from_secs(24 * 3600),
        }
    }
}

impl KeyPolicy {
    /// Makes every key for `capacity` first contacts, of which a share of at most `failure_rate` costs
    /// a second round trip. The paper uses 172,800 and 0.001.
    pub fn fixed(capacity: u64, failure_rate: f64) -> Result<Self, KeyPolicyError> {
        Ok(Self {
            params: Params::new(capacity, failure_rate).map_err(KeyPolicyError)?,
            is_fixed: true,
            ..Self::default()
        })
    }

    /// Bounds the memory of all keys together. The default is 32 MiB. The current key and its
    /// successor are kept even if they exceed it.
    #[must_use]
    pub fn with_memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// Sets how long a key and its records last, at least 10 s. A key is replaced at half this age.
    /// The default is 24 hours.
    ///
    /// A first flight that never got a verdict can be decrypted for this long by a thief of the
    /// server's memory. A client whose record is older needs two round trips.
    #[must_use]
    pub fn with_lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = lifetime.max(Duration::from_secs(10));
        self
    }

    /// Whether the first key takes well under a second to make.
    pub fn starts_quickly(&self) -> bool {
        self.params.slots() <= 32_768
    }

    /// The key to make now, if it is time for one.
    pub(super) fn successor(&self, current: Option<&Usage>) -> Option<Params> {
        let Some(current) = current else {
            return Some(self.params);
        };
        let service = self.lifetime / 2;
        if !current.is_filling() && current.age < service {
            return None;
        }
        if self.is_fixed {
            return Some(self.params);
        }
        let rate = current.punctures() / current.age.as_secs_f64().max(0.001);
        // Twice the need, so that a steady rate replaces keys on age and not on fill.
        let wanted = (2.0 * rate * service.as_secs_f64() / REPLACE_AT) as u64;
        let affordable = (self.memory / 3) as u64 / self.bytes_per_contact();
        let capacity = wanted
            .min(current.params.capacity() * MAX_GROWTH)
            .min(affordable)
            .max(FIRST_CAPACITY);
        Some(Params::new(capacity, self.params.failure_rate()).unwrap_or(current.params))
    }

    fn bytes_per_contact(&self) -> u64 {
        (self.params.secret_key_bytes() as u64).div_ceil(self.params.capacity())
    }

    /// Which of `keys`, oldest first, to keep while `next` is being made.
    pub(super) fn survivors(&self, keys: &[Usage], next: Option<Params>) -> Vec<bool> {
        let mut memory = next.map_or(0, |next| next.secret_key_bytes());
        let mut count = usize::from(next.is_some());
        let mut keep = vec![false; keys.len()];
        for (index, key) in keys.iter().enumerate().rev() {
            let is_current = index + 1 == keys.len();
            let fits = count < MAX_KEYS
                && (count < 2 || memory + key.params.secret_key_bytes() <= self.memory);
            if key.age < self.lifetime && (is_current || (fits && key.failure_rate < FULL)) {
                keep[index] = true;
                memory += key.params.secret_key_bytes();
                count += 1;
            }
        }
        keep
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn usage(capacity: u64, punctures: u64, age: Duration) -> Usage {
        let params = Params::new(capacity, 0.01).unwrap();
        let hashes = params.hashes() as f64;
        let fill = 1.0 - (-(punctures as f64) * hashes / params.slots() as f64).exp();
        Usage {
            params,
            failure_rate: fill.powf(hashes),
            age,
        }
    }

    fn next_capacity(current: Usage) -> Option<u64> {
        KeyPolicy::default()
            .successor(Some(&current))
            .map(|params| params.capacity())
    }

    #[test]
    fn a_key_is_replaced_on_fill_or_on_age() {
        assert_eq!(next_capacity(usage(1024, 600, HOUR)), None);
        assert_eq!(next_capacity(usage(1024, 630, HOUR)), Some(16 * 1024));
        assert_eq!(next_capacity(usage(16_384, 10, 12 * HOUR)), Some(1024));
    }

    #[test]
    fn the_size_follows_the_rate_within_the_budget() {
        assert!((9_900..10_100).contains(&next_capacity(usage(16_384, 3000, 12 * HOUR)).unwrap()));
        let flooded = Usage {
            failure_rate: 1.0,
            ..usage(16_384, 0, Duration::ZERO)
        };
        let next = KeyPolicy::default().successor(Some(&flooded)).unwrap();
        assert!((10 << 20..=(32 << 20) / 3).contains(&next.secret_key_bytes()));
    }

    #[test]
    fn old_keys_go_when_expired_full_or_over_budget() {
        let policy = KeyPolicy::default();
        let keys = [
            usage(1024, 0, 24 * HOUR),
            usage(1024, 0, HOUR),
            usage(1024, 9000, HOUR),
            usage(1024, 9000, HOUR),
        ];
        assert_eq!(policy.survivors(&keys, None), [false, true, false, true]);
        let large = usage(20_000, 0, HOUR);
        assert_eq!(
            policy.survivors(&[large; 3], Some(large.params)),
            [false, true, true]
        );
        assert_eq!(
            policy
                .survivors(&[keys[1]; 9], None)
                .iter()
                .filter(|&&kept| kept)
                .count(),
            MAX_KEYS
        );
    }
}
