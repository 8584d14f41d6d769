//! ML-KEM-768 on byte strings, for the post-quantum option.

use firstflight_session::{ErrorKind, HandshakeError, Random, Secret};
use ml_kem::{Decapsulate, DecapsulationKey768, EncapsulationKey768, KeyExport};
use zeroize::{Zeroize, Zeroizing};

pub(crate) const SEED_LEN: usize = 64;
pub(crate) const PUBLIC_KEY_LEN: usize = 1184;
pub(crate) const CIPHERTEXT_LEN: usize = 1088;

pub(crate) struct SecretKey(Box<DecapsulationKey768>);

impl SecretKey {
    pub(crate) fn generate(random: &dyn Random) -> Self {
        let mut seed = Zeroizing::new([0; SEED_LEN]);
        random.fill(&mut *seed);
        Self::from_seed(&seed)
    }

    pub(crate) fn from_seed(seed: &[u8; SEED_LEN]) -> Self {
        Self(Box::new(DecapsulationKey768::from_seed((*seed).into())))
    }

    pub(crate) fn public_key(&self) -> Vec<u8> {
        self.0.encapsulation_key().to_bytes().to_vec()
    }

    /// A changed ciphertext gives an unrelated secret.
    pub(crate) fn decapsulate(&self, ciphertext: &[u8]) -> Result<Secret, HandshakeError> {
        let ciphertext = ciphertext
            .try_into()
            .map_err(|_| unusable("the ML-KEM ciphertext has the wrong length"))?;
        Ok(into_secret(&mut self.0.decapsulate(ciphertext)))
    }
}

pub(crate) fn encapsulate(
    public_key: &[u8],
    random: &dyn Random,
) -> Result<(Vec<u8>, Secret), HandshakeError> {
    let key = public_key
        .try_into()
        .ok()
        .and_then(|key| EncapsulationKey768::new(key).ok());
    let key = key.ok_or_else(|| unusable("the ML-KEM key is invalid"))?;
    let (ciphertext, mut shared) =
        key.encapsulate_deterministic(Secret::random(random).expose().into());
    Ok((ciphertext.to_vec(), into_secret(&mut shared)))
}

fn into_secret(shared: &mut [u8]) -> Secret {
    let secret = Secret::filled_by(|bytes| bytes.copy_from_slice(shared));
    shared.zeroize();
    secret
}

fn unusable(detail: &'static str) -> HandshakeError {
    HandshakeError::new(ErrorKind::WeakKey, detail)
}
