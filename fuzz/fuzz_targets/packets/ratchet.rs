//! Loses, reorders, repeats, damages and forges the packets of two ratchets.
//!
//! A damaged packet never opens. Unless a side lied about its share, the two stay within an epoch
//! of each other, and each can always open the other's newest packet.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use firstflight_fuzz::{
    Input,
    hostile::Script,
    tally,
    world::{self, SERVER},
};
use firstflight_session::{
    Ratchet, RatchetPolicy,
    adapter::{ClientAdapter, Handshakes, Negotiated},
};
use firstflight_testkit::TestClock;
use noise_quic::{ClientConfig, ServerConfig, VERSION};
use quinn_proto::crypto::{ClientConfig as _, KeyPair, PacketKey, ServerConfig as _};

const HEADER: [u8; 1] = [0x40];
const FRAMES: &[u8] = b"frames";

struct End {
    keys: KeyPair<Box<dyn PacketKey>>,
    ratchet: Ratchet,
    /// Every packet that it has sealed, by number.
    sent: Vec<Vec<u8>>,
}

impl End {
    fn seal(&mut self) {
        let mut packet = [&HEADER, FRAMES].concat();
        packet.resize(packet.len() + self.keys.local.tag_len(), 0);
        self.keys
            .local
            .encrypt(self.sent.len() as u64, &mut packet, HEADER.len());
        self.sent.push(packet.split_off(HEADER.len()));
    }

    fn open(&self, number: usize, body: &[u8]) -> Option<BytesMut> {
        let mut body = BytesMut::from(body);
        self.keys
            .remote
            .decrypt(number as u64, &HEADER, &mut body)
            .ok()
            .map(|()| body)
    }
}

pub(crate) fn run(input: &mut Input<'_>) {
    let (clock, script) = (TestClock::new(), Script::default());
    let policy = RatchetPolicy::default()
        .with_interval(Duration::from_secs(2))
        .with_packets(*input.pick(&[1 << 20, 1, 3]));
    let [mut client, mut server] = connect(policy, &clock);
    for _ in 0..input.0.len().min(100) {
        let choice = input.below(16);
        let (from, to) = match choice % 2 {
            0 => (&mut client, &mut server),
            _ => (&mut server, &mut client),
        };
        script.run(|| from.seal());
        let newest = from.sent.len() - 1;
        match choice / 2 {
            0 | 1 => {
                let frames = to.open(newest, &from.sent[newest]);
                assert!(script.has_lied() || frames.as_deref() == Some(FRAMES));
            }
            2 => {
                let number = input.below(from.sent.len());
                let frames = to.open(number, &from.sent[number]);
                assert!(script.has_lied() || frames.is_none_or(|frames| frames == FRAMES));
            }
            3 => {
                let damaged = input.edited(&from.sent[newest]);
                assert!(to.open(newest, &damaged).is_none() || damaged == from.sent[newest]);
            }
            4 => _ = from.ratchet.step(),
            5 => clock.suspend(input.duration()),
            6 => script.add_plaintext(input),
            _ => {}
        }
        assert!(script.has_lied() || from.ratchet.epoch().abs_diff(to.ratchet.epoch()) <= 1);
    }
    match (client.ratchet.epoch(), script.has_lied()) {
        (0, _) => {}
        (_, true) => tally::count("ratchet stepped in a run with a lie"),
        (_, false) => tally::count("ratchet stepped"),
    }
}

fn connect(policy: RatchetPolicy, clock: &TestClock) -> [End; 2] {
    let client = ClientConfig::new([SERVER.id()]);
    let client = ClientAdapter::new(Arc::new(client.with_ratchet(policy).with_env(clock.env(1))));
    let server = ServerConfig::new(world::credential(false)).unwrap();
    let server = Handshakes::from(server.with_ratchet(policy).with_env(clock.env(2)));
    let parameters = world::parameters();
    let mut sessions = [
        Arc::new(client)
            .start_session(VERSION.0, "", &parameters)
            .unwrap(),
        Arc::new(server).start_session(VERSION.0, &parameters),
    ];
    // Each side's last keys are its traffic keys. Ten turns are more than the handshake needs.
    let mut keys = [None, None];
    for from in [0, 1].repeat(5) {
        let mut flight = Vec::new();
        let new = sessions[from].write_handshake(&mut flight);
        keys[from] = new.or(keys[from].take());
        sessions[1 - from].read_handshake(&flight).unwrap();
    }
    [0, 1].map(|side| {
        // quinn keeps the next phase's keys in reserve.
        sessions[side].next_1rtt_keys().unwrap();
        let negotiated = sessions[side]
            .handshake_data()
            .unwrap()
            .downcast::<Negotiated>();
        End {
            keys: keys[side].take().unwrap().packet,
            ratchet: negotiated.unwrap().ratchet.unwrap(),
            sent: Vec::new(),
        }
    })
}
