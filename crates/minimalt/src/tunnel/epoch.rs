//! The keys of a tunnel from one first packet to the next rekey.
//!
//! A new tunnel and a rekey go through the same states here, which is why they look alike. First
//! packets have a key of their own. Every other key mixes in a random value from the server's reply,
//! so a replayed first packet never brings back a key.

use firstflight_session::{
    Env, Secret, Side,
    aead::{Cipher, Key},
    kdf,
    x25519::PublicKey,
};

use super::{
    packet::{Header, Tid},
    puzzle::Solution,
};
use crate::transport::{Body, NextTid};

/// What is needed only until the first packet has been answered, and the answer has arrived.
#[derive(Debug)]
struct Opening {
    key: Key,
    announced: NextTid,
    solution: Option<Solution>,
}

#[derive(Debug)]
pub(crate) struct Epoch {
    side: Side,
    cipher: Cipher,
    tid: Tid,
    next: [Tid; 4],
    secret: Secret,
    /// The server's random value. A client learns it from the reply.
    random: Option<PublicKey>,
    /// The client's key and the server's. An idle tunnel drops them, and derives them again.
    keys: Option<Box<[Key; 2]>>,
    opening: Option<Box<Opening>>,
    nonce: u64,
    sealed: u64,
}

/// An authentic first packet that a server has not yet acted on.
#[derive(Debug)]
pub(crate) struct FirstPacket<'a> {
    pub(crate) body: Body<'a>,
    tid: Tid,
    cipher: Cipher,
    opening: Opening,
}

impl<'a> FirstPacket<'a> {
    /// `seed` is the exchange's secret for a new tunnel, and [`Epoch::seed`] for a rekey.
    pub(crate) fn open(
        cipher: Cipher,
        seed: &Secret,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Option<Self> {
        let key = Key::new(cipher, seed);
        let body = open_first(&key, header, packet)?;
        Some(Self {
            tid: header.tid,
            cipher,
            opening: Opening {
                key,
                announced: body.extras.next_tid?,
                solution: None,
            },
            body,
        })
    }

    pub(super) fn is_mixed(&self) -> bool {
        self.opening.announced.mixed
    }

    /// The server's epoch. `shared` is the exchange with its fresh share, if the client mixed one in.
    /// `random` becomes the server's random value and its first nonce.
    pub(crate) fn accept(
        self,
        seed: Secret,
        shared: Option<Secret>,
        random: [u8; 40],
    ) -> (Box<Epoch>, Body<'a>) {
        let mut epoch = Epoch::new(
            Side::Server,
            self.cipher,
            self.tid,
            mix(seed, shared),
            self.opening,
        );
        epoch.random = Some(PublicKey(std::array::from_fn(|i| random[i])));
        epoch.nonce = u64::from_be_bytes(std::array::from_fn(|i| random[32 + i])) & !1;
        epoch.keys();
        (epoch, self.body)
    }
}

impl Epoch {
    /// The client's epoch for a first packet that shows `tid` and `share`.
    pub(super) fn initiate(
        cipher: Cipher,
        tid: Tid,
        share: PublicKey,
        seed: Secret,
        shared: Option<Secret>,
        env: &Env,
    ) -> Box<Self> {
        let random: [u8; 40] = env.random_bytes();
        let word = |i: usize| u64::from_be_bytes(random.as_chunks().0[i]);
        let opening = Opening {
            key: Key::new(cipher, &seed),
            announced: NextTid {
                share,
                tids: std::array::from_fn(|i| Tid::from(word(i)).bits()),
                mixed: shared.is_some(),
            },
            solution: None,
        };
        let mut epoch = Self::new(Side::Client, cipher, tid, mix(seed, shared), opening);
        epoch.nonce = word(4) | 1;
        epoch
    }

    fn new(side: Side, cipher: Cipher, tid: Tid, secret: Secret, opening: Opening) -> Box<Self> {
        Box::new(Self {
            side,
            cipher,
            tid,
            next: opening.announced.tids.map(Tid::from),
            secret,
            random: None,
            keys: None,
            opening: Some(Box::new(opening)),
            nonce: 0,
            sealed: 0,
        })
    }

    pub(crate) fn tid(&self) -> Tid {
        self.tid
    }

    pub(super) fn next_tids(&self) -> [Tid; 4] {
        self.next
    }

    pub(super) fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// How many packets this side has sealed.
    pub(super) fn sealed(&self) -> u64 {
        self.sealed
    }

    /// The hash of this epoch's secret that starts the next one.
    pub(super) fn seed(&self, tid: Tid, share: &PublicKey) -> Secret {
        self.secret.expand(
            "minimalt rekey",
            &[&tid.bits().to_be_bytes()[..], share.as_bytes()].concat(),
        )
    }

    /// What authenticators are bound to. It comes from a tunnel's first epoch.
    pub(crate) fn binding(&self) -> Secret {
        self.secret.expand("minimalt binding", &[])
    }

    pub(super) fn is_opening(&self) -> bool {
        self.opening.is_some()
    }

    /// Ends the opening, and says whether there was one that mixed in the server's share.
    pub(super) fn settle(&mut self) -> bool {
        self.opening
            .take()
            .is_some_and(|opening| opening.announced.mixed)
    }

    pub(super) fn set_solution(&mut self, solution: Solution) {
        if let Some(opening) = &mut self.opening {
            opening.solution = Some(solution);
        }
    }

    /// The header of the next packet, and the `nextTid` that must go inside it.
    pub(super) fn header(&self) -> (Header, Option<NextTid>) {
        let opening = self.opening.as_deref();
        let announced = opening
            .filter(|_| self.side.is_client())
            .map(|opening| opening.announced);
        let header = Header {
            tid: self.tid,
            nonce: self.nonce,
            share: opening.and(announced.map(|announced| announced.share).or(self.random)),
            solution: opening.and_then(|opening| opening.solution),
        };
        (header, announced)
    }

    /// Encrypts the packet that starts at `start` with `header`, and appends its tag.
    pub(super) fn seal(&mut self, header: &Header, start: usize, out: &mut Vec<u8>) {
        let (nonce, side) = (self.nonce, self.side);
        self.nonce = nonce.wrapping_add(2);
        self.sealed += 1;
        let key = match &self.opening {
            Some(opening) if side.is_client() => &opening.key,
            _ => &self
                .keys()
                .expect("a client stops opening only once it has the reply")[side as usize],
        };
        let (clear, body) = out[start..].split_at_mut(header.len());
        let tag = key.seal(nonce, clear, body);
        out.extend_from_slice(&tag);
    }

    /// Opens a packet from the peer. A forged one changes nothing.
    pub(super) fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Option<Body<'a>> {
        let peer = !self.side as usize;
        match (self.side, header.share, self.random) {
            (Side::Server, Some(_), _) => open_first(&self.opening.as_ref()?.key, header, packet),
            (Side::Client, Some(random), None) => {
                let keys = derive_keys(self.cipher, &self.secret, &random);
                let body = open(&keys[peer], header, packet)?;
                (self.random, self.keys) = (Some(random), Some(keys));
                Some(body)
            }
            _ => open(&self.keys()?[peer], header, packet),
        }
    }

    fn keys(&mut self) -> Option<&[Key; 2]> {
        let random = self.random.as_ref()?;
        Some(
            self.keys
                .get_or_insert_with(|| derive_keys(self.cipher, &self.secret, random)),
        )
    }

    pub(super) fn shrink(&mut self) {
        self.keys = None;
    }
}

fn mix(seed: Secret, shared: Option<Secret>) -> Secret {
    match shared {
        Some(shared) => kdf::extract(seed.expose(), &[shared.expose()]),
        None => seed,
    }
}

fn derive_keys(cipher: Cipher, secret: &Secret, random: &PublicKey) -> Box<[Key; 2]> {
    let key = |label| Key::new(cipher, &secret.expand(label, random.as_bytes()));
    Box::new([key("minimalt client"), key("minimalt server")])
}

fn open<'a>(key: &Key, header: &Header, packet: &'a mut [u8]) -> Option<Body<'a>> {
    let (clear, sealed) = packet.split_at_mut_checked(header.len())?;
    Body::decode(key.open(header.nonce, clear, sealed).ok()?).ok()
}

/// The share inside must be the one outside, or changing that one would tell a rekey from a new tunnel.
fn open_first<'a>(key: &Key, header: &Header, packet: &'a mut [u8]) -> Option<Body<'a>> {
    let body = open(key, header, packet)?;
    (Some(body.extras.next_tid?.share) == header.share).then_some(body)
}

#[cfg(test)]
impl Epoch {
    pub(crate) fn secret(&self) -> &Secret {
        &self.secret
    }

    pub(crate) fn set_sealed(&mut self, packets: u64) {
        self.sealed = packets;
    }

    /// The next packet, with any plaintext.
    pub(crate) fn seal_plaintext(&mut self, plaintext: &[u8]) -> Vec<u8> {
        let (header, mut packet) = (self.header().0, Vec::new());
        header.encode(&mut packet);
        packet.extend(plaintext);
        self.seal(&header, 0, &mut packet);
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CIPHER: Cipher = Cipher::Aes128Gcm;
    const SHARE: PublicKey = PublicKey([1; 32]);

    /// A first packet whose `nextTid` names `inner`.
    fn first_packet(seed: &Secret, inner: PublicKey) -> (Header, Vec<u8>) {
        let mut client = Epoch::initiate(
            CIPHER,
            1.into(),
            SHARE,
            seed.clone(),
            None,
            &firstflight_testkit::env(1),
        );
        let plaintext = [&[0; 8][..], &[16], inner.as_bytes(), &[0; 33]].concat();
        (client.header().0, client.seal_plaintext(&plaintext))
    }

    #[test]
    fn the_share_inside_must_be_the_one_outside() {
        let seed = Secret::new([2; 32]);
        for (inner, opens) in [(SHARE, true), (PublicKey([3; 32]), false)] {
            let (header, mut packet) = first_packet(&seed, inner);
            assert_eq!(
                FirstPacket::open(CIPHER, &seed, &header, &mut packet).is_some(),
                opens
            );
        }
    }

    #[test]
    fn a_replayed_first_packet_is_answered_under_another_key() {
        let (seed, env) = (Secret::new([2; 32]), firstflight_testkit::env(2));
        let [first, second] = [(); 2].map(|()| {
            let (header, mut packet) = first_packet(&seed, SHARE);
            let (mut server, _) = FirstPacket::open(CIPHER, &seed, &header, &mut packet)
                .unwrap()
                .accept(seed.clone(), None, env.random_bytes());
            server.nonce = 0;
            server.seal_plaintext(&[0; 16])[48..64].to_vec()
        });
        assert_ne!(first, second);
    }
}
