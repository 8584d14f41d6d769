//! Tests that play a dishonest peer or misuse rustls, and so need the crate's insides.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use firstflight_record::Identity;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{ActiveKeyExchange, CryptoProvider, SupportedKxGroup};
use rustls::{ClientConnection, Connection, ServerConnection, SignatureScheme, sign};

use super::scheme::mac_key;
use super::scope::{self, Scope};
use super::verify::Verifier;
use super::{Client, Scheme, Server, provider};
use crate::credential::Bound;
use crate::{CertifiedKey, Credential, Curve, Error, Issuer, Period, PrivateKey, Role, Trust};

fn identity() -> Identity {
    Identity::from_seed(&[1; 32])
}

fn trust() -> Trust {
    Trust::new([identity().id()])
}

fn signed(key: &PrivateKey, role: Role, bound: Bound) -> Credential {
    Credential::from_bytes(
        &Issuer::from(identity())
            .sign(key.public_key(), role, bound)
            .unwrap(),
    )
    .unwrap()
}

fn for_days(days: u64) -> Bound {
    Bound::Period(Period::from_now(Duration::from_secs(days * 86_400)))
}

fn certified(curve: Curve, role: Role, bound: Bound) -> CertifiedKey {
    let key = PrivateKey::generate(curve);
    CertifiedKey::new(signed(&key, role, bound), key).unwrap()
}

fn stolen(curve: Curve, role: Role) -> CertifiedKey {
    CertifiedKey::mismatched(
        signed(&PrivateKey::generate(curve), role, for_days(1)),
        PrivateKey::generate(curve),
    )
}

/// A bare rustls connection, and the scope that it runs in, if any.
struct End(Connection, Option<Scope>);

impl End {
    fn client(config: rustls::ClientConfig) -> Self {
        let connection = ClientConnection::new(Arc::new(config), "server.test".try_into().unwrap());
        Self(connection.unwrap().into(), Some(Scope::default()))
    }

    fn of(mut client: Client, mut server: Server) -> [Self; 2] {
        let connection = ServerConnection::new(Arc::new(server.rustls_mut().clone()));
        [
            Self::client(client.rustls_mut().clone()),
            Self(connection.unwrap().into(), Some(Scope::default())),
        ]
    }

    fn output(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        while self.0.wants_write() {
            self.0.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    fn input(&mut self, mut bytes: &[u8]) -> Result<(), rustls::Error> {
        while !bytes.is_empty() {
            self.0.read_tls(&mut bytes).unwrap();
            match &mut self.1 {
                Some(scope) => scope.enter(|| self.0.process_new_packets())?,
                None => self.0.process_new_packets()?,
            };
        }
        Ok(())
    }

    fn scope(&self) -> &Scope {
        self.1.as_ref().unwrap()
    }
}

/// Runs the handshake, and then sends a word from the client to the server.
fn talk([client, server]: &mut [End; 2]) -> Result<(), rustls::Error> {
    client.0.writer().write_all(b"word").unwrap();
    for _ in 0..3 {
        server.input(&client.output())?;
        client.input(&server.output())?;
    }
    let mut word = [0; 4];
    server.0.reader().read_exact(&mut word).unwrap();
    assert_eq!(&word, b"word");
    Ok(())
}

fn client_for(scheme: Scheme) -> Client {
    Client::builder(trust()).with_schemes([scheme]).build()
}

/// Our verifier on another provider.
fn client_on(provider: CryptoProvider, scheme: Scheme) -> End {
    let verifier = Verifier::<dyn ServerCertVerifier> {
        trust: trust(),
        schemes: vec![scheme],
        signed: None,
        allows_anonymous: false,
    };
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    End::client(config)
}

fn server_for(scheme: Scheme) -> Server {
    Server::builder(certified(scheme.curve(), Role::Server, for_days(1))).build()
}

#[test]
fn a_wrong_server_key_is_named_in_every_scheme() {
    for scheme in Scheme::ALL {
        let mut ends = End::of(
            client_for(scheme),
            Server::builder(stolen(scheme.curve(), Role::Server)).build(),
        );
        assert!(talk(&mut ends).is_err());
        assert_eq!(ends[1].scope().authentication.server, Some(scheme));
        assert_eq!(ends[0].scope().failure, Some(Error::WrongKey));
    }
}

#[test]
fn a_wrong_client_key_is_named() {
    for curve in [Curve::X25519, Curve::P256] {
        let client = Client::builder(trust())
            .with_key(stolen(curve, Role::Client))
            .build();
        let server = Server::builder(certified(curve, Role::Server, for_days(1)))
            .with_client_auth(trust(), None);
        let mut ends = End::of(client, server.build());
        assert!(talk(&mut ends).is_err());
        assert_eq!(
            ends[0].scope().authentication.client,
            Some(Scheme::for_client(curve))
        );
        assert_eq!(ends[1].scope().failure, Some(Error::WrongKey));
    }
}

#[test]
fn an_over_long_delegation_and_one_for_a_nonce_are_named() {
    let too_long = Error::TooLong {
        seconds: 8 * 86_400,
    };
    for (bound, error) in [
        (for_days(8), too_long),
        (Bound::Nonce([0; 32]), Error::WrongNonce),
    ] {
        let server = Server::builder(certified(Curve::X25519, Role::Server, bound)).build();
        let mut ends = End::of(client_for(Scheme::X25519), server);
        assert!(talk(&mut ends).is_err());
        assert_eq!(ends[0].scope().failure, Some(error));
    }
}

#[test]
fn a_low_order_share_and_a_point_off_the_curve_are_named() {
    let cases = [
        (Scheme::X25519, [0, 29, 0, 32], 0, 32, Error::LowOrder),
        (
            Scheme::P256,
            [0, 23, 0, 65],
            1,
            64,
            Error::BadPoint(Curve::P256),
        ),
    ];
    for (scheme, header, skip, len, error) in cases {
        let spoil = |mut hello: Vec<u8>| {
            let share = hello.windows(4).rposition(|bytes| bytes == header).unwrap() + 4;
            hello[share + skip..][..len].fill(0);
            hello
        };
        let [mut client, mut server] = End::of(client_for(scheme), server_for(scheme));
        assert!(server.input(&spoil(client.output())).is_err());
        assert_eq!(server.scope().failure.as_ref(), Some(&error));

        let [mut client, mut server] = End::of(client_for(scheme), server_for(scheme));
        server.input(&client.output()).unwrap();
        let flight = server.output();
        let hello = &flight[..5 + usize::from(flight[4]) + 256 * usize::from(flight[3])];
        assert!(client.input(&spoil(hello.to_vec())).is_err());
        assert_eq!(client.scope().failure, Some(error));
    }
}

/// A client with rustls's own key schedule can talk exactly when the scheme is not mixed.
#[test]
fn only_a_mixed_scheme_changes_the_master_secret() {
    for scheme in Scheme::ALL {
        let stock = CryptoProvider {
            cipher_suites: vec![rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
            ..(*provider::provider([scheme.curve()])).clone()
        };
        let mut ends = End::of(client_for(scheme), server_for(scheme));
        ends[0] = client_on(stock, scheme);
        let expected = if scheme.is_mixed() {
            Err(rustls::Error::DecryptError)
        } else {
            Ok(())
        };
        assert_eq!(talk(&mut ends), expected);
        assert_eq!(ends[0].scope().authentication.server, Some(scheme));
    }
}

#[test]
fn a_missing_scope_fails_closed() {
    for side in [0, 1] {
        let mut ends = End::of(client_for(Scheme::X25519), server_for(Scheme::X25519));
        ends[side].1 = None;
        assert!(talk(&mut ends).is_err());
        assert!(ends[side].0.is_handshaking());
    }

    // The master secret's hook has no way to fail, so it must not give the unmixed secret.
    let master = || {
        let suite = provider::provider([Curve::X25519]).cipher_suites[0]
            .tls13()
            .unwrap();
        suite
            .hkdf_provider
            .extract_from_zero_ikm(Some(&[1; 32]))
            .expand_block(&[])
            .as_ref()
            .to_vec()
    };
    assert_eq!(
        Scope::default().enter(master),
        Scope::default().enter(master)
    );
    assert_ne!(Scope::default().enter(master), master());
}

#[test]
fn code_points_are_private_and_unknown_to_rustls() {
    for scheme in Scheme::ALL {
        assert!(matches!(
            scheme.code(),
            rustls::SignatureScheme::Unknown(0xfe00..)
        ));
        assert_eq!(Scheme::from_code(scheme.code()), Some(scheme));
    }
}

/// A client's ephemeral key, and the server's public key. It plays both the client's key exchange
/// and the server's signer.
#[derive(Clone, Debug)]
struct Forger(PrivateKey, crate::PublicKey);

impl SupportedKxGroup for Forger {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        Ok(Box::new(provider::Exchange(self.0.clone())))
    }

    fn name(&self) -> rustls::NamedGroup {
        rustls::NamedGroup::X25519
    }
}

impl sign::SigningKey for Forger {
    fn choose_scheme(&self, _: &[SignatureScheme]) -> Option<Box<dyn sign::Signer>> {
        Some(Box::new(self.clone()))
    }

    fn algorithm(&self) -> rustls::SignatureAlgorithm {
        rustls::SignatureAlgorithm::Anonymous
    }
}

impl sign::Signer for Forger {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        scope::with(|scope| {
            let static_secret = self.0.agree(&self.1)?;
            let mac = ring::hmac::sign(&mac_key(&static_secret), message);
            scope.server_used(Scheme::X25519Mixed, static_secret);
            Ok(mac.as_ref().to_vec())
        })
    }

    fn scheme(&self) -> SignatureScheme {
        Scheme::X25519Mixed.code()
    }
}

#[test]
fn a_client_can_make_up_a_whole_transcript_from_the_public_credential() {
    let scheme = Scheme::X25519Mixed;
    let credential = signed(
        &PrivateKey::generate(Curve::X25519),
        Role::Server,
        for_days(1),
    );
    let forger = Forger(PrivateKey::generate(Curve::X25519), credential.public_key());

    let mut server = server_for(scheme);
    let forged = sign::CertifiedKey::new(
        vec![credential.as_bytes().to_vec().into()],
        Arc::new(forger.clone()),
    );
    server.rustls_mut().cert_resolver = Arc::new(sign::SingleCertAndKey::from(forged));
    let mut ends = End::of(client_for(scheme), server);
    let own_key = CryptoProvider {
        kx_groups: vec![Box::leak(Box::new(forger))],
        ..(*provider::provider([])).clone()
    };
    ends[0] = client_on(own_key, scheme);

    talk(&mut ends).unwrap();
    let how = &ends[0].scope().authentication;
    assert_eq!(
        (how.server, &how.peer),
        (Some(scheme), &Some(identity().id().into()))
    );
}

#[test]
fn the_plug_in_shows_no_clients_credential_on_the_wire() {
    let key = certified(Curve::X25519, Role::Client, for_days(1));
    let public = key.credential().public_key();
    let server = Server::builder(certified(Curve::X25519, Role::Server, for_days(1)));
    let [mut client, mut server] = End::of(
        Client::builder(trust()).with_key(key).build(),
        server.with_client_auth(trust(), None).build(),
    );
    let mut wire = Vec::new();
    for _ in 0..3 {
        let bytes = client.output();
        server.input(&bytes).unwrap();
        wire.extend(bytes);
        client.input(&server.output()).unwrap();
    }
    assert_eq!(
        server.scope().authentication.peer,
        Some(identity().id().into())
    );

    let shows = |part: &[u8]| wire.windows(part.len()).any(|seen| seen == part);
    assert!(shows(b"server.test"));
    assert!(!shows(public.as_bytes()) && !shows(identity().id().as_bytes()));
}
