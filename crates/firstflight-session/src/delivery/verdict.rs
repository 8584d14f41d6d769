//! What a node says about an offer of early data, and what the client may conclude from it.

use std::time::Duration;

use crate::{
    Random,
    codec::{DecodeError, Put, Reader},
};

/// Names one line of server processes, of which at most one runs at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub [u8; 16]);

impl NodeId {
    /// A new node's id.
    pub fn generate(random: &dyn Random) -> Self {
        let mut id = [0; 16];
        random.fill(&mut id);
        Self(id)
    }
}

/// A node as a client knows it. The key keeps one node of a fleet from speaking for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// The node's id.
    pub id: NodeId,
    /// The Ed25519 key that signs its records and handshakes.
    pub signing_key: [u8; 32],
}

/// How far back a node is sure that it did not accept an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Horizon {
    /// It did not in this much time before its answer.
    Within(Duration),
    /// It never did: the offer's key or ticket was still unspent.
    Unlimited,
}

/// A verdict other than acceptance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    /// The node has accepted another copy of the offer, or is opening one.
    Seen,
    /// The node will never accept the offer.
    Declined(Horizon),
}

/// A node's answer to an offer, or to its withdrawal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// The early data goes to the application on this connection.
    Accepted,
    /// It does not.
    Refused(Refusal),
}

impl Verdict {
    /// Appends 0 for accepted, 1 for seen, 2 for an unlimited horizon, or 3 and a varint of
    /// microseconds, rounded down.
    pub fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Accepted => out.put_u8(0),
            Self::Refused(Refusal::Seen) => out.put_u8(1),
            Self::Refused(Refusal::Declined(Horizon::Unlimited)) => out.put_u8(2),
            Self::Refused(Refusal::Declined(Horizon::Within(horizon))) => {
                out.put_u8(3);
                out.put_varint(horizon.as_micros().try_into().unwrap_or(u64::MAX));
            }
        }
    }

    /// Reads a verdict.
    pub fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let horizon = match reader.u8("verdict")? {
            0 => return Ok(Self::Accepted),
            1 => return Ok(Self::Refused(Refusal::Seen)),
            2 => Horizon::Unlimited,
            3 => Horizon::Within(Duration::from_micros(reader.varint("horizon")?)),
            _ => return Err(DecodeError::Invalid("verdict")),
        };
        Ok(Self::Refused(Refusal::Declined(horizon)))
    }
}

/// Why a client cannot tell whether its early data was delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Doubt {
    /// The verdict was [`Refusal::Seen`].
    #[error("the server had already received a copy of this first flight")]
    Seen,
    /// The verdict came from a node that knows nothing of the offer.
    #[error(
        "the answer came from another node than the one that the first flight was for \
         (a server that restarts without a state directory is a new node)"
    )]
    OtherNode,
    /// The offer was sent before the node's horizon.
    #[error("the first flight left before the server started, or longer ago than it remembers")]
    BeyondHorizon,
}

/// What became of early data, as far as the client can know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fate {
    /// It is delivered on the connection that brought the verdict.
    Accepted,
    /// It was not delivered and never will be. It may be sent again, on exactly one connection.
    NotDelivered,
    /// It may have been delivered.
    Unknown(Doubt),
}

/// What a client remembers of an offer until it has a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SentOffer {
    node: Node,
    at: Duration,
}

impl SentOffer {
    /// An offer under a record or ticket from `node`. `now` is [`Clock::monotonic`](crate::Clock)
    /// at some time before its first packet leaves.
    pub fn new(node: Node, now: Duration) -> Self {
        Self { node, at: now }
    }

    /// Applies the client's rules to an authenticated verdict that `from` gave on this offer.
    pub fn judge(&self, verdict: Verdict, from: &Node, now: Duration) -> Fate {
        let horizon = match verdict {
            Verdict::Accepted => return Fate::Accepted,
            Verdict::Refused(Refusal::Seen) => return Fate::Unknown(Doubt::Seen),
            Verdict::Refused(Refusal::Declined(horizon)) => horizon,
        };
        if *from != self.node {
            return Fate::Unknown(Doubt::OtherNode);
        }
        // The extra eighth allows for two clocks that run at different rates.
        let elapsed = now.saturating_sub(self.at);
        match horizon {
            Horizon::Within(horizon) if elapsed + elapsed / 8 >= horizon => {
                Fate::Unknown(Doubt::BeyondHorizon)
            }
            _ => Fate::NotDelivered,
        }
    }
}
