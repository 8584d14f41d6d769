//! The Diffie-Hellman ratchet, which heals a connection after its keys leak.

use std::time::Duration;

/// When a connection's ratchet takes a step by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RatchetPolicy {
    /// The longest time between steps, while packets flow.
    pub interval: Duration,
    /// The most packets between steps.
    pub packets: u64,
}

impl Default for RatchetPolicy {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(120),
            packets: 1 << 20,
        }
    }
}
