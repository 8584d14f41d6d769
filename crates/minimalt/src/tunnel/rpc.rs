//! RPCs in the reliable stream: a connection id, a function, and arguments with a length.
//!
//! Connection 0 carries the control RPCs. Every other connection carries pieces of messages.

use firstflight_record::Record;
use firstflight_session::{
    codec::{DecodeError, Put, Reader},
    delivery::Verdict,
    x25519::PublicKey,
};

use super::{
    packet::Tid,
    puzzle::{Puzzle, Solution},
};
use crate::{Refusal, error::Violation, exchange::Authenticator};

pub(super) const CONTROL: u32 = 0;
pub(super) const HEADER_LEN: usize = 7;
/// The longest arguments, and so the longest piece of a message.
pub(super) const MAX_ARGUMENTS: usize = 16 << 10;
/// The longest name of a service or a host.
pub(crate) const MAX_NAME_LEN: usize = 255;
/// Where the authenticator starts within a `createAuth`.
pub(super) const AUTHENTICATOR_OFFSET: usize = HEADER_LEN + 4;

const _: () = assert!(Record::MAX_LEN + 2 * MAX_NAME_LEN < MAX_ARGUMENTS);

/// The functions of an application's connection.
pub(super) mod function {
    /// A piece of a message, with more to follow.
    pub(crate) const PIECE: u8 = 0;
    /// The last piece of a message.
    pub(crate) const LAST_PIECE: u8 = 1;
    /// This side will send no more.
    pub(crate) const FINISH: u8 = 2;
}

pub(super) fn header(connection: u32, function: u8, len: usize) -> [u8; HEADER_LEN] {
    let ([a, b, c, d], [high, low]) = (connection.to_be_bytes(), (len as u16).to_be_bytes());
    [a, b, c, d, function, high, low]
}

#[derive(Debug)]
pub(crate) struct Rpc {
    pub(super) connection: u32,
    pub(super) function: u8,
    pub(super) arguments: Vec<u8>,
}

impl Rpc {
    pub(crate) fn control(&self) -> Result<Option<Control<'_>>, DecodeError> {
        let decode = || {
            Reader::whole(&self.arguments, "RPC", |reader| {
                Control::decode(self.function, reader)
            })
        };
        (self.connection == CONTROL).then(decode).transpose()
    }
}

/// Cuts the stream into RPCs, wherever its pieces end.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    header: [u8; HEADER_LEN],
    filled: u8,
    arguments: Vec<u8>,
}

impl Decoder {
    /// Takes bytes from the front of `input` until an RPC is whole or `input` is empty.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<Rpc>, Violation> {
        let mut take = |wanted: usize| {
            input
                .split_off(..wanted.min(input.len()))
                .unwrap_or_default()
        };
        let filled = usize::from(self.filled);
        let more = take(HEADER_LEN - filled);
        self.header[filled..][..more.len()].copy_from_slice(more);
        self.filled += more.len() as u8;
        if usize::from(self.filled) < HEADER_LEN {
            return Ok(None);
        }

        let [a, b, c, d, function, high, low] = self.header;
        let len = usize::from(u16::from_be_bytes([high, low]));
        if len > MAX_ARGUMENTS {
            return Err(Violation("it sent an RPC that is too long"));
        }
        let missing = len - self.arguments.len();
        self.arguments.reserve_exact(missing);
        self.arguments.extend_from_slice(take(missing));
        if self.arguments.len() < len {
            return Ok(None);
        }
        self.filled = 0;
        Ok(Some(Rpc {
            connection: u32::from_be_bytes([a, b, c, d]),
            function,
            arguments: std::mem::take(&mut self.arguments),
        }))
    }
}

/// Why a side closes a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseReason {
    /// It has no more use for it.
    Done = 0,
    /// Its handler failed. On a whole tunnel: the peer broke the protocol.
    Failed = 1,
    /// It was sent a message longer than it takes.
    TooLarge = 2,
}

/// An RPC on connection 0. The paper's `nextTid` is [`NextTid`](crate::transport::NextTid).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Control<'a> {
    /// The paper's `create`, or with a user its `createAuth`.
    Create {
        connection: u32,
        user: Option<Authenticator>,
        service: &'a str,
    },
    /// Closing connection 0 closes the tunnel.
    Close {
        connection: u32,
        reason: CloseReason,
    },
    Ack {
        connection: u32,
    },
    Refuse {
        connection: u32,
        refusal: Refusal,
    },
    /// The empty name is the server's own.
    RequestCert {
        request: u32,
        name: &'a str,
    },
    /// From a server, an answer. From a client, a registration.
    GiveCert {
        request: u32,
        name: &'a str,
        record: &'a [u8],
    },
    Ok {
        request: u32,
    },
    Deny {
        request: u32,
        refusal: Refusal,
    },
    /// From a server: rekey. From a client: send a share, so that I can.
    RekeyNow,
    /// The server's fresh share for the next rekey.
    Share(PublicKey),
    Puzz(Puzzle),
    PuzzSoln(Solution),
    /// The peer may send on the connection until it has been charged `limit` in all.
    WindowSize {
        connection: u32,
        limit: u64,
    },
    /// Asks whether a tunnel is open. If it is not, withdraws the offer of these shares, S′ and C′.
    Withdraw {
        tid: Tid,
        offer: Option<[PublicKey; 2]>,
    },
    Verdict(Verdict),
}

impl<'a> Control<'a> {
    /// The whole RPC.
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(96);
        bytes.put(&[0; HEADER_LEN]);
        let function = self.encode(&mut bytes);
        let header = header(CONTROL, function, bytes.len() - HEADER_LEN);
        bytes[..HEADER_LEN].copy_from_slice(&header);
        bytes
    }

    /// Appends the arguments, and returns the function.
    fn encode(self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Create {
                connection,
                user,
                service,
            } => {
                out.put_u32(connection);
                user.inspect(|user| user.encode(out));
                out.put_vector(service.as_bytes());
                1 + u8::from(user.is_some())
            }
            Self::Close { connection, reason } => {
                out.put_u32(connection);
                out.put_u8(reason as u8);
                3
            }
            Self::Ack { connection } => {
                out.put_u32(connection);
                4
            }
            Self::Refuse {
                connection,
                refusal,
            } => {
                out.put_u32(connection);
                out.put_u8(refusal as u8);
                5
            }
            Self::RequestCert { request, name } => {
                out.put_u32(request);
                out.put_vector(name.as_bytes());
                6
            }
            Self::GiveCert {
                request,
                name,
                record,
            } => {
                out.put_u32(request);
                out.put_vector(name.as_bytes());
                out.put_vector(record);
                7
            }
            Self::Ok { request } => {
                out.put_u32(request);
                8
            }
            Self::Deny { request, refusal } => {
                out.put_u32(request);
                out.put_u8(refusal as u8);
                9
            }
            Self::RekeyNow => 10,
            Self::Share(share) => {
                out.put(share.as_bytes());
                11
            }
            Self::Puzz(puzzle) => {
                puzzle.encode(out);
                12
            }
            Self::PuzzSoln(solution) => {
                solution.encode(out);
                13
            }
            Self::WindowSize { connection, limit } => {
                out.put_u32(connection);
                out.put_u64(limit);
                14
            }
            Self::Withdraw { tid, offer } => {
                out.put_u64(tid.bits());
                out.put_option(offer, |shares, out| {
                    shares.iter().for_each(|share| out.put(share.as_bytes()))
                });
                15
            }
            Self::Verdict(verdict) => {
                verdict.encode(out);
                16
            }
        }
    }

    fn decode(function: u8, reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let id = |reader: &mut Reader<'a>| reader.u32("connection or request id");
        Ok(match function {
            1 | 2 => Self::Create {
                connection: id(reader)?,
                user: (function == 2)
                    .then(|| Authenticator::decode(reader))
                    .transpose()?,
                service: name(reader)?,
            },
            3 => Self::Close {
                connection: id(reader)?,
                reason: match reader.u8("reason")? {
                    0 => CloseReason::Done,
                    2 => CloseReason::TooLarge,
                    _ => CloseReason::Failed,
                },
            },
            4 => Self::Ack {
                connection: id(reader)?,
            },
            5 => Self::Refuse {
                connection: id(reader)?,
                refusal: Refusal::decode(reader)?,
            },
            6 => Self::RequestCert {
                request: id(reader)?,
                name: name(reader)?,
            },
            7 => Self::GiveCert {
                request: id(reader)?,
                name: name(reader)?,
                record: reader.vector("record")?,
            },
            8 => Self::Ok {
                request: id(reader)?,
            },
            9 => Self::Deny {
                request: id(reader)?,
                refusal: Refusal::decode(reader)?,
            },
            10 => Self::RekeyNow,
            11 => Self::Share(PublicKey::decode(reader)?),
            12 => Self::Puzz(Puzzle::decode(reader)?),
            13 => Self::PuzzSoln(Solution::decode(reader)?),
            14 => Self::WindowSize {
                connection: id(reader)?,
                limit: reader.u64("window")?,
            },
            15 => Self::Withdraw {
                tid: reader.u64("tunnel id")?.into(),
                offer: reader.option("offer", |reader| {
                    Ok([PublicKey::decode(reader)?, PublicKey::decode(reader)?])
                })?,
            },
            16 => Self::Verdict(Verdict::decode(reader)?),
            _ => return Err(DecodeError::Invalid("function")),
        })
    }
}

fn name<'a>(reader: &mut Reader<'a>) -> Result<&'a str, DecodeError> {
    let name = str::from_utf8(reader.vector("name")?).ok();
    name.filter(|name| name.len() <= MAX_NAME_LEN)
        .ok_or(DecodeError::Invalid("name"))
}

/// What an authenticator covers within its tunnel.
pub(crate) fn authenticator_context(connection: u32, service: &str) -> Vec<u8> {
    [&connection.to_be_bytes(), service.as_bytes()].concat()
}
