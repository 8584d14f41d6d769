//! Keys, credentials and connections that the tests share.

use std::time::Duration;

use firstflight_record::{Identity, Record};
use firstflight_session::adapter::Negotiated;
use firstflight_session::delivery::NodeId;
use firstflight_session::{HandshakeError, PeerIdentity, Secret};
use firstflight_testkit::{Link, Pair, PairError, SeededRandom, Setup, TestClock};
use optls::x509::Signer;
use optls::{
    CertifiedKey, ClientConfig, Curve, Details, Issuer, Mode, Period, PrivateKey, Psk, Role, Roots,
    ServerConfig, Trust,
};

pub(crate) const NAME: &str = Setup::SERVER_NAME;
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
const ONE_WAY: Duration = Duration::from_millis(50);

pub(crate) fn identity(seed: u8) -> Identity {
    Identity::from_seed(&[seed; 32])
}

pub(crate) fn key(seed: u64) -> PrivateKey {
    PrivateKey::generate_with(Curve::X25519, &SeededRandom::new(seed))
}

pub(crate) fn psk(label: &str, seed: u8) -> Psk {
    Psk::new(label, Secret::new([seed; 32])).unwrap()
}

/// A period of this length around the start of the test clock.
pub(crate) fn period(length: Duration) -> Period {
    Period::starting(TestClock::START, length)
}

pub(crate) fn authority(seed: u8) -> Signer {
    Signer::root("Test root", &identity(seed), period(365 * DAY)).unwrap()
}

pub(crate) fn trust_in(authority: &Signer) -> Trust {
    Trust::default().with_roots(Roots::new(authority.certificates()).unwrap())
}

/// The key with this seed, delegated to by identity 1.
pub(crate) fn delegated(seed: u64, period: Period) -> CertifiedKey {
    let credential =
        Issuer::from(identity(1)).delegate(key(seed).public_key(), Role::Server, period);
    CertifiedKey::new(credential.unwrap(), key(seed)).unwrap()
}

/// A client that trusts identity 1.
pub(crate) fn client(clock: &TestClock) -> ClientConfig {
    ClientConfig::new([identity(1).id()]).with_env(clock.env(100))
}

/// A server that holds identity 1.
pub(crate) fn server(clock: &TestClock) -> ServerConfig {
    ServerConfig::new(identity(1)).with_env(clock.env(200))
}

pub(crate) fn record(server: &ServerConfig, signer: &Identity, period: Period) -> Record {
    Record::builder(NodeId([7; 16]), 1, period.not_before(), period.not_after())
        .section(optls::VERSION, server.record_section().unwrap())
        .sign(&signer.into())
        .unwrap()
}

pub(crate) fn pair(client: &ClientConfig, server: &ServerConfig) -> Pair {
    Pair::new(
        1,
        Link::new(ONE_WAY),
        Setup::new(client.clone(), server.clone()),
    )
}

/// How one request and its reply went.
#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) mode: Mode,
    pub(crate) sent_credential: bool,
    pub(crate) round_trips: u128,
    pub(crate) server: Option<PeerIdentity>,
    pub(crate) client: Option<PeerIdentity>,
}

impl Call {
    pub(crate) fn how(&self) -> (Mode, bool) {
        (self.mode, self.sent_credential)
    }
}

pub(crate) const WITH_CREDENTIAL: (Mode, bool) = (Mode::SemiStatic, true);
pub(crate) const KNOWN_KEY: (Mode, bool) = (Mode::SemiStatic, false);
pub(crate) const RESUMED: (Mode, bool) = (Mode::PskDhe, false);

pub(crate) fn call(client: &ClientConfig, server: &ServerConfig) -> Call {
    let mut pair = pair(client, server);
    let waited = pair.request(b"request", b"reply").unwrap();
    let [(ours, server), (theirs, client)] = [&mut pair.client, &mut pair.server].map(|peer| {
        let session = peer.connection().crypto_session();
        let negotiated = session
            .handshake_data()
            .unwrap()
            .downcast::<Negotiated>()
            .unwrap();
        let identity = session
            .peer_identity()
            .map(|peer| *peer.downcast::<PeerIdentity>().unwrap());
        (*negotiated.details::<Details>().unwrap(), identity)
    });
    assert_eq!(ours, theirs);
    let round_trips = waited.as_millis() / (2 * ONE_WAY).as_millis();
    Call {
        mode: ours.mode,
        sent_credential: ours.sent_credential,
        round_trips,
        server,
        client,
    }
}

/// Why the handshake fails. It must do so within a round trip.
pub(crate) fn refusal(client: &ClientConfig, server: &ServerConfig) -> HandshakeError {
    let mut pair = pair(client, server);
    let error = match pair.connect() {
        Err(PairError::Lost(_, error)) => HandshakeError::from_quinn(&error).unwrap(),
        other => panic!("the handshake gave {other:?}"),
    };
    assert!(pair.elapsed() < 3 * ONE_WAY);
    error
}

pub(crate) fn fixture(name: &str) -> std::path::PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "fixtures", name]
        .iter()
        .collect()
}
