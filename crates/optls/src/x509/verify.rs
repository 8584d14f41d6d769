//! Checks certificate chains. rustls-webpki builds the path and checks names, times and extended
//! key usage. It ignores key usage, so that is checked here.

use firstflight_session::{PeerIdentity, UnixTime};
use rustls::pki_types::{self, CertificateDer, ServerName};
use webpki::EndEntityCert;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::KeyUsage;

use super::{DELEGATION_SCHEMES, DELEGATION_USAGE, delegation_message};
use crate::trust::{Standing, Subject};
use crate::{Curve, Error, Period, PublicKey, Role, Roots};

/// What a certificate's key is used for.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Agree,
    Delegate,
}

/// A certificate that has been read, and not verified.
pub(crate) struct Parsed(pub(super) Certificate);

impl Parsed {
    pub(crate) fn new(der: &[u8]) -> Result<Self, Error> {
        Certificate::from_der(der)
            .map(Self)
            .map_err(|error| Error::invalid("certificate", error))
    }

    pub(super) fn spki(&self) -> Result<Vec<u8>, Error> {
        let info = self.0.tbs_certificate().subject_public_key_info();
        info.to_der()
            .map_err(|error| Error::invalid("certificate", error))
    }

    pub(crate) fn dh_key(&self) -> Result<PublicKey, Error> {
        PublicKey::from_spki(&self.spki()?)
    }

    pub(crate) fn period(&self) -> Period {
        let validity = self.0.tbs_certificate().validity();
        let [start, end] =
            [validity.not_before, validity.not_after].map(|t| UnixTime::new(t.to_unix_duration()));
        Period::new(start, end)
    }

    /// A missing or unreadable extension allows nothing.
    fn allows(&self, usage: impl FnOnce(&KeyUsage) -> bool) -> bool {
        matches!(self.0.tbs_certificate().get_extension(), Ok(Some((_, found))) if usage(&found))
    }

    /// Whether the key is of a kind that cannot sign.
    fn is_x25519(&self) -> bool {
        self.dh_key().is_ok_and(|key| key.curve() == Curve::X25519)
    }

    pub(super) fn check_use(&self, purpose: Use) -> Result<(), Error> {
        let signs = self.allows(KeyUsage::digital_signature);
        let mut extensions = self.0.tbs_certificate().extensions().into_iter().flatten();
        Err(Error::KeyUsage(match purpose {
            Use::Agree if !self.allows(KeyUsage::key_agreement) => "lacks keyAgreement",
            // Otherwise a key that signs would also do Diffie-Hellman with points of a peer's choice.
            Use::Agree if signs && !self.is_x25519() => "has digitalSignature beside keyAgreement",
            Use::Delegate if !signs => "lacks digitalSignature",
            Use::Delegate if !extensions.any(|e| e.extn_id == DELEGATION_USAGE) => {
                "lacks DelegationUsage"
            }
            _ => return Ok(()),
        }))
    }

    /// An authority needs no key usage, but is bound by one that it has (RFC 5280, section 6.1.4).
    fn check_issuer(&self) -> Result<(), Error> {
        match self.0.tbs_certificate().get_extension::<KeyUsage>() {
            Ok(None) => Ok(()),
            _ if self.allows(KeyUsage::key_cert_sign) => Ok(()),
            _ => Err(Error::KeyUsage(
                "is from an authority that lacks keyCertSign",
            )),
        }
    }

    /// Whether this is for a stock TLS verifier to judge.
    #[cfg(feature = "tls")]
    pub(crate) fn is_for_signing(&self) -> bool {
        !self.is_x25519() && self.check_use(Use::Agree).is_err()
    }
}

/// Checks a chain, which is not empty, and the name in it.
pub(crate) fn check(
    roots: &Roots,
    chain: &[CertificateDer<'_>],
    purpose: Use,
    subject: Subject<'_>,
    now: UnixTime,
) -> Result<Standing, Error> {
    let (leaf, parsed, period) = check_path(roots, chain, purpose, subject.role(), now)?;
    let name = match subject {
        Subject::Server(name) => {
            let covered = ServerName::try_from(name.strip_suffix('.').unwrap_or(name))
                .is_ok_and(|name| leaf.verify_is_valid_for_subject_name(&name).is_ok());
            if !covered {
                return Err(Error::WrongName {
                    name: name.to_owned(),
                });
            }
            name.to_owned()
        }
        Subject::Client => match leaf.valid_dns_names().next() {
            Some(name) => name.to_owned(),
            None => parsed.0.tbs_certificate().subject().to_string(),
        },
    };
    if name.is_empty() {
        return Err(Error::invalid(
            "certificate",
            "it has no DNS name and no subject",
        ));
    }
    Ok(Standing {
        peer: PeerIdentity::Name(name),
        period,
    })
}

/// Checks all but the name. It gives the leaf, and the period in which the whole path is valid.
pub(super) fn check_path<'a>(
    roots: &Roots,
    chain: &'a [CertificateDer<'a>],
    purpose: Use,
    role: Role,
    now: UnixTime,
) -> Result<(EndEntityCert<'a>, Parsed, Period), Error> {
    let explain = |error| explain(error, role, now);
    let leaf = EndEntityCert::try_from(&chain[0]).map_err(explain)?;
    let usage = match role {
        Role::Server => webpki::KeyUsage::server_auth(),
        Role::Client => webpki::KeyUsage::client_auth(),
    };
    let time = pki_types::UnixTime::since_unix_epoch(now.since_epoch());
    let path = leaf
        .verify_for_usage(
            webpki::ALL_VERIFICATION_ALGS,
            roots.anchors(),
            &chain[1..],
            time,
            usage,
            None,
            None,
        )
        .map_err(explain)?;

    let parsed = Parsed::new(&chain[0])?;
    parsed.check_use(purpose)?;
    let mut period = parsed.period();
    for issuer in path.intermediate_certificates() {
        let issuer = Parsed::new(&issuer.der())?;
        issuer.check_issuer()?;
        period = period.within(issuer.period());
    }
    Ok((leaf, parsed, period))
}

fn explain(error: webpki::Error, role: Role, now: UnixTime) -> Error {
    let ours = |time: pki_types::UnixTime| UnixTime::from_secs(time.as_secs());
    match error {
        webpki::Error::UnknownIssuer => Error::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => Error::BadSignature,
        webpki::Error::RequiredEkuNotFoundContext(_) => Error::WrongRole(role),
        webpki::Error::CertExpired { not_after, .. } => Error::Expired {
            not_after: ours(not_after),
            now,
        },
        webpki::Error::CertNotValidYet { not_before, .. } => Error::NotYetValid {
            not_before: ours(not_before),
            now,
        },
        webpki::Error::UnsupportedCertVersion => Error::invalid(
            "certificate",
            "it is X.509 version 1 or 2, and version 3 is needed",
        ),
        other => Error::invalid("certificate", other),
    }
}

/// Checks that the key of `leaf` signed a delegation's `statement`.
pub(crate) fn check_delegation(
    leaf: &CertificateDer<'_>,
    scheme: u16,
    statement: &[u8],
    signature: &[u8],
) -> Result<(), Error> {
    let known = DELEGATION_SCHEMES
        .iter()
        .find(|(known, _)| u16::from(*known) == scheme);
    let (_, algorithm) =
        known.ok_or_else(|| Error::invalid("credential", "its signature scheme is unknown"))?;
    EndEntityCert::try_from(leaf)
        .and_then(|leaf| {
            leaf.verify_signature(*algorithm, &delegation_message(statement), signature)
        })
        .map_err(|_| Error::BadSignature)
}
