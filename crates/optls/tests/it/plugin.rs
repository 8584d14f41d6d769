//! The rustls plug-in, over TCP and under quinn. Every test asserts the scheme that was negotiated.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use firstflight_session::{Clock, ErrorKind, HandshakeError, PeerIdentity, SystemClock};
use firstflight_testkit::{Link, Pair, PairError, Setup, tls};
use optls::tls::{Authentication, Client, Scheme, Server};
use optls::x509::Signer;
use optls::{CertifiedKey, Curve, Error, Issuer, Period, PrivateKey, Role, Roots, Trust};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::server::{ServerSessionMemoryCache, WebPkiClientVerifier};
use rustls::{HandshakeKind, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{DAY, NAME, fixture, identity, trust_in};

static ROOT: LazyLock<Signer> =
    LazyLock::new(|| Signer::root("Root", &identity(1), Period::from_now(DAY)).unwrap());

fn trust() -> Trust {
    trust_in(&ROOT)
}

fn certified(curve: Curve, name: &str, role: Role) -> CertifiedKey {
    let key = PrivateKey::generate(curve);
    CertifiedKey::new(
        ROOT.certify(key.public_key(), &[name], role, Period::from_now(DAY))
            .unwrap(),
        key,
    )
    .unwrap()
}

fn server_on(curve: Curve) -> optls::tls::ServerBuilder {
    Server::builder(certified(curve, NAME, Role::Server))
}

fn signer(role: Role) -> Signer {
    ROOT.certify_signer(&identity(5), &[NAME], role, Period::from_now(DAY))
        .unwrap()
}

fn roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(ROOT.certificates()[0].clone()).unwrap();
    Arc::new(roots)
}

fn stock_client() -> rustls::ConfigBuilder<rustls::ClientConfig, rustls::client::WantsClientCert> {
    let builder = rustls::ClientConfig::builder_with_provider(Arc::new(tls::provider()));
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots())
}

fn stock_verifier() -> Arc<WebPkiServerVerifier> {
    WebPkiServerVerifier::builder_with_provider(roots(), Arc::new(tls::provider()))
        .build()
        .unwrap()
}

/// Echoes a word through a pipe so narrow that each handshake takes many polls.
async fn over_pipe(
    client: &Client,
    server: &Server,
) -> (io::Result<Authentication>, io::Result<Authentication>) {
    let (near, far) = duplex(64);
    tokio::join!(ask(client, near), answer(server, far))
}

async fn ask(
    client: &Client,
    stream: impl AsyncReadExt + AsyncWriteExt + Unpin,
) -> io::Result<Authentication> {
    let (mut stream, how) = client.connect(NAME, stream).await?;
    stream.write_u32(7).await?;
    stream.flush().await?;
    assert_eq!(stream.read_u32().await?, 7);
    Ok(how)
}

async fn answer(
    server: &Server,
    stream: impl AsyncReadExt + AsyncWriteExt + Unpin,
) -> io::Result<Authentication> {
    let (mut stream, how) = server.accept(stream).await?;
    let word = stream.read_u32().await?;
    stream.write_u32(word).await?;
    stream.flush().await?;
    Ok(how)
}

async fn over_tcp(
    client: &Client,
    server: &Server,
) -> (io::Result<Authentication>, io::Result<Authentication>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    let (far, client, server) = (
        listener.accept().await.unwrap().0,
        client.clone(),
        server.clone(),
    );
    let asking = tokio::spawn(async move { ask(&client, near).await });
    let answering = tokio::spawn(async move { answer(&server, far).await });
    (asking.await.unwrap(), answering.await.unwrap())
}

fn cause(result: io::Result<Authentication>) -> Error {
    result.unwrap_err().downcast().unwrap()
}

fn under_quinn(client: &Client, server: &Server) -> Pair {
    let (client, server) = (
        quinn::ClientConfig::new(client.quic()),
        quinn::ServerConfig::with_crypto(server.quic()),
    );
    Pair::new(
        1,
        Link::new(Duration::from_millis(5)),
        Setup::from_quinn(Default::default(), client, server),
    )
}

fn quinn_view(peer: &mut firstflight_testkit::Peer) -> Option<Authentication> {
    Some(
        *peer
            .connection()
            .crypto_session()
            .peer_identity()?
            .downcast()
            .ok()?,
    )
}

#[tokio::test]
async fn every_scheme_works_over_tcp_and_under_quinn_with_and_without_client_authentication() {
    for scheme in Scheme::ALL {
        for mutual in [false, true] {
            let mut client = Client::builder(trust())
                .with_schemes([scheme])
                .with_alpns(["echo"]);
            let mut server =
                server_on(Curve::X25519).with_key(certified(Curve::P256, NAME, Role::Server));
            if mutual {
                client = client.with_key(certified(scheme.curve(), "client.test", Role::Client));
                server = server.with_client_auth(trust(), None);
            }
            let (client, server) = (client.build(), server.with_alpns(["echo"]).build());

            let (ours, theirs) = over_tcp(&client, &server).await;
            let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
            let unmixed = if scheme.curve() == Curve::P256 {
                Scheme::P256
            } else {
                Scheme::X25519
            };
            for how in [&ours, &theirs] {
                assert_eq!(
                    (how.server, how.client),
                    (Some(scheme), mutual.then_some(unmixed))
                );
            }
            assert_eq!(ours.peer, Some(PeerIdentity::Name(NAME.into())));
            assert_eq!(
                theirs.peer,
                mutual.then(|| PeerIdentity::Name("client.test".into()))
            );

            let mut pair = under_quinn(&client, &server);
            pair.request(b"request", b"reply").unwrap();
            assert_eq!(quinn_view(&mut pair.client), Some(ours));
            assert_eq!(quinn_view(&mut pair.server), mutual.then_some(theirs));
        }
    }
}

#[tokio::test]
async fn handshakes_that_take_turns_on_one_thread_keep_their_own_secrets() {
    let server = server_on(Curve::X25519)
        .with_key(certified(Curve::P256, NAME, Role::Server))
        .build();
    let [a, b, c, d] =
        Scheme::ALL.map(|scheme| Client::builder(trust()).with_schemes([scheme]).build());
    let all = tokio::join!(
        over_pipe(&a, &server),
        over_pipe(&b, &server),
        over_pipe(&c, &server),
        over_pipe(&d, &server)
    );
    assert_eq!(
        <[_; 4]>::from(all).map(|(ours, _)| ours.unwrap().server),
        Scheme::ALL.map(Some)
    );
}

#[tokio::test]
async fn the_group_follows_the_credential_even_if_that_takes_a_retry() {
    let (client, server) = (
        Client::builder(trust()).build(),
        server_on(Curve::P256).build(),
    );
    let (near, far) = duplex(4096);
    let ((stream, how), _) =
        tokio::try_join!(client.connect(NAME, near), server.accept(far)).unwrap();
    assert_eq!(how.server, Some(Scheme::P256Mixed));
    assert_eq!(
        stream.get_ref().1.handshake_kind(),
        Some(HandshakeKind::FullWithHelloRetryRequest)
    );
    under_quinn(&client, &server)
        .request(b"request", b"reply")
        .unwrap();
}

#[tokio::test]
async fn delegations_by_an_identity_and_by_a_certificate_work() {
    let trust = Trust::new([identity(2).id()]).with_roots(Roots::new(ROOT.certificates()).unwrap());
    let delegate = |issuer: Issuer, role| {
        let key = PrivateKey::generate(Curve::X25519);
        CertifiedKey::new(
            issuer
                .delegate(key.public_key(), role, Period::from_now(DAY))
                .unwrap(),
            key,
        )
        .unwrap()
    };
    let client = Client::builder(trust.clone())
        .with_key(delegate(identity(2).into(), Role::Client))
        .build();
    let server = Server::builder(delegate(signer(Role::Server).into(), Role::Server))
        .with_client_auth(trust, None);
    let (ours, theirs) = over_tcp(&client, &server.build()).await;
    let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
    assert_eq!(
        (ours.server, ours.peer),
        (
            Some(Scheme::X25519Mixed),
            Some(PeerIdentity::Name(NAME.into()))
        )
    );
    assert_eq!(
        (theirs.client, theirs.peer),
        (Some(Scheme::X25519), Some(identity(2).id().into()))
    );
}

#[tokio::test]
async fn one_server_signs_for_stock_clients_and_not_for_ours() {
    let server = server_on(Curve::X25519)
        .with_signed(signer(Role::Server).resolver())
        .build();
    let stock = Arc::new(stock_client().with_no_client_auth());
    let stock_over_pipe = async |server: &Server| {
        let (near, far) = duplex(4096);
        let connecting =
            tokio_rustls::TlsConnector::from(stock.clone()).connect(NAME.try_into().unwrap(), near);
        let (_, accepted) = tokio::join!(connecting, server.accept(far));
        accepted.map(|(_, how)| how)
    };
    assert_eq!(
        stock_over_pipe(&server).await.unwrap(),
        Authentication::default()
    );
    assert_eq!(
        cause(stock_over_pipe(&server_on(Curve::X25519).build()).await),
        Error::NoCommonScheme
    );

    let quic = quinn::crypto::rustls::QuicClientConfig::try_from(stock.clone()).unwrap();
    let setup = Setup::from_quinn(
        Default::default(),
        quinn::ClientConfig::new(Arc::new(quic)),
        quinn::ServerConfig::with_crypto(server.quic()),
    );
    Pair::new(1, Link::new(Duration::ZERO), setup)
        .request(b"request", b"reply")
        .unwrap();

    let either = Client::builder(trust())
        .with_signed(stock_verifier())
        .build();
    assert_eq!(
        over_tcp(&either, &server).await.0.unwrap().server,
        Some(Scheme::X25519Mixed)
    );
}

#[tokio::test]
async fn our_client_takes_a_signature_only_if_asked_to() {
    let server = server_on(Curve::X25519)
        .with_schemes([])
        .with_signed(signer(Role::Server).resolver())
        .build();
    assert!(
        over_tcp(&Client::builder(trust()).build(), &server)
            .await
            .0
            .is_err()
    );
    let either = Client::builder(trust())
        .with_signed(stock_verifier())
        .build();
    assert_eq!(
        over_tcp(&either, &server).await.0.unwrap(),
        Authentication::default()
    );
}

#[tokio::test]
async fn a_server_that_asks_for_clients_refuses_the_anonymous_and_the_miscast() {
    let server = server_on(Curve::X25519)
        .with_client_auth(trust(), None)
        .build();
    let (ours, theirs) = over_tcp(&Client::builder(trust()).build(), &server).await;
    assert!(ours.is_err() && theirs.unwrap_err().to_string().contains("no certificates"));

    let client = Client::builder(trust())
        .with_key(certified(Curve::X25519, NAME, Role::Server))
        .build();
    assert_eq!(
        cause(over_tcp(&client, &server).await.1),
        Error::WrongRole(Role::Client)
    );
    client.replace_key(certified(Curve::X25519, NAME, Role::Client));
    assert_eq!(
        over_tcp(&client, &server).await.1.unwrap().client,
        Some(Scheme::X25519)
    );
}

#[tokio::test]
async fn beside_no_client_auth_a_client_may_prove_its_key_or_stay_anonymous() {
    let server = server_on(Curve::X25519)
        .with_client_auth(trust(), Some(WebPkiClientVerifier::no_client_auth()))
        .build();
    let client = Client::builder(trust()).build();
    assert_eq!(over_pipe(&client, &server).await.1.unwrap().peer, None);

    client.replace_key(certified(Curve::X25519, "alice.test", Role::Client));
    let peer = over_pipe(&client, &server).await.1.unwrap().peer;
    assert_eq!(peer, Some(PeerIdentity::Name("alice.test".into())));

    client.replace_key(certified(Curve::X25519, NAME, Role::Server));
    let refused = over_tcp(&client, &server).await.1;
    assert_eq!(cause(refused), Error::WrongRole(Role::Client));
}

#[tokio::test]
async fn a_stock_client_can_authenticate_with_a_signature() {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(), Arc::new(tls::provider()))
        .build()
        .unwrap();
    let server = server_on(Curve::X25519).with_signed(signer(Role::Server).resolver());
    let server = server.with_client_auth(trust(), Some(verifier)).build();
    let key =
        rustls::pki_types::pem::PemObject::from_pem_slice(identity(5).to_pem().as_bytes()).unwrap();
    let chain = signer(Role::Client).certificates().to_vec();
    let stock = Arc::new(
        stock_client()
            .with_client_auth_cert(chain.clone(), key)
            .unwrap(),
    );
    let (near, far) = duplex(4096);
    let connecting =
        tokio_rustls::TlsConnector::from(stock).connect(NAME.try_into().unwrap(), near);
    let (_, (stream, how)) = tokio::try_join!(connecting, server.accept(far)).unwrap();
    assert_eq!(
        (how, stream.get_ref().1.peer_certificates()),
        (Authentication::default(), Some(&chain[..]))
    );
}

#[tokio::test]
async fn a_bad_credential_is_named_and_can_be_replaced_without_a_restart() {
    let key = PrivateKey::generate(Curve::X25519);
    let past = Period::starting(SystemClock.wall() - 2 * DAY, DAY);
    let expired = Issuer::from(identity(2))
        .delegate(key.public_key(), Role::Server, past)
        .unwrap();
    let roots = [
        ROOT.certificates().to_vec(),
        firstflight_record::load_certificates(fixture("root.pem")).unwrap(),
    ];
    let trust = Trust::new([identity(2).id()]).with_roots(Roots::new(&roots.concat()).unwrap());
    let client = Client::builder(trust).with_signed(stock_verifier()).build();
    let server = server_on(Curve::X25519).build();
    let mut pair = under_quinn(&client, &server);

    let cases = [
        (CertifiedKey::new(expired, key).unwrap(), "expired"),
        (
            certified(Curve::X25519, "other.test", Role::Server),
            "not for the name",
        ),
        (
            CertifiedKey::load(fixture("x25519-signing-usage.pem"), fixture("x25519.key")).unwrap(),
            "lacks keyAgreement",
        ),
    ];
    for (key, words) in cases {
        server.replace_key(key);
        assert!(
            cause(over_tcp(&client, &server).await.0)
                .to_string()
                .contains(words),
            "{words}"
        );
        let Err(PairError::Lost(_, error)) = pair.connect() else {
            panic!("{words}")
        };
        assert!(error.to_string().contains(words), "{error}");
        let sent = HandshakeError::from_quinn(&error).map(|error| error.detail().to_owned());
        let is_private = |text: String| text.contains(char::is_numeric) || text.contains(NAME);
        assert!(!sent.is_some_and(is_private), "{error}");
        if words == "expired" {
            assert_eq!(
                HandshakeError::from_quinn(&error).unwrap().kind(),
                ErrorKind::Expired
            );
        }
    }
    server.replace_key(certified(Curve::X25519, NAME, Role::Server));
    pair.connect().unwrap();
    assert_eq!(
        quinn_view(&mut pair.client).unwrap().server,
        Some(Scheme::X25519Mixed)
    );
}

#[tokio::test]
async fn resumption_is_off_until_both_sides_turn_it_on() {
    let (mut client, mut server) = (
        Client::builder(trust()).build(),
        server_on(Curve::X25519).build(),
    );
    let schemes = async |client: &Client, server: &Server| {
        [
            over_tcp(client, server).await.0.unwrap().server,
            over_tcp(client, server).await.0.unwrap().server,
        ]
    };
    assert_eq!(
        schemes(&client, &server).await,
        [Some(Scheme::X25519Mixed); 2]
    );
    client.rustls_mut().resumption = Resumption::default();
    server.rustls_mut().send_tls13_tickets = 1;
    server.rustls_mut().session_storage = ServerSessionMemoryCache::new(8);
    assert_eq!(
        schemes(&client, &server).await,
        [Some(Scheme::X25519Mixed), None]
    );
}
