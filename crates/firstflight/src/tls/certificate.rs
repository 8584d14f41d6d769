//! Turns a credential into a certificate chain, and a peer's chain back into its ids.

use std::sync::Arc;

use firstflight_record::{Chain, Credential, Id, Signer};
use firstflight_session::codec::Reader;
use rustls::{
    CertificateError, SignatureAlgorithm, SignatureScheme,
    client::ResolvesClientCert,
    pki_types::CertificateDer,
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::{self, CertifiedKey},
};

/// What precedes the key in an Ed25519 `SubjectPublicKeyInfo` (RFC 8410).
const ED25519_PREFIX: [u8; 12] = [
    0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00,
];

/// The signing key in `leaf`, and the identity that `rest` delegates to it from.
pub(crate) fn chain_of(
    leaf: &CertificateDer<'_>,
    rest: &[CertificateDer<'_>],
) -> Result<Chain, rustls::Error> {
    let info = ParsedCertificate::try_from(leaf)?.subject_public_key_info();
    let key = info
        .strip_prefix(&ED25519_PREFIX)
        .and_then(|key| Id::from_bytes(key.try_into().ok()?).ok());
    let key = key.ok_or(CertificateError::UnknownIssuer)?;
    let Some(delegation) = rest.first() else {
        return Ok(key.into());
    };
    let chain = Reader::whole(delegation, "delegation", Chain::decode)
        .ok()
        .filter(|chain| chain.signing_key() == key);
    Ok(chain.ok_or(CertificateError::BadSignature)?)
}

#[derive(Debug)]
pub(super) struct Presenter {
    credential: Credential,
    leaf: CertificateDer<'static>,
    key: Arc<Key>,
}

impl Presenter {
    pub(super) fn new(credential: Credential) -> Result<Self, rcgen::Error> {
        let key = Arc::new(Key {
            id: credential.signing_key(),
            signer: credential.signer().clone(),
        });
        let mut parameters = rcgen::CertificateParams::default();
        parameters.serial_number = Some(1.into());
        parameters
            .distinguished_name
            .push(rcgen::DnType::CommonName, key.id.to_string());
        parameters.key_identifier_method =
            rcgen::KeyIdMethod::PreSpecified(key.id.as_bytes()[..20].to_vec());
        Ok(Self {
            leaf: parameters.self_signed(&*key)?.into(),
            credential,
            key,
        })
    }

    /// Made for each handshake, because the delegation can be renewed at any time.
    fn certified_key(&self) -> Arc<CertifiedKey> {
        let mut entries = vec![self.leaf.clone()];
        let chain = self.credential.chain();
        if chain.delegation().is_some() {
            let mut bytes = Vec::new();
            chain.encode(&mut bytes);
            entries.push(bytes.into());
        }
        Arc::new(CertifiedKey::new(entries, self.key.clone()))
    }
}

impl ResolvesServerCert for Presenter {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.certified_key())
    }
}

impl ResolvesClientCert for Presenter {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.certified_key())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// A [`Signer`] as rcgen and rustls each want one.
#[derive(Clone, Debug)]
struct Key {
    id: Id,
    signer: Arc<dyn Signer>,
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        self.id.as_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        sign::Signer::sign(self, message).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}

impl sign::SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn sign::Signer>> {
        offered
            .contains(&SignatureScheme::ED25519)
            .then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl sign::Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature = self
            .signer
            .sign(message)
            .inspect_err(|error| tracing::error!(%error, "cannot sign for TLS"));
        Ok(signature
            .map_err(|_| rustls::Error::General("the signer failed".into()))?
            .as_bytes()
            .to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}
