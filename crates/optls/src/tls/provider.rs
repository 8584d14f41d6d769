//! A rustls crypto provider whose key exchange can be used twice and whose master secret can take
//! the static secret. Everything else is rustls's own provider on ring.

use std::sync::{Arc, LazyLock};

use firstflight_session::{Secret, SystemRandom};
use rustls::crypto::tls13::{Hkdf, HkdfExpander, OkmBlock};
use rustls::crypto::{
    ActiveKeyExchange, CipherSuiteCommon, CryptoProvider, SharedSecret, SupportedKxGroup, hmac,
};
use rustls::{NamedGroup, ProtocolVersion, SupportedCipherSuite, Tls13CipherSuite};

use super::scope;
use crate::{Curve, PrivateKey, PublicKey};

/// The provider, with `curves` as its groups in that order.
#[allow(
    deprecated,
    reason = "ring has no post-quantum group, and neither has the draft"
)]
pub(super) fn provider(curves: impl IntoIterator<Item = Curve>) -> Arc<CryptoProvider> {
    let mut kx_groups: Vec<&'static dyn SupportedKxGroup> = Vec::new();
    for curve in curves {
        if kx_groups.iter().all(|known| known.name() != group(curve)) {
            kx_groups.push(match curve {
                Curve::X25519 => &Group(Curve::X25519),
                Curve::P256 => &Group(Curve::P256),
            });
        }
    }
    Arc::new(CryptoProvider {
        cipher_suites: SUITES.iter().map(SupportedCipherSuite::Tls13).collect(),
        kx_groups,
        ..rustls::crypto::ring::default_provider()
    })
}

pub(super) fn group(curve: Curve) -> NamedGroup {
    match curve {
        Curve::X25519 => NamedGroup::X25519,
        Curve::P256 => NamedGroup::secp256r1,
    }
}

#[derive(Debug)]
struct Group(Curve);

impl SupportedKxGroup for Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        Ok(Box::new(Exchange(PrivateKey::generate(self.0))))
    }

    fn name(&self) -> NamedGroup {
        group(self.0)
    }

    /// A rustls server picks its certificate first and then asks this of every group. Only the
    /// group of the chosen credential says yes, so the two always agree.
    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        let chosen = scope::with(|scope| Ok(scope.curve)).unwrap_or(None);
        version == ProtocolVersion::TLSv1_3 && chosen.is_none_or(|curve| curve == self.0)
    }
}

pub(super) struct Exchange(pub(super) PrivateKey);

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, peer_share: &[u8]) -> Result<SharedSecret, rustls::Error> {
        scope::with(|scope| {
            let peer_share = PublicKey::from_bytes(self.0.public_key().curve(), peer_share)?;
            let secret = self.0.agree(&peer_share)?;
            scope.ephemeral = Some(self.0);
            scope.peer_share = Some(peer_share);
            Ok(SharedSecret::from(&secret.expose()[..]))
        })
    }

    fn pub_key(&self) -> &[u8] {
        self.0.public.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        group(self.0.public_key().curve())
    }
}

fn stock_suites() -> impl Iterator<Item = &'static Tls13CipherSuite> {
    use rustls::crypto::ring::cipher_suite::*;
    [
        TLS13_AES_128_GCM_SHA256,
        TLS13_AES_256_GCM_SHA384,
        TLS13_CHACHA20_POLY1305_SHA256,
    ]
    .into_iter()
    .filter_map(|suite| suite.tls13())
}

static HKDFS: LazyLock<Vec<Mixing>> = LazyLock::new(|| {
    stock_suites()
        .map(|suite| Mixing(suite.hkdf_provider))
        .collect()
});

static SUITES: LazyLock<Vec<Tls13CipherSuite>> = LazyLock::new(|| {
    stock_suites()
        .zip(HKDFS.iter())
        .map(|(stock, hkdf_provider)| Tls13CipherSuite {
            common: CipherSuiteCommon { ..stock.common },
            hkdf_provider,
            ..*stock
        })
        .collect()
});

/// An HKDF that puts the static secret where TLS 1.3 puts zeros into the master secret.
struct Mixing(&'static dyn Hkdf);

impl Hkdf for Mixing {
    fn extract_from_zero_ikm(&self, salt: Option<&[u8]>) -> Box<dyn HkdfExpander> {
        // The early secret has no salt. The only other extraction from zeros is the master secret.
        if salt.is_none() {
            return self.0.extract_from_zero_ikm(salt);
        }
        match scope::with(|scope| Ok(scope.master_input.take())) {
            Ok(Some(static_secret)) => self.0.extract_from_secret(salt, static_secret.expose()),
            Ok(None) => self.0.extract_from_zero_ikm(salt),
            // This hook cannot return an error, so it fails closed with keys that no peer shares.
            Err(_) => self
                .0
                .extract_from_secret(salt, Secret::random(&SystemRandom).expose()),
        }
    }

    fn extract_from_secret(&self, salt: Option<&[u8]>, secret: &[u8]) -> Box<dyn HkdfExpander> {
        self.0.extract_from_secret(salt, secret)
    }

    fn expander_for_okm(&self, okm: &OkmBlock) -> Box<dyn HkdfExpander> {
        self.0.expander_for_okm(okm)
    }

    fn hmac_sign(&self, key: &OkmBlock, message: &[u8]) -> hmac::Tag {
        self.0.hmac_sign(key, message)
    }
}
