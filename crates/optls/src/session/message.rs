//! The wire format of the handshake. Reading borrows from the message and checks every length.

use firstflight_session::aead::Cipher;
use firstflight_session::codec::{DecodeError, Put, Reader};
use firstflight_session::kdf::{self, Hash, Transcript};
use firstflight_session::{Limits, MAX_ALPNS, UnixTime, x25519};

use super::tree::Proof;
use super::{Mode, VERSION};
use crate::PublicKey;
use crate::credential::Owner;

/// Without early data a hello gives its time only in these steps, in seconds.
pub(super) const CLOCK_STEP: u64 = 1024;

pub(super) fn transcript() -> Transcript {
    Transcript::new("OPTLS", VERSION)
}

/// What early data is bound to: the hello, and the owner of the semi-static key if that keys it.
pub(super) fn early_hash(mut hello: Transcript, owner: Option<Owner>) -> Hash {
    if let Some(owner) = owner {
        hello.add(&owner.0);
    }
    hello.hash()
}

/// Names a semi-static key and its owner in a hello. It only selects a key, and proves nothing.
pub(super) type KeyName = [u8; 8];

pub(super) fn key_name(key: &PublicKey, owner: Owner) -> KeyName {
    let hash = kdf::hash("optls key name", &[key.as_bytes(), &owner.0]);
    std::array::from_fn(|i| hash[i])
}

/// The client's first message. A binder follows it if it offers a PSK.
#[derive(Debug, PartialEq)]
pub(super) struct ClientHello<'a> {
    pub(super) nonce: [u8; 32],
    pub(super) cipher: Cipher,
    pub(super) time: UnixTime,
    pub(super) wants_ticket: bool,
    pub(super) wants_ratchet: bool,
    pub(super) server_name: &'a str,
    pub(super) alpns: Vec<&'a [u8]>,
    pub(super) parameters: &'a [u8],
    pub(super) share: Option<x25519::PublicKey>,
    /// The semi-static key that the client already trusts.
    pub(super) known_key: Option<KeyName>,
    pub(super) psk: Option<PskOffer<'a>>,
    pub(super) early: Option<EarlyOffer<'a>>,
}

#[derive(Debug, PartialEq)]
pub(super) struct PskOffer<'a> {
    pub(super) is_external: bool,
    pub(super) may_skip_dhe: bool,
    /// A ticket, or the label of an external PSK.
    pub(super) identity: &'a [u8],
}

impl PskOffer<'_> {
    pub(super) fn binder(&self) -> Proof {
        match self.is_external {
            true => Proof::ExternalBinder,
            false => Proof::TicketBinder,
        }
    }
}

/// What the client assumed of the server when it wrote its early data.
#[derive(Debug, PartialEq)]
pub(super) struct EarlyOffer<'a> {
    pub(super) limits: Limits,
    pub(super) alpn: &'a [u8],
}

impl<'a> ClientHello<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(384);
        out.put(&self.nonce);
        self.cipher.encode(&mut out);
        out.put_u64(self.time.as_secs());
        out.put_u8(self.wants_ticket.into());
        out.put_u8(self.wants_ratchet.into());
        out.put_vector(self.server_name.as_bytes());
        out.put_vectors(&self.alpns);
        out.put_vector(self.parameters);
        out.put_option(self.share, |share, out| out.put(share.as_bytes()));
        out.put_option(self.known_key, |name, out| out.put(&name));
        out.put_option(self.psk.as_ref(), |psk, out| {
            out.put_u8(psk.is_external.into());
            out.put_u8(psk.may_skip_dhe.into());
            out.put_vector(psk.identity);
        });
        out.put_option(self.early.as_ref(), |early, out| {
            early.limits.encode(out);
            out.put_vector(early.alpn);
        });
        out
    }

    pub(super) fn decode(r: &mut Reader<'a>) -> Result<Self, DecodeError> {
        Ok(Self {
            nonce: r.array("client nonce")?,
            cipher: Cipher::decode(r)?,
            time: UnixTime::from_secs(r.u64("client time")?),
            wants_ticket: r.flag("ticket request")?,
            wants_ratchet: r.flag("ratchet request")?,
            server_name: str::from_utf8(r.vector("server name")?)
                .ok()
                .filter(|name| name.len() <= 255)
                .ok_or(DecodeError::Invalid("server name"))?,
            alpns: r.vectors(MAX_ALPNS, "ALPN list")?,
            parameters: r.vector("transport parameters")?,
            share: r.option("share", x25519::PublicKey::decode)?,
            known_key: r.option("key name", |r| r.array("key name"))?,
            psk: r.option("PSK offer", |r| {
                Ok::<_, DecodeError>(PskOffer {
                    is_external: r.flag("PSK kind")?,
                    may_skip_dhe: r.flag("PSK mode")?,
                    identity: r.vector("PSK identity")?,
                })
            })?,
            early: r.option("early offer", |r| {
                Ok::<_, DecodeError>(EarlyOffer {
                    limits: Limits::decode(r)?,
                    alpn: r.vector("early ALPN")?,
                })
            })?,
        })
    }
}

/// The server's first message. It has a share in every mode but [`Mode::Psk`].
pub(super) struct ServerHello {
    pub(super) nonce: [u8; 32],
    pub(super) mode: Mode,
    pub(super) share: Option<x25519::PublicKey>,
}

impl ServerHello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(65);
        out.put(&self.nonce);
        out.put_u8(match self.mode {
            Mode::SemiStatic => 1,
            Mode::Psk => 2,
            Mode::PskDhe => 3,
        });
        self.share
            .iter()
            .for_each(|share| out.put(share.as_bytes()));
        out
    }

    pub(super) fn decode(r: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let nonce = r.array("server nonce")?;
        let mode = match r.u8("mode")? {
            1 => Mode::SemiStatic,
            2 => Mode::Psk,
            3 => Mode::PskDhe,
            _ => return Err(DecodeError::Invalid("mode")),
        };
        let share = (mode != Mode::Psk)
            .then(|| x25519::PublicKey::decode(r))
            .transpose()?;
        Ok(Self { nonce, mode, share })
    }
}

/// The first part of the server's encrypted message. An empty field is absent.
pub(super) struct ServerTerms<'a> {
    pub(super) alpn: &'a [u8],
    pub(super) parameters: &'a [u8],
    pub(super) early_accepted: bool,
    pub(super) credential: &'a [u8],
}

impl<'a> ServerTerms<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(320 + self.credential.len());
        out.put_vector(self.alpn);
        out.put_vector(self.parameters);
        out.put_u8(self.early_accepted.into());
        out.put_vector(self.credential);
        out
    }

    fn decode(r: &mut Reader<'a>) -> Result<Self, DecodeError> {
        Ok(Self {
            alpn: r.vector("ALPN")?,
            parameters: r.vector("transport parameters")?,
            early_accepted: r.flag("early verdict")?,
            credential: r.vector("credential")?,
        })
    }
}

/// The server's encrypted message: terms, a ticket that depends on them, and Finished.
pub(super) struct ServerFlight<'a> {
    pub(super) terms: ServerTerms<'a>,
    pub(super) terms_bytes: &'a [u8],
    pub(super) ticket: &'a [u8],
    pub(super) finished: Hash,
}

impl<'a> ServerFlight<'a> {
    pub(super) fn decode(r: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let (terms, terms_bytes) = with_bytes(r, ServerTerms::decode)?;
        Ok(Self {
            terms,
            terms_bytes,
            ticket: r.vector("ticket")?,
            finished: r.array("Finished")?,
        })
    }
}

/// What `read` reads, and the bytes that it read.
pub(super) fn with_bytes<'a, T>(
    r: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Result<T, DecodeError>,
) -> Result<(T, &'a [u8]), DecodeError> {
    let start = r.rest();
    let value = read(r)?;
    Ok((value, &start[..start.len() - r.rest().len()]))
}
