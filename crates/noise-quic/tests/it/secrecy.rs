//! What an eavesdropper sees, and what a replay achieves.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight_session::{ClientHandshake, HandshakeError, Output, Session, Version};
use firstflight_testkit::{Datagram, Link, Network, Pair, Setup};
use noise_quic::{ClientConfig, ServerConfig, Slot, VERSION};
use quinn::ConnectionError;
use quinn_proto::{FixedLengthConnectionIdParser, PartialDecode};

use crate::{DELAY, ids::identity, key};

/// Notes the transport parameters that a client is given.
struct Spy(Arc<ClientConfig>, Arc<Mutex<Vec<u8>>>);

impl ClientHandshake for Spy {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        *self.1.lock().unwrap() = parameters.to_vec();
        self.0.clone().start(name, parameters, out)
    }
}

/// The plaintext of the Initial packets in `datagrams`, which anyone can compute.
fn decrypt_initials(setup: &Setup, datagrams: &[Datagram]) -> Vec<u8> {
    let parse = |datagram: &Datagram| {
        let parser = FixedLengthConnectionIdParser::new(8);
        PartialDecode::new(datagram.payload[..].into(), &parser, &[VERSION.0], true)
            .unwrap()
            .0
    };
    let keys = setup
        .server
        .crypto
        .initial_keys(VERSION.0, parse(&datagrams[0]).dst_cid())
        .unwrap();
    let mut plaintext = Vec::new();
    for datagram in datagrams
        .iter()
        .filter(|datagram| datagram.payload[0] & 0xb0 == 0x80)
    {
        let (header_key, packet_key) = match datagram.source == datagrams[0].source {
            true => (&keys.header.remote, &keys.packet.remote),
            false => (&keys.header.local, &keys.packet.local),
        };
        let mut reader = firstflight_session::codec::Reader::new(&datagram.payload[5..]);
        for field in ["destination id", "source id", "token"] {
            reader.vector(field).unwrap();
        }
        let len = reader.varint("length").unwrap() as usize;
        let number_at = datagram.payload.len() - reader.rest().len();
        let mut packet = datagram.payload[..number_at + len].to_vec();
        header_key.decrypt(number_at, &mut packet);
        let (header, body) = packet.split_at(number_at + 1 + usize::from(packet[0] & 3));
        let number = header[number_at..]
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte));
        let mut body = body.into();
        packet_key.decrypt(number, header, &mut body).unwrap();
        plaintext.extend_from_slice(&body);
    }
    plaintext
}

/// Whether any 12 bytes in a row of `secret`, or all of a shorter one, appear in `plaintext`.
fn shows(plaintext: &[u8], secret: &[u8]) -> bool {
    let len = secret.len().min(12);
    secret
        .windows(len)
        .any(|part| plaintext.windows(len).any(|seen| seen == part))
}

/// The plaintext of a connection's Initial packets, and the client's transport parameters.
fn overhear(client: ClientConfig, server: ServerConfig, name: &str) -> (Vec<u8>, Vec<u8>) {
    let parameters = Arc::<Mutex<Vec<u8>>>::default();
    let mut setup = Setup::new(Spy(Arc::new(client), parameters.clone()), server);
    setup.server_name = name.into();
    let mut pair = Pair::new(1, Link::new(DELAY), setup.clone());
    let capture = pair.capture();
    if pair.connect().is_err() {
        pair.run_until(|_| false).unwrap_err();
    }
    (
        decrypt_initials(&setup, &capture.take()),
        parameters.lock().unwrap().clone(),
    )
}

#[test]
fn initial_packets_show_no_identity_no_parameters_and_no_sealed_name() {
    const NAME: &str = "hidden.example";
    let server = ServerConfig::new(identity(1))
        .unwrap()
        .with_alpns(["private/1"]);
    server.keyring().set(Slot::Front, key(9));
    let client = ClientConfig::new([identity(1).id()])
        .with_identity(identity(2))
        .with_alpns(["private/1"]);

    for sealed in [false, true] {
        let client = if sealed {
            client.clone().with_front_key(key(9).public_key())
        } else {
            client.clone()
        };
        let (plaintext, parameters) = overhear(client, server.clone(), NAME);
        assert_eq!(shows(&plaintext, NAME.as_bytes()), !sealed);
        assert!(!shows(&plaintext, &parameters) && !shows(&plaintext, b"private/1"));
        for id in [identity(1).id(), identity(2).id()] {
            assert!(
                !shows(&plaintext, id.as_bytes()) && !shows(&plaintext, id.to_x25519().as_bytes())
            );
        }
    }
}

#[test]
fn a_refusal_does_not_repeat_a_sealed_name() {
    let server = ServerConfig::from_key(key(9));
    server.keyring().set(Slot::Front, key(9));
    server.keyring().remove(Slot::AnyName);
    let client = ClientConfig::for_keys([key(1).public_key()]).with_front_key(key(9).public_key());
    let (plaintext, _) = overhear(client, server, "hidden.example");
    assert!(shows(&plaintext, b"no key for that name") && !shows(&plaintext, b"hidden"));
}

#[test]
fn a_sealed_name_does_not_show_its_length() {
    let hello_len = |name: &str| {
        let client =
            ClientConfig::for_keys([key(1).public_key()]).with_front_key(key(9).public_key());
        let mut out = Output::default();
        Arc::new(client).start(name, &[], &mut out).unwrap();
        match out.into_iter().next() {
            Some(firstflight_session::Action::Send(hello)) => hello.len(),
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(hello_len("a"), hello_len(&"a".repeat(255)));
}

#[tokio::test(start_paused = true)]
async fn a_replayed_connection_gets_nothing_to_or_from_the_application() {
    let setup = Setup::new(
        ClientConfig::for_keys([key(1).public_key()]).with_key(key(2)),
        ServerConfig::from_key(key(1)),
    );
    let net = Network::new(1, Link::new(DELAY));
    let address = "10.0.0.1:4433".parse().unwrap();
    let server = net.endpoint(address, setup.endpoint.clone(), Some(setup.server));
    let client = net.endpoint("10.0.0.2:0".parse().unwrap(), setup.endpoint, None);

    let capture = net.capture();
    let connecting = client.connect_with(setup.client, address, "").unwrap();
    let (outgoing, incoming) =
        tokio::join!(connecting, async { server.accept().await.unwrap().await });
    let (outgoing, incoming) = (outgoing.unwrap(), incoming.unwrap());
    outgoing.send_datagram("transfer 100".into()).unwrap();
    assert_eq!(incoming.read_datagram().await.unwrap(), "transfer 100");
    let recording = capture.take();
    drop((outgoing, incoming));
    tokio::time::sleep(Duration::from_secs(5)).await;

    // The application is as eager as quinn lets it be: it does not wait for the handshake.
    recording
        .into_iter()
        .filter(|sent| sent.destination == address)
        .for_each(|sent| net.inject(sent));
    let (replayed, _) = server
        .accept()
        .await
        .unwrap()
        .accept()
        .unwrap()
        .into_0rtt()
        .unwrap();
    replayed.send_datagram("your balance".into()).unwrap();
    assert_eq!(
        replayed.read_datagram().await,
        Err(ConnectionError::TimedOut)
    );
    assert!(replayed.peer_identity().is_none());
    assert!(
        replayed.stats().frame_tx.crypto > 0,
        "the server did answer message 1"
    );
    assert_eq!(replayed.stats().frame_tx.datagram, 0);
}
