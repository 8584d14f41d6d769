//! The rules that keep early data at most once, whatever the network and the nodes do.
//!
//! Spending a key stops a replayed packet. It does not stop this: the server runs a request, the
//! reply is lost, a later copy of the first flight is turned down, and the client sends the request
//! again. So a node keeps a [`Ledger`] of the offers that it accepted, its [`Verdict`] says how far
//! back that ledger is complete, and a client resends only when [`SentOffer::judge`] allows it.
//! No clocks need to agree.
//!
//! A handshake that uses these rules must authenticate the verdict, the answering [`Node`] and the
//! offer that the verdict is about, freshly for each connection.

mod ledger;
mod verdict;

pub use ledger::{Claim, Ledger, OfferId};
pub use verdict::{Doubt, Fate, Horizon, Node, NodeId, Refusal, SentOffer, Verdict};
