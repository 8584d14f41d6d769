//! The four handshake crates are one family: the same program text runs on each.

use std::{fmt::Debug, net::SocketAddr, sync::Arc};

const ANYWHERE: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

fn shareable<T: Debug + Send + Sync + 'static>(value: T) -> T {
    value
}

/// `$new` turns what `ServerConfig::new` returns into a configuration.
macro_rules! member {
    ($member:ident, $new:expr) => {
        #[tokio::test]
        async fn $member() {
            use $member::*;

            let (service, other) = (Identity::generate(), Identity::generate());
            let accept: ServerConfig = $new(ServerConfig::new(&service));
            let accept = shareable(accept)
                .with_alpns([b"second", b"first!"])
                .with_ratchet(RatchetPolicy::default())
                .with_env(Default::default());
            let server = firstflight_session::adapter::server_endpoint(ANYWHERE, accept).unwrap();
            let address = server.local_addr().unwrap();

            let socket = std::net::UdpSocket::bind(ANYWHERE).unwrap();
            let runtime = Arc::new(quinn::TokioRuntime);
            let client = quinn::Endpoint::new(endpoint_config([VERSION]), None, socket, runtime);
            let client = client.unwrap();
            let connect = async |trusted: Vec<Id>| {
                let dial = shareable(ClientConfig::new(trusted))
                    .with_record(None::<Record>)
                    .with_alpns(["first!", "second"])
                    .with_cipher(Cipher::ChaCha20Poly1305)
                    .with_ratchet(RatchetPolicy::default())
                    .with_env(Default::default());
                let connecting = client.connect_with(dial.into(), address, "server").unwrap();
                tokio::join!(connecting, async { server.accept().await.unwrap().await }).0
            };

            let connection = connect(vec![other.id(), service.id()]).await.unwrap();
            assert_eq!(PeerIdentity::of(&connection), Some(service.id().into()));
            let negotiated = Negotiated::of(&connection).unwrap();
            assert_eq!(negotiated.version, VERSION);
            assert_eq!(negotiated.alpn.unwrap(), b"second");
            assert!(negotiated.ratchet.is_some());

            let refusal = connect(vec![other.id()]).await.unwrap_err();
            let kind = HandshakeError::from_quinn(&refusal).map(|error| error.kind());
            assert_eq!(kind, Some(ErrorKind::WrongServer));
        }
    };
}

member!(bloom_quic, std::convert::identity);
member!(optls, std::convert::identity);
// These two need the private key itself, which a signer may keep.
member!(noise_quic, Result::unwrap);
member!(minimalt, Result::unwrap);
