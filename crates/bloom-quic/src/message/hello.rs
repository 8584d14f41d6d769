//! The client's first message. It is written in stages, because each part covers those before it.

use bloom_kem::{Ciphertext, Prepared, SharedKey};
use firstflight_session::{
    MAX_ALPNS, UnixTime,
    aead::{self, Cipher},
    codec::{DecodeError, Put, Reader},
    delivery::OfferId,
    x25519,
};

use super::Proof;
use crate::{post_quantum, section::KeyId};

const MAX_SEALED_LEN: usize = 256;

const NOTHING: u8 = 0;
const KEM_OFFER: u8 = 1;
const TICKET_OFFER: u8 = 2;
const KEM_WITHDRAWAL: u8 = 3;
const TICKET_WITHDRAWAL: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TicketId(pub(crate) [u8; 16]);

/// All that a node needs to make an offer unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OfferName {
    Kem { key: KeyId, tag: [u8; 32] },
    Ticket(TicketId),
}

impl OfferName {
    pub(crate) fn id(&self) -> OfferId {
        match self {
            Self::Kem { key, tag } => OfferId::of(&[&key.0, tag]),
            Self::Ticket(ticket) => OfferId::of(&[&ticket.0]),
        }
    }
}

/// The part of a hello that is there with or without an offer.
pub(crate) struct Greeting<'a> {
    pub(crate) cipher: Cipher,
    pub(crate) share: x25519::PublicKey,
    pub(crate) post_quantum_key: Option<&'a [u8]>,
    pub(crate) parameters: &'a [u8],
    pub(crate) alpns: Vec<&'a [u8]>,
    /// The keys in the client's record, so that the server sends a record only if it has a newer one.
    pub(crate) known_key: Option<KeyId>,
    pub(crate) padding: usize,
}

pub(crate) struct Hello<'a> {
    pub(crate) greeting: Greeting<'a>,
    pub(crate) intent: Intent<'a>,
}

pub(crate) enum Intent<'a> {
    Nothing,
    Kem(Box<KemOffer<'a>>),
    Ticket(TicketId, SealedPart<'a>),
    Withdrawal(OfferName),
}

pub(crate) struct KemOffer<'a> {
    pub(crate) key: KeyId,
    pub(crate) post_quantum: Option<&'a [u8]>,
    /// The hello up to the ciphertext.
    pub(crate) associated: &'a [u8],
    pub(crate) ciphertext: Ciphertext,
    pub(crate) sealed: SealedPart<'a>,
}

impl KemOffer<'_> {
    pub(crate) fn name(&self) -> OfferName {
        OfferName::Kem {
            key: self.key,
            tag: self.ciphertext.tag(),
        }
    }
}

/// A [`Sealed`] as it arrived.
pub(crate) struct SealedPart<'a> {
    /// The hello up to here.
    pub(crate) preceding: &'a [u8],
    bytes: &'a [u8],
}

/// What an offer says under the early secret.
pub(crate) struct Sealed {
    /// The client's estimate of the server's time.
    pub(crate) time: UnixTime,
    pub(crate) client: Option<Proof>,
}

impl Greeting<'_> {
    fn encode(&self, intent: u8) -> Vec<u8> {
        let mut out = Vec::with_capacity(640 + self.padding);
        self.cipher.encode(&mut out);
        out.put(self.share.as_bytes());
        out.put_option(self.post_quantum_key, |key, out| out.put(key));
        out.put_vector(self.parameters);
        out.put_vectors(&self.alpns);
        out.put_option(self.known_key, |key, out| out.put(&key.0));
        out.put_vector(&vec![0; self.padding]);
        out.put_u8(intent);
        out
    }

    /// A whole hello.
    pub(crate) fn without_offer(&self, withdrawal: Option<OfferName>) -> Vec<u8> {
        match withdrawal {
            None => self.encode(NOTHING),
            Some(OfferName::Kem { key, tag }) => {
                [&self.encode(KEM_WITHDRAWAL)[..], &key.0, &tag].concat()
            }
            Some(OfferName::Ticket(ticket)) => {
                [&self.encode(TICKET_WITHDRAWAL)[..], &ticket.0].concat()
            }
        }
    }

    /// A hello that lacks only its sealed part.
    pub(crate) fn with_ticket(&self, ticket: TicketId) -> Vec<u8> {
        let mut out = self.encode(TICKET_OFFER);
        out.put(&ticket.0);
        out
    }

    /// A hello that lacks only its sealed part, with the name and the key of its offer.
    pub(crate) fn with_kem(
        &self,
        key: KeyId,
        post_quantum: Option<&[u8]>,
        prepared: Prepared,
    ) -> (Vec<u8>, OfferName, SharedKey) {
        let mut out = self.encode(KEM_OFFER);
        out.put(&key.0);
        out.put_option(post_quantum, |ciphertext, out| out.put(ciphertext));
        let (ciphertext, shared) = prepared.finish(&out);
        out.put(ciphertext.as_bytes());
        (
            out,
            OfferName::Kem {
                key,
                tag: ciphertext.tag(),
            },
            shared,
        )
    }
}

impl<'a> Hello<'a> {
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Reader::whole(bytes, "hello", |r| {
            let greeting = Greeting {
                cipher: Cipher::decode(r)?,
                share: x25519::PublicKey::decode(r)?,
                post_quantum_key: r.option("ML-KEM key", |r| {
                    r.take(post_quantum::PUBLIC_KEY_LEN, "ML-KEM key")
                })?,
                parameters: r.vector("transport parameters")?,
                alpns: r.vectors(MAX_ALPNS, "ALPN list")?,
                known_key: r.option("key id", key_id)?,
                padding: r.vector("padding")?.len(),
            };
            Ok(Self {
                greeting,
                intent: Intent::decode(r, bytes)?,
            })
        })
    }
}

impl<'a> Intent<'a> {
    /// Whether any answer to this costs a KEM key some slots.
    pub(crate) fn punctures(&self) -> bool {
        matches!(self, Self::Kem(_) | Self::Withdrawal(OfferName::Kem { .. }))
    }

    fn decode(r: &mut Reader<'a>, hello: &'a [u8]) -> Result<Self, DecodeError> {
        let so_far = |r: &Reader<'_>| &hello[..hello.len() - r.rest().len()];
        let sealed = |r: &mut Reader<'a>| match (so_far(r), r.vector("sealed part")?) {
            (_, bytes) if bytes.len() > MAX_SEALED_LEN => Err(DecodeError::TooLarge("sealed part")),
            (preceding, bytes) => Ok(SealedPart { preceding, bytes }),
        };
        Ok(match r.u8("intent")? {
            NOTHING => Self::Nothing,
            KEM_OFFER => Self::Kem(Box::new(KemOffer {
                key: key_id(r)?,
                post_quantum: r.option("ML-KEM ciphertext", |r| {
                    r.take(post_quantum::CIPHERTEXT_LEN, "ML-KEM ciphertext")
                })?,
                associated: so_far(r),
                ciphertext: Ciphertext::from_bytes(r.take(Ciphertext::LEN, "KEM ciphertext")?)
                    .map_err(|_| DecodeError::Invalid("KEM ciphertext"))?,
                sealed: sealed(r)?,
            })),
            TICKET_OFFER => Self::Ticket(TicketId(r.array("ticket")?), sealed(r)?),
            KEM_WITHDRAWAL => Self::Withdrawal(OfferName::Kem {
                key: key_id(r)?,
                tag: r.array("withdrawal")?,
            }),
            TICKET_WITHDRAWAL => {
                Self::Withdrawal(OfferName::Ticket(TicketId(r.array("withdrawal")?)))
            }
            _ => return Err(DecodeError::Invalid("intent")),
        })
    }
}

fn key_id(r: &mut Reader<'_>) -> Result<KeyId, DecodeError> {
    r.array("key id").map(KeyId)
}

impl Sealed {
    /// Completes `hello`.
    pub(crate) fn append(&self, key: &aead::Key, hello: &mut Vec<u8>) {
        let mut text = Vec::with_capacity(128);
        text.put_u64(self.time.as_secs());
        text.put_option(self.client, Proof::encode);
        let tag = key.seal(0u64, &[], &mut text);
        text.put(&tag);
        hello.put_vector(&text);
    }
}

impl SealedPart<'_> {
    /// Success shows that both sides have the same early secret.
    pub(crate) fn open(&self, key: &aead::Key) -> Option<Sealed> {
        let mut bytes = self.bytes.to_vec();
        let text = key.open(0u64, &[], &mut bytes).ok()?;
        let sealed = Reader::whole(text, "sealed part", |r| {
            let time = UnixTime::from_secs(r.u64("time")?);
            r.option("client id", Proof::decode)
                .map(|client| Sealed { time, client })
        });
        sealed.ok()
    }
}
