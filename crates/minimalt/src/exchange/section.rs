//! MinimaLT's section of a service record: the paper's ephemeral certificate.

use firstflight_record::Record;
use firstflight_session::{
    codec::{DecodeError, Put, Reader},
    x25519::PublicKey,
};

use super::Carrier;
use crate::VERSION;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Section {
    pub(crate) carrier: Carrier,
    /// The server's ephemeral share, S′.
    pub(crate) share: PublicKey,
    /// The length that a first packet must be padded to.
    pub(crate) first_packet_len: u16,
}

impl Section {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = vec![self.carrier as u8];
        bytes.put(self.share.as_bytes());
        bytes.put_u16(self.first_packet_len);
        bytes
    }

    /// The section of `record`, if it has a well-formed one for `carrier`.
    pub(crate) fn of(record: &Record, carrier: Carrier) -> Option<Self> {
        let section = Reader::whole(record.section(VERSION)?, "section", |reader| {
            if reader.u8("carrier")? != carrier as u8 {
                return Err(DecodeError::Invalid("carrier"));
            }
            Ok(Self {
                carrier,
                share: PublicKey::decode(reader)?,
                first_packet_len: reader.u16("first packet length")?,
            })
        });
        section.ok()
    }
}
