//! Chooses our credential and "signs" with it: the signature is a MAC keyed from our static key
//! and the peer's ephemeral share.

use std::sync::{Arc, PoisonError, RwLock};

use ring::hmac;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::{SignatureAlgorithm, SignatureScheme, sign};

use super::scheme::{Scheme, mac_key};
use super::{provider, scope};
use crate::{CertifiedKey, Curve, Error, Role};

/// At most one credential for each curve, replaceable while in use.
#[derive(Debug, Default)]
pub(super) struct Keys(RwLock<Vec<CertifiedKey>>);

impl Keys {
    pub(super) fn replace(&self, key: CertifiedKey) {
        let mut keys = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match keys.iter_mut().find(|old| old.curve() == key.curve()) {
            Some(old) => *old = key,
            None => keys.push(key),
        }
    }

    pub(super) fn curves(&self) -> Vec<Curve> {
        let keys = self.0.read().unwrap_or_else(PoisonError::into_inner);
        keys.iter().map(CertifiedKey::curve).collect()
    }

    fn prover(&self, scheme: Scheme, role: Role) -> Option<Arc<sign::CertifiedKey>> {
        let keys = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let key = keys
            .iter()
            .find(|key| key.curve() == scheme.curve())?
            .clone();
        let chain = match key.credential().certificates() {
            Some(chain) => chain.to_vec(),
            None => vec![CertificateDer::from(key.credential().as_bytes().to_vec())],
        };
        let prover = Prover { key, scheme, role };
        Some(Arc::new(sign::CertifiedKey::new(chain, Arc::new(prover))))
    }
}

#[derive(Debug)]
pub(super) struct ServerResolver {
    pub(super) keys: Arc<Keys>,
    pub(super) schemes: Vec<Scheme>,
    pub(super) signed: Option<Arc<dyn ResolvesServerCert>>,
}

impl ResolvesServerCert for ServerResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<sign::CertifiedKey>> {
        // The client's order of groups comes first, since it sent a share for its first group.
        let chosen = hello
            .named_groups()
            .unwrap_or_default()
            .iter()
            .find_map(|&group| {
                self.schemes
                    .iter()
                    .filter(|scheme| provider::group(scheme.curve()) == group)
                    .filter(|scheme| hello.signature_schemes().contains(&scheme.code()))
                    .find_map(|&scheme| {
                        Some((scheme.curve(), self.keys.prover(scheme, Role::Server)?))
                    })
            });
        scope::with(|scope| {
            scope.curve = chosen.as_ref().map(|(curve, _)| *curve);
            match chosen.is_some() || self.signed.is_some() {
                true => Ok(()),
                false => Err(Error::NoCommonScheme),
            }
        })
        .ok()?;
        match chosen {
            Some((_, prover)) => Some(prover),
            None => self.signed.as_ref()?.resolve(hello),
        }
    }
}

#[derive(Debug)]
pub(super) struct ClientResolver(pub(super) Arc<Keys>);

impl ResolvesClientCert for ClientResolver {
    fn resolve(&self, _: &[&[u8]], offered: &[SignatureScheme]) -> Option<Arc<sign::CertifiedKey>> {
        let share = scope::with(|scope| Ok(scope.peer_share)).ok()??;
        let scheme = Scheme::for_client(share.curve());
        offered
            .contains(&scheme.code())
            .then(|| self.0.prover(scheme, Role::Client))?
    }

    fn has_certs(&self) -> bool {
        !self.0.curves().is_empty()
    }
}

#[derive(Clone, Debug)]
struct Prover {
    key: CertifiedKey,
    scheme: Scheme,
    role: Role,
}

impl sign::SigningKey for Prover {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn sign::Signer>> {
        offered
            .contains(&self.scheme.code())
            .then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        // Only TLS 1.2 looks at this. 224 is the first value for private use.
        SignatureAlgorithm::Unknown(224)
    }
}

impl sign::Signer for Prover {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        scope::with(|scope| {
            let share = scope.peer_share.ok_or(Error::NoCommonScheme)?;
            let static_secret = self.key.key().agree(&share)?;
            let mac = hmac::sign(&mac_key(&static_secret), message);
            match self.role {
                Role::Server => scope.server_used(self.scheme, static_secret),
                Role::Client => scope.authentication.client = Some(self.scheme),
            }
            Ok(mac.as_ref().to_vec())
        })
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme.code()
    }
}
