//! Packet bodies through two steps of the ratchet, under a handshake that only hands out secrets.

use std::sync::Arc;

use bytes::BytesMut;
use firstflight_session::adapter::{ClientAdapter, Handshakes, Negotiated};
use firstflight_session::aead::Cipher;
use firstflight_session::{
    ClientHandshake, Env, HandshakeError, Output, RatchetPolicy, Secret, Secrets, ServerHandshake,
    Session, Side, Step, Version,
};
use quinn_proto::crypto::{self, ClientConfig as _, ServerConfig as _};
use quinn_proto::transport_parameters::TransportParameters;

use crate::sheet::Sheet;

const VERSION: Version = Version(0x4646_0000);
const SECRETS: [[u8; 32]; 2] = [[1; 32], [2; 32]];
const PING: u8 = 1;

/// The four messages that the adapter needs, each one byte that gives its number.
#[derive(Clone, Debug)]
struct Scripted(Cipher, Env);

impl Session for Scripted {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let [client, server] = SECRETS.map(Secret::new);
        let secrets = Secrets {
            cipher: self.0,
            client,
            server,
        };
        let number = message[0];
        if number == 1 {
            out.send(vec![2]);
        }
        if matches!(number, 1 | 2) {
            out.peer_parameters(&[]);
            out.handshake_secrets(secrets.clone());
        }
        if matches!(number, 1 | 3) {
            out.send(vec![number.max(2) + 1]);
            out.ratchet(RatchetPolicy::default(), self.1.clone());
            out.traffic_secrets(secrets, Secret::new([3; 32]));
        }
        Ok(if number < 3 {
            Step::Expect(self)
        } else {
            Step::Finished
        })
    }
}

impl ClientHandshake for Scripted {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        _: &str,
        _: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        out.send(vec![1]);
        Ok(Box::new(Self::clone(&self)))
    }
}

impl ServerHandshake for Scripted {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(self: Arc<Self>, _: Vec<u8>) -> Box<dyn Session> {
        Box::new(Self::clone(&self))
    }
}

/// Drives both sides as quinn would, and returns each one's 1-RTT keys.
fn connect(sessions: &mut [Box<dyn crypto::Session>; 2]) -> [crypto::Keys; 2] {
    let mut keys = [None, None];
    while sessions.iter().any(|session| session.is_handshaking()) {
        for side in [0, 1] {
            let mut bytes = Vec::new();
            keys[side] = sessions[side]
                .write_handshake(&mut bytes)
                .or(keys[side].take());
            if !bytes.is_empty() {
                sessions[1 - side].read_handshake(&bytes).unwrap();
            }
        }
    }
    keys.map(Option::unwrap)
}

#[test]
fn ratchet() {
    let sheet = Sheet::default();
    let parameters = TransportParameters::read(Side::Client, &mut &[][..]).unwrap();
    for (title, cipher) in [
        ("AES-128-GCM", Cipher::Aes128Gcm),
        ("ChaCha20-Poly1305", Cipher::ChaCha20Poly1305),
    ] {
        sheet.case(title);
        sheet.bytes("client_traffic_secret", SECRETS[0]);
        sheet.bytes("server_traffic_secret", SECRETS[1]);
        sheet.bytes("frames", [PING]);
        let client = ClientAdapter::new(Arc::new(Scripted(cipher, sheet.env("client", 2))));
        let server = Handshakes::from(Scripted(cipher, sheet.env("server", 1)));
        let mut sessions = [
            Arc::new(client)
                .start_session(VERSION.0, "", &parameters)
                .unwrap(),
            Arc::new(server).start_session(VERSION.0, &parameters),
        ];
        let keys = connect(&mut sessions);
        let ratchets = sessions.each_ref().map(|session| {
            let data = session.handshake_data().unwrap();
            data.downcast::<Negotiated>().unwrap().ratchet.unwrap()
        });

        for number in 0..6 {
            for (side, name) in ["client", "server"].into_iter().enumerate() {
                // The client starts the first step, and the server the second.
                if usize::from(number) == 1 + 2 * side {
                    ratchets[side].step();
                }
                let (header, key) = ([0x40, number], &keys[side].packet.local);
                let mut packet = [&header[..], &[PING], &vec![0; key.tag_len()]].concat();
                key.encrypt(number.into(), &mut packet, header.len());
                sheet.bytes(format!("{name}_packet_{number}"), &packet);

                let mut body = BytesMut::from(&packet[header.len()..]);
                let key = &keys[1 - side].packet.remote;
                key.decrypt(number.into(), &header, &mut body).unwrap();
                assert_eq!(body[..], [PING]);
            }
        }
        assert_eq!(ratchets.map(|ratchet| ratchet.epoch()), [2, 2]);
    }
    sheet.pin("ratchet");
}
