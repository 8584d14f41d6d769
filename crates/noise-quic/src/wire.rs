//! The messages and the Noise payloads. Decoding takes exactly what encoding makes.

use firstflight_record::Id;
use firstflight_session::{
    MAX_ALPNS,
    aead::Cipher,
    codec::{DecodeError, Put, Reader},
    kdf, x25519,
};

/// The most server keys that a client may try at once.
pub(crate) const MAX_SERVER_KEYS: usize = 8;
const MAX_NAME_LEN: usize = 255;
/// Every sealed route is padded to the longest, so that its length says nothing.
const SEALED_ROUTE_LEN: usize =
    size_of::<Tie>() + 2 + MAX_NAME_LEN + 1 + MAX_SERVER_KEYS * size_of::<Hint>();

/// Random bytes inside a sealed route, which IK's prologue repeats. Without them an observer could
/// put the route before a first message of its own, and learn the name from the answer.
pub(crate) type Tie = [u8; 32];

/// Lets a server pick the key that a message is for, without trying each.
pub(crate) type Hint = [u8; 4];

pub(crate) fn hint(key: &x25519::PublicKey, id: Option<&Id>) -> Hint {
    let id = id.map_or(&[][..], |id| id.as_bytes());
    let [a, b, c, d, ..] = kdf::hash("noise-quic key hint", &[key.as_bytes(), id]);
    [a, b, c, d]
}

/// A host name as it is sent and compared: in lower case, with no final dot.
pub(crate) fn normal_name(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

pub(crate) fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN && name.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Whom a hello is for.
pub(crate) struct Route {
    /// There exactly if the route is sealed.
    pub(crate) tie: Option<Tie>,
    pub(crate) name: String,
    /// One for each of the hello's Noise messages.
    pub(crate) hints: Vec<Hint>,
}

impl Route {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(SEALED_ROUTE_LEN);
        out.extend(self.tie.iter().flatten());
        out.put_vector(self.name.as_bytes());
        out.put_vector(self.hints.as_flattened());
        if self.tie.is_some() {
            out.resize(SEALED_ROUTE_LEN, 0);
        }
        out
    }

    pub(crate) fn decode(bytes: &[u8], was_sealed: bool) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(bytes);
        let tie = was_sealed.then(|| reader.array("tie")).transpose()?;
        let name = str::from_utf8(reader.vector("host name")?)
            .ok()
            .filter(|name| is_valid_name(name));
        let name = normal_name(name.ok_or(DecodeError::Invalid("host name"))?);
        let (hints, []) = reader.vector("key hints")?.as_chunks() else {
            return Err(DecodeError::Invalid("key hints"));
        };
        if !(was_sealed && reader.rest().iter().all(|&byte| byte == 0)) {
            reader.finish("route")?;
        }
        Ok(Self {
            tie,
            name,
            hints: hints.to_vec(),
        })
    }
}

/// The client's first message.
pub(crate) struct Hello<'a> {
    pub(crate) is_sealed: bool,
    /// A [`Route`], or a Noise N message that holds one.
    pub(crate) route: &'a [u8],
    /// IK's first message, for each server key that the client would accept.
    pub(crate) messages: Vec<&'a [u8]>,
}

impl<'a> Hello<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(512);
        out.put_u8(self.is_sealed.into());
        out.put_vector(self.route);
        out.put_vectors(&self.messages);
        out
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Reader::whole(bytes, "hello", |reader| {
            Ok(Self {
                is_sealed: reader.flag("sealed flag")?,
                route: reader.vector("route")?,
                messages: reader.vectors(MAX_SERVER_KEYS, "list of Noise messages")?,
            })
        })
    }
}

/// The server's first message.
pub(crate) struct Reply<'a> {
    /// Which of the hello's Noise messages this answers.
    pub(crate) index: u8,
    /// IK's second message.
    pub(crate) message: &'a [u8],
}

impl<'a> Reply<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        [&[self.index], self.message].concat()
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(bytes);
        Ok(Self {
            index: reader.u8("key index")?,
            message: reader.rest(),
        })
    }
}

/// The payload of IK's first message.
pub(crate) struct Offer<'a> {
    pub(crate) parameters: &'a [u8],
    pub(crate) alpns: Vec<&'a [u8]>,
    /// The one that is faster on the client.
    pub(crate) cipher: Cipher,
    /// The Ed25519 key that the client's static key was converted from.
    pub(crate) id: Option<[u8; Id::LEN]>,
}

impl<'a> Offer<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(256);
        out.put_vector(self.parameters);
        out.put_vectors(&self.alpns);
        self.cipher.encode(&mut out);
        out.put_option(self.id, |id, out| out.put(&id));
        out
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Reader::whole(bytes, "client's payload", |reader| {
            Ok(Self {
                parameters: reader.vector("transport parameters")?,
                alpns: reader.vectors(MAX_ALPNS, "ALPN list")?,
                cipher: Cipher::decode(reader)?,
                id: reader.option("client id", |reader| reader.array("client id"))?,
            })
        })
    }
}

/// The payload of IK's second message.
pub(crate) struct Answer<'a> {
    pub(crate) parameters: &'a [u8],
    pub(crate) alpn: Option<&'a [u8]>,
    /// The one that protects packets.
    pub(crate) cipher: Cipher,
    /// A delegated node's current delegation, encoded. Otherwise it is empty.
    pub(crate) delegation: &'a [u8],
}

impl<'a> Answer<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(256);
        out.put_vector(self.parameters);
        out.put_option(self.alpn, |alpn, out| out.put_vector(alpn));
        self.cipher.encode(&mut out);
        out.put_vector(self.delegation);
        out
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Reader::whole(bytes, "server's payload", |reader| {
            Ok(Self {
                parameters: reader.vector("transport parameters")?,
                alpn: reader.option("ALPN protocol", |reader| reader.vector("ALPN protocol"))?,
                cipher: Cipher::decode(reader)?,
                delegation: reader.vector("delegation")?,
            })
        })
    }
}
