//! X25519MLKEM768 for rustls, on the ML-KEM and X25519 code that this project's handshakes use.
//!
//! In both shares and in the secret, the ML-KEM part comes first.

use firstflight_session::{Env, Secret, SystemRandom};
use ml_kem::{Decapsulate, DecapsulationKey768, EncapsulationKey768, KeyExport};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved};

use super::provider::X25519;

const INVALID: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

#[derive(Debug)]
pub(super) struct X25519MlKem768;

impl SupportedKxGroup for X25519MlKem768 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let classical = X25519.start()?;
        let key = DecapsulationKey768::from_seed(Env::default().random_bytes::<64>().into());
        let share = [&key.encapsulation_key().to_bytes()[..], classical.pub_key()].concat();
        Ok(Box::new(Exchange {
            classical,
            key,
            share,
        }))
    }

    fn start_and_complete(&self, peer: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (key, share) = peer.split_last_chunk::<32>().ok_or(INVALID)?;
        let key = key.try_into().map_err(|_| INVALID)?;
        let (ciphertext, shared) = EncapsulationKey768::new(key)
            .map_err(|_| INVALID)?
            .encapsulate_deterministic(Secret::random(&SystemRandom).expose().into());
        let classical = X25519.start_and_complete(share)?;
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: [&ciphertext[..], &classical.pub_key].concat(),
            secret: join(&shared, &classical.secret),
        })
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

struct Exchange {
    classical: Box<dyn ActiveKeyExchange>,
    key: DecapsulationKey768,
    share: Vec<u8>,
}

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let (ciphertext, share) = peer.split_last_chunk::<32>().ok_or(INVALID)?;
        let ciphertext = ciphertext.try_into().map_err(|_| INVALID)?;
        let shared = self.key.decapsulate(ciphertext);
        Ok(join(&shared, &self.classical.complete(share)?))
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

fn join(post_quantum: &[u8], classical: &SharedSecret) -> SharedSecret {
    [post_quantum, classical.secret_bytes()].concat().into()
}
