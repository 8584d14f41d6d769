//! Lays out and signs a version 3 certificate with x509-cert, for any key that rustls can sign with.

use std::error::Error as StdError;
use std::net::IpAddr;

use firstflight_session::{Random, SystemRandom, kdf};
use rustls::SignatureScheme;
use rustls::pki_types::{CertificateDer, DnsName, alg_id};
use rustls::sign::SigningKey;
use x509_cert::builder::profile::BuilderProfile;
use x509_cert::builder::{self, Builder, CertificateBuilder};
use x509_cert::der::asn1::{BitString, Ia5String, Null, OctetString};
use x509_cert::der::oid::db::rfc5280::{ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH};
use x509_cert::der::{DateTime, Decode, Document, Encode, Header, Tag};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages,
    SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{
    self, AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned, SubjectPublicKeyInfoRef,
};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate};

use super::{DELEGATION_USAGE, Use};
use crate::{Error, Period, Role};

/// What a new certificate says of its key.
pub(super) enum Profile<'a> {
    Root {
        name: &'a str,
    },
    Leaf {
        names: Vec<GeneralName>,
        role: Role,
        purpose: Use,
    },
}

/// Reads DNS names, which may start with `*.`, and IP addresses.
pub(super) fn parse_names(names: &[&str]) -> Result<Vec<GeneralName>, Error> {
    if names.is_empty() {
        return Err(Error::Invalid(
            "a certificate needs at least one name".into(),
        ));
    }
    let parse = |name: &str| {
        if let Ok(address) = name.parse::<IpAddr>() {
            return Some(address.into());
        }
        let name = name.strip_suffix('.').unwrap_or(name);
        DnsName::try_from(name.strip_prefix("*.").unwrap_or(name)).ok()?;
        Ia5String::new(name).ok().map(GeneralName::DnsName)
    };
    let refuse = |name| Error::Invalid(format!("{name:?} is not a DNS name or an IP address"));
    names
        .iter()
        .map(|name| parse(name).ok_or_else(|| refuse(name)))
        .collect()
}

/// Certifies `spki` with `key`, whose own certificate is `issuer` unless this is a root.
pub(super) fn certificate(
    profile: Profile<'_>,
    spki: &[u8],
    period: Period,
    issuer: Option<&Certificate>,
    key: &dyn SigningKey,
) -> Result<CertificateDer<'static>, Error> {
    if period.not_after() <= period.not_before() {
        return Err(Error::EmptyPeriod);
    }
    let algorithms = [
        (SignatureScheme::ED25519, alg_id::ED25519),
        (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
        (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
        (SignatureScheme::RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    ];
    let (signer, algorithm) = algorithms
        .into_iter()
        .find_map(|(scheme, algorithm)| Some((key.choose_scheme(&[scheme])?, algorithm)))
        .ok_or_else(|| Error::Sign("the key is of an unsupported kind".into()))?;

    let build = || -> Result<_, Box<dyn StdError>> {
        let header = Header::new(Tag::Sequence, algorithm.len().try_into()?).to_der()?;
        let described = Described {
            algorithm: AlgorithmIdentifierOwned::from_der(&[&header, &algorithm[..]].concat())?,
            spki: Document::from_der(issuer.map(spki_of).transpose()?.as_deref().unwrap_or(spki))?,
        };
        let mut builder = lay_out(profile, spki, period, issuer)?;
        let signature = signer.sign(&builder.finalize(&described)?)?;
        Ok(builder
            .assemble(BitString::from_bytes(&signature)?, &described)?
            .to_der()?)
    };
    build()
        .map(Into::into)
        .map_err(|error| Error::Sign(error.to_string()))
}

fn spki_of(certificate: &Certificate) -> x509_cert::der::Result<Vec<u8>> {
    certificate
        .tbs_certificate()
        .subject_public_key_info()
        .to_der()
}

fn lay_out(
    profile: Profile<'_>,
    spki: &[u8],
    period: Period,
    issuer: Option<&Certificate>,
) -> Result<CertificateBuilder<Names>, Box<dyn StdError>> {
    let issuer = issuer.map(Certificate::tbs_certificate);
    let subject = match &profile {
        Profile::Root { name } => {
            let escaped: String = name.bytes().map(|byte| format!("\\{byte:02x}")).collect();
            format!("CN={escaped}").parse()?
        }
        // A leaf's names are in its critical subjectAltName alone (RFC 5280, section 4.1.2.6).
        Profile::Leaf { .. } => Name::default(),
    };
    let names = Names {
        issuer: issuer.map_or(&subject, TbsCertificate::subject).clone(),
        subject,
    };
    let mut serial = [0; 16];
    SystemRandom.fill(&mut serial);
    serial[0] = serial[0] & 0x7f | 0x40;
    let time = |time: firstflight_session::UnixTime| {
        DateTime::from_unix_duration(time.since_epoch()).map(Time::from)
    };
    let validity = Validity::new(time(period.not_before())?, time(period.not_after())?);
    let mut builder = CertificateBuilder::new(
        names,
        SerialNumber::new(&serial)?,
        validity,
        SubjectPublicKeyInfoOwned::from_der(spki)?,
    )?;

    match profile {
        Profile::Root { .. } => {
            builder.add_extension((
                true,
                &BasicConstraints {
                    ca: true,
                    path_len_constraint: None,
                },
            ))?;
            builder
                .add_extension((true, &KeyUsage(KeyUsages::KeyCertSign | KeyUsages::CRLSign)))?;
            let key_id = OctetString::new(&kdf::hash("optls key identifier", &[spki])[..20])?;
            builder.add_extension((false, &SubjectKeyIdentifier(key_id)))?;
        }
        Profile::Leaf {
            names,
            role,
            purpose,
        } => {
            let usage = match purpose {
                Use::Agree => KeyUsages::KeyAgreement,
                Use::Delegate => {
                    builder.add_extension((DELEGATION_USAGE, false, &Null))?;
                    KeyUsages::DigitalSignature
                }
            };
            let extended = match role {
                Role::Server => ID_KP_SERVER_AUTH,
                Role::Client => ID_KP_CLIENT_AUTH,
            };
            builder.add_extension((true, &KeyUsage(usage.into())))?;
            builder.add_extension((false, &ExtendedKeyUsage(vec![extended])))?;
            builder.add_extension((true, &SubjectAltName(names)))?;
        }
    }
    if let Some(Ok(Some((_, SubjectKeyIdentifier(key_id))))) =
        issuer.map(TbsCertificate::get_extension)
    {
        let authority = AuthorityKeyIdentifier {
            key_identifier: Some(key_id),
            ..Default::default()
        };
        builder.add_extension((false, &authority))?;
    }
    Ok(builder)
}

/// A builder profile that gives the two names and adds no extension.
struct Names {
    issuer: Name,
    subject: Name,
}

impl BuilderProfile for Names {
    fn get_issuer(&self, _: &Name) -> Name {
        self.issuer.clone()
    }

    fn get_subject(&self) -> Name {
        self.subject.clone()
    }

    fn build_extensions(
        &self,
        _: SubjectPublicKeyInfoRef<'_>,
        _: SubjectPublicKeyInfoRef<'_>,
        _: &TbsCertificate,
    ) -> builder::Result<Vec<Extension>> {
        Ok(Vec::new())
    }
}

/// The public facts of a rustls key, in the traits that x509-cert asks of a signer.
#[derive(Clone)]
struct Described {
    algorithm: AlgorithmIdentifierOwned,
    spki: Document,
}

impl signature::Keypair for Described {
    type VerifyingKey = Self;

    fn verifying_key(&self) -> Self {
        self.clone()
    }
}

impl spki::EncodePublicKey for Described {
    fn to_public_key_der(&self) -> spki::Result<Document> {
        Ok(self.spki.clone())
    }
}

impl spki::DynSignatureAlgorithmIdentifier for Described {
    fn signature_algorithm_identifier(&self) -> spki::Result<AlgorithmIdentifierOwned> {
        Ok(self.algorithm.clone())
    }
}
