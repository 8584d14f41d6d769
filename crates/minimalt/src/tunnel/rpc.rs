//! RPCs in the reliable stream: a connection id, a function, and arguments with a length.
//!
//! Connection 0 carries the control RPCs. Every other connection carries pieces of messages.

use std::borrow::Cow;

use firstflight_session::codec::{DecodeError, Reader};

use super::Control;
use crate::error::Violation;

pub(super) const CONTROL: u32 = 0;
pub(super) const HEADER_LEN: usize = 7;
/// The longest arguments, and so the longest piece of a message.
pub(super) const MAX_ARGUMENTS: usize = 16 << 10;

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
pub(crate) struct Rpc<'a> {
    pub(super) connection: u32,
    pub(super) function: u8,
    pub(super) arguments: Cow<'a, [u8]>,
}

impl Rpc<'_> {
    pub(super) fn into_owned(self) -> Rpc<'static> {
        Rpc {
            arguments: self.arguments.into_owned().into(),
            ..self
        }
    }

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
    pub(crate) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Rpc<'a>>, Violation> {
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
        let more = take(missing);
        let arguments = if more.len() == len {
            Cow::Borrowed(more)
        } else {
            self.arguments.reserve_exact(missing);
            self.arguments.extend_from_slice(more);
            if self.arguments.len() < len {
                return Ok(None);
            }
            Cow::Owned(std::mem::take(&mut self.arguments))
        };
        self.filled = 0;
        Ok(Some(Rpc {
            connection: u32::from_be_bytes([a, b, c, d]),
            function,
            arguments,
        }))
    }
}
