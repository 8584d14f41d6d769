//! The primitives that snow runs on.
//!
//! Unlike snow's own, these erase the private keys that they hold, refuse low-order shares, take
//! their randomness from the caller, and do not repeat work that depends on static keys alone.

use std::sync::{Arc, OnceLock};

use firstflight_session::{Random, Secret, x25519};
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use sha2::{Digest, Sha256};
use snow::{
    Builder, Error,
    params::{CipherChoice, DHChoice, HashChoice, NoiseParams},
    resolvers::CryptoResolver,
    types,
};

use crate::PrivateKey;

/// A static key, which remembers its exchange with the one peer that it expects to meet again.
#[derive(Debug)]
pub(crate) struct Static {
    pub(crate) key: PrivateKey,
    pub(crate) usual_peer: x25519::PublicKey,
    pub(crate) shared: OnceLock<Result<Secret, x25519::LowOrder>>,
}

impl Static {
    /// Pairs `key` with `usual_peer`. Their exchange is computed when it is first needed.
    pub(crate) fn new(key: PrivateKey, usual_peer: x25519::PublicKey) -> Arc<Self> {
        Arc::new(Self {
            key,
            usual_peer,
            shared: OnceLock::new(),
        })
    }

    fn agree(&self, peer: &x25519::PublicKey) -> Result<Secret, x25519::LowOrder> {
        let agree = || self.key.secret.agree(peer);
        if *peer == self.usual_peer {
            self.shared.get_or_init(agree).clone()
        } else {
            agree()
        }
    }
}

/// A builder for `protocol` on these primitives, with its local static key set if there is one.
pub(crate) fn builder<'a>(
    protocol: NoiseParams,
    local: Option<&'a Arc<Static>>,
    random: &Arc<dyn Random>,
) -> Result<Builder<'a>, Error> {
    let resolver = Resolver {
        local: local.cloned(),
        random: random.clone(),
    };
    let builder = Builder::with_resolver(protocol, Box::new(resolver));
    match local {
        Some(local) => builder.local_private_key(local.key.secret.as_secret().expose()),
        None => Ok(builder),
    }
}

struct Resolver {
    local: Option<Arc<Static>>,
    random: Arc<dyn Random>,
}

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn types::Random>> {
        Some(Box::new(Rng(self.random.clone())))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn types::Dh>> {
        (*choice == DHChoice::Curve25519).then(|| Box::new(Dh::Unset(self.local.clone())) as _)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn types::Hash>> {
        (*choice == HashChoice::SHA256).then(|| Box::new(Hash(Sha256::new())) as _)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        (*choice == CipherChoice::AESGCM).then(|| Box::new(Cipher(Secret::new([0; 32]))) as _)
    }
}

struct Rng(Arc<dyn Random>);

impl types::Random for Rng {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.0.fill(bytes);
        Ok(())
    }
}

/// snow makes two of these alike. It calls `set` on the static one and `generate` on the other.
enum Dh {
    Unset(Option<Arc<Static>>),
    Static(Arc<Static>),
    Ephemeral(x25519::SecretKey, x25519::PublicKey),
}

impl types::Dh for Dh {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        32
    }

    fn priv_len(&self) -> usize {
        32
    }

    /// The bytes are those of the key that [`builder`] was given.
    fn set(&mut self, _: &[u8]) {
        if let Self::Unset(Some(local)) = self {
            *self = Self::Static(local.clone());
        }
    }

    fn generate(&mut self, rng: &mut dyn types::Random) -> Result<(), Error> {
        let mut filled = Ok(());
        let secret = x25519::SecretKey::from_secret(Secret::filled_by(|bytes| {
            filled = rng.try_fill_bytes(bytes)
        }));
        filled?;
        let public = secret.public_key();
        *self = Self::Ephemeral(secret, public);
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        match self {
            Self::Unset(_) => &[],
            Self::Static(local) => local.key.public.as_bytes(),
            Self::Ephemeral(_, public) => public.as_bytes(),
        }
    }

    /// Only `Builder::generate_keypair` asks, and this crate never calls that.
    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, peer: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let peer = x25519::PublicKey(*peer.first_chunk().ok_or(Error::Dh)?);
        let shared = match self {
            Self::Unset(_) => return Err(Error::Dh),
            Self::Static(local) => local.agree(&peer),
            Self::Ephemeral(secret, _) => secret.agree(&peer),
        };
        *out.first_chunk_mut().ok_or(Error::Dh)? = *shared.map_err(|_| Error::Dh)?.expose();
        Ok(())
    }
}

struct Hash(Sha256);

impl types::Hash for Hash {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        32
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self, out: &mut [u8]) {
        out[..32].copy_from_slice(&self.0.finalize_reset());
    }
}

/// Half of the keys that snow sets are never used and the rest once, so a schedule is made on use.
struct Cipher(Secret);

impl Cipher {
    fn prepare(&self, counter: u64) -> (LessSafeKey, Nonce) {
        let key =
            UnboundKey::new(&aead::AES_256_GCM, self.0.expose()).expect("the key has 32 bytes");
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&counter.to_be_bytes());
        (LessSafeKey::new(key), Nonce::assume_unique_for_key(nonce))
    }
}

/// snow has checked the lengths of the buffers.
impl types::Cipher for Cipher {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.0 = Secret::new(*key);
    }

    fn encrypt(&self, counter: u64, associated: &[u8], plaintext: &[u8], out: &mut [u8]) -> usize {
        let (key, nonce) = self.prepare(counter);
        let (text, rest) = out.split_at_mut(plaintext.len());
        text.copy_from_slice(plaintext);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::from(associated), text);
        rest[..aead::MAX_TAG_LEN].copy_from_slice(tag.expect("a Noise message is short").as_ref());
        plaintext.len() + aead::MAX_TAG_LEN
    }

    fn decrypt(
        &self,
        counter: u64,
        associated: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (key, nonce) = self.prepare(counter);
        let (ciphertext, tag) = sealed.split_last_chunk().ok_or(Error::Decrypt)?;
        let text = &mut out[..ciphertext.len()];
        text.copy_from_slice(ciphertext);
        let opened = key.open_in_place_separate_tag(
            nonce,
            Aad::from(associated),
            aead::Tag::from(*tag),
            text,
            0..,
        );
        opened.map(|text| text.len()).map_err(|_| Error::Decrypt)
    }
}
