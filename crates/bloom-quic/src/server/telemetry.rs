//! The server's counters and gauges. Nothing from a peer becomes a label.

use firstflight_session::delivery::{Refusal, Verdict};
use metrics::{counter, gauge};

use super::policy::Usage;
use crate::message::Intent;

/// The `kind` label of an offer.
pub(super) fn kind(intent: &Intent<'_>) -> &'static str {
    match intent {
        Intent::Nothing => "none",
        Intent::Kem(_) => "first_contact",
        Intent::Ticket(..) => "ticket",
        Intent::Withdrawal(_) => "withdrawal",
    }
}

pub(super) fn judged(kind: &'static str, verdict: Option<Verdict>) {
    let verdict = match verdict {
        None => return,
        Some(Verdict::Accepted) => "accepted",
        Some(Verdict::Refused(Refusal::Declined(_))) => "declined",
        Some(Verdict::Refused(Refusal::Seen)) => "seen",
    };
    counter!("firstflight_offers_total", "kind" => kind, "verdict" => verdict).increment(1);
}

pub(super) fn sent_retry() {
    counter!("firstflight_retries_total", "reason" => "first_contacts").increment(1);
}

/// A handshake of any kind failed on its first packet.
pub(super) fn unusable(error: &quinn::ConnectionError) {
    // `Debug` escapes whatever the peer had a hand in.
    tracing::debug!(?error, "a first packet was unusable");
    counter!("firstflight_refusals_total", "reason" => "unusable_hello").increment(1);
}

pub(super) fn pool_depth(depth: usize) {
    gauge!("firstflight_pool_depth").set(depth as f64);
}

/// Reports the live keys, oldest first.
pub(super) fn keys(usages: &[Usage]) {
    gauge!("firstflight_keys").set(usages.len() as f64);
    if let Some(newest) = usages.last() {
        gauge!("firstflight_key_age_seconds").set(newest.age);
        gauge!("firstflight_filter_fill_ratio").set(newest.fill());
    }
}
