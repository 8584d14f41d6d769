//! The clear part of a packet, and the two notices that a server sends without any state.

use firstflight_session::{
    Env,
    aead::TAG_LEN,
    codec::{DecodeError, Put, Reader},
    x25519::PublicKey,
};

use super::puzzle::{Puzzle, Solution};

const SHARE_FLAG: u64 = 1 << 63;
const PUZZLE_FLAG: u64 = 1 << 62;
/// The tunnel id and the nonce.
const FIXED_LEN: usize = 16;
/// A client pads every packet to this, which pays for a challenge to a new address.
pub(crate) const MIN_CLIENT_PACKET_LEN: usize = 64;
pub(crate) const MIN_FIRST_PACKET_LEN: usize = 512;

/// A tunnel id: 62 random bits that change with every rekey.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tid(u64);

impl Tid {
    pub(crate) fn random(env: &Env) -> Self {
        u64::from_be_bytes(env.random_bytes()).into()
    }

    pub(crate) fn bits(self) -> u64 {
        self.0
    }
}

impl From<u64> for Tid {
    fn from(bits: u64) -> Self {
        Self(bits & !(SHARE_FLAG | PUZZLE_FLAG))
    }
}

/// The header of an encrypted packet, all of which the tag covers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) tid: Tid,
    /// Odd from a client, even from a server.
    pub(crate) nonce: u64,
    /// C′ in a first packet, and the server's random value in a first reply.
    pub(crate) share: Option<PublicKey>,
    /// Only in a first packet.
    pub(crate) solution: Option<Solution>,
}

impl Header {
    pub(crate) fn is_from_client(&self) -> bool {
        self.nonce % 2 == 1
    }

    pub(crate) fn len(&self) -> usize {
        FIXED_LEN + self.share.map_or(0, |_| 32) + self.solution.map_or(0, |_| Solution::LEN)
    }

    /// The bytes of a packet with this header that are not body.
    pub(crate) fn overhead(&self) -> usize {
        self.len() + TAG_LEN
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64(
            self.tid.0
                | self.share.map_or(0, |_| SHARE_FLAG)
                | self.solution.map_or(0, |_| PUZZLE_FLAG),
        );
        out.put_u64(self.nonce);
        if let Some(share) = &self.share {
            out.put(share.as_bytes());
        }
        if let Some(solution) = &self.solution {
            solution.encode(out);
        }
    }
}

/// A server's unauthenticated answer to a packet that it did not open. It is shorter than that packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notice {
    pub(crate) tid: Tid,
    /// The nonce of the packet that it answers. On the wire its last bit is clear.
    pub(crate) nonce: u64,
    /// Without a puzzle, it means that the server has no key for the packet.
    pub(crate) puzzle: Option<Puzzle>,
}

impl Notice {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64(self.tid.0 | PUZZLE_FLAG);
        out.put_u64(self.nonce & !1);
        out.put_option(self.puzzle.as_ref(), Puzzle::encode);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Packet {
    Sealed(Header),
    Notice(Notice),
}

impl Packet {
    pub(crate) fn decode(datagram: &[u8]) -> Result<Self, DecodeError> {
        let reader = &mut Reader::new(datagram);
        let (first, nonce) = (reader.u64("tunnel id")?, reader.u64("nonce")?);
        let (tid, has_share, has_puzzle) = (
            first.into(),
            first & SHARE_FLAG != 0,
            first & PUZZLE_FLAG != 0,
        );
        if has_puzzle && !has_share {
            return Ok(Self::Notice(Notice {
                tid,
                nonce: nonce | 1,
                puzzle: reader.option("puzzle", Puzzle::decode)?,
            }));
        }
        Ok(Self::Sealed(Header {
            tid,
            nonce,
            share: has_share.then(|| PublicKey::decode(reader)).transpose()?,
            solution: has_puzzle.then(|| Solution::decode(reader)).transpose()?,
        }))
    }

    pub(crate) fn tid(&self) -> Tid {
        match self {
            Self::Sealed(header) => header.tid,
            Self::Notice(notice) => notice.tid,
        }
    }
}
