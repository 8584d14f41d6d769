//! Two ratchets with nothing between them, and a thief who copies one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::BytesMut;
use quinn_proto::{Side, crypto::PacketKey};
use rand_chacha::ChaCha8Rng;
use rand_core::{Rng, SeedableRng};

use super::{
    RatchetKeys, RatchetPolicy,
    state::{CLOSING_MARGIN, Exchange, GRACE, OVERHEAD, State, nonce},
};
use crate::{Clock, Env, Random, Secret, Secrets, UnixTime, aead::Cipher, lock, x25519::PublicKey};

const HEADER: [u8; 1] = [0x40];
const FRAMES: &[u8] = b"frames";

/// A clock that is moved by hand, and seeded randomness that counts its uses.
#[derive(Debug)]
struct Machine(Mutex<(Duration, ChaCha8Rng, usize)>);

impl Machine {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((
            Duration::ZERO,
            ChaCha8Rng::seed_from_u64(1),
            0,
        ))))
    }

    fn wait(&self, time: Duration) {
        self.0.lock().unwrap().0 += time;
    }

    fn draws(&self) -> usize {
        self.0.lock().unwrap().2
    }
}

impl Clock for Machine {
    fn wall(&self) -> UnixTime {
        UnixTime::new(self.monotonic())
    }

    fn monotonic(&self) -> Duration {
        self.0.lock().unwrap().0
    }
}

impl Random for Machine {
    fn fill(&self, bytes: &mut [u8]) {
        let (_, rng, draws) = &mut *self.0.lock().unwrap();
        rng.fill_bytes(bytes);
        *draws += 1;
    }
}

#[derive(Clone)]
struct Packet {
    from: Side,
    epoch: u64,
    number: u64,
    body: Vec<u8>,
}

struct Wire {
    machine: Arc<Machine>,
    keys: [RatchetKeys; 2],
    /// Each side's current key and the one that quinn would hold in reserve.
    phases: [[Box<dyn PacketKey>; 2]; 2],
    sent: Vec<Packet>,
}

impl Wire {
    fn new(cipher: Cipher, policy: RatchetPolicy) -> Self {
        let machine = Machine::new();
        let env = Env::new(machine.clone(), machine.clone());
        let secrets = Secrets {
            cipher,
            client: Secret::new([1; 32]),
            server: Secret::new([2; 32]),
        };
        let keys = [Side::Client, Side::Server]
            .map(|side| RatchetKeys::new(side, &secrets, policy, env.clone()));
        let phases = keys
            .each_ref()
            .map(|keys| [keys.next_phase().local, keys.next_phase().local]);
        Self {
            machine,
            keys,
            phases,
            sent: Vec::new(),
        }
    }

    fn stock() -> Self {
        Self::new(Cipher::Aes128Gcm, RatchetPolicy::default())
    }

    fn with_state<T>(&self, side: Side, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut lock(&self.keys[side as usize].0).state)
    }

    fn epochs(&self) -> [u64; 2] {
        self.keys.each_ref().map(|keys| keys.handle().epoch())
    }

    fn seal(&mut self, from: Side) -> Packet {
        let number = self.sent.len() as u64;
        let mut packet = [&HEADER, FRAMES, &[0; OVERHEAD]].concat();
        self.phases[from as usize][0].encrypt(number, &mut packet, HEADER.len());
        let packet = Packet {
            from,
            epoch: self.epochs()[from as usize],
            number,
            body: packet.split_off(HEADER.len()),
        };
        self.sent.push(packet.clone());
        packet
    }

    fn opens_with(&self, phase: usize, packet: &Packet) -> bool {
        let mut body = BytesMut::from(&packet.body[..]);
        let opened = self.phases[!packet.from as usize][phase]
            .decrypt(packet.number, &HEADER, &mut body)
            .is_ok();
        assert!(!opened || body == FRAMES);
        opened
    }

    fn opens(&self, packet: &Packet) -> bool {
        self.opens_with(0, packet)
    }

    fn send(&mut self, from: Side) {
        let packet = self.seal(from);
        assert!(self.opens(&packet));
    }

    fn round_trips(&mut self, count: usize) {
        for from in [Side::Client, Side::Server].repeat(count) {
            self.send(from);
        }
    }

    fn step(&mut self) {
        let wanted = self.keys[0].handle().step();
        while self.epochs() != [wanted; 2] {
            self.round_trips(1);
        }
    }
}

/// The epochs of which a thief reads any packet. The thief follows the protocol from the copy, and
/// tries every key that this ever yields on every packet of both directions, under every control
/// byte.
fn epochs_read(mut copy: State, victim: Side, packets: &[Packet]) -> Vec<u64> {
    let mut keys = Vec::new();
    for packet in packets.iter().filter(|packet| packet.from != victim) {
        keys.extend([copy.current.send.clone(), copy.current.receive.clone()]);
        keys.extend(copy.previous.iter().map(|previous| previous.key.clone()));
        if let Exchange::Agreed(next, _) = &copy.exchange {
            keys.extend([next.send.clone(), next.receive.clone()]);
        }
        _ = copy.open(packet.number, &HEADER, &mut packet.body.clone());
    }
    let reads = |packet: &&Packet| {
        let sealed = &packet.body[..packet.body.len() - 1];
        let opens = |control| {
            keys.iter().any(|key| {
                key.open(nonce(control, packet.number), &HEADER, &mut sealed.to_vec())
                    .is_ok()
            })
        };
        (0..16).any(opens)
    };
    let mut epochs: Vec<_> = packets
        .iter()
        .filter(reads)
        .map(|packet| packet.epoch)
        .collect();
    epochs.sort_unstable();
    epochs.dedup();
    epochs
}

#[test]
fn a_copy_of_the_state_reads_its_epoch_and_nothing_two_steps_later_or_one_earlier() {
    use Side::{Client, Server};
    // The copy is made after this many packets of the step from epoch 2 to epoch 3.
    let cases: [(Side, usize, &[u64]); 4] = [
        (Client, 0, &[2]),
        (Server, 0, &[2]),
        (Client, 1, &[2, 3]),
        (Server, 1, &[2, 3]),
    ];
    for (victim, packets, expected) in cases {
        let mut wire = Wire::stock();
        wire.step();
        wire.step();
        wire.machine.wait(GRACE);
        wire.round_trips(1);
        wire.keys[0].handle().step();
        (0..packets).for_each(|_| wire.send(Client));
        let copy = wire.with_state(victim, |state| state.clone());
        wire.round_trips(2);
        (0..3).for_each(|_| wire.step());
        assert_eq!(
            epochs_read(copy, victim, &wire.sent),
            expected,
            "{victim:?} after {packets} packets"
        );
    }
}

#[test]
fn a_connection_that_never_steps_draws_no_key() {
    let mut wire = Wire::stock();
    wire.machine.wait(Duration::from_secs(119));
    wire.round_trips(1000);
    assert_eq!((wire.epochs(), wire.machine.draws()), ([0, 0], 0));
}

#[test]
fn time_volume_and_demand_each_start_a_step() {
    for cipher in [Cipher::Aes128Gcm, Cipher::ChaCha20Poly1305] {
        let mut wire = Wire::new(cipher, RatchetPolicy::default().with_packets(100));
        wire.round_trips(100);
        assert_eq!(wire.epochs(), [0, 0]);
        wire.round_trips(2);
        assert_eq!(wire.epochs(), [1, 1]);

        wire.machine.wait(Duration::from_secs(120));
        wire.round_trips(5);
        assert_eq!(wire.epochs(), [2, 2]);

        assert_eq!(wire.keys[1].handle().step(), 3);
        wire.send(Side::Server);
        assert_eq!(
            wire.keys[1].handle().step(),
            4,
            "the share under way is older than this request"
        );
        wire.round_trips(5);
        assert_eq!(wire.epochs(), [4, 4]);
    }
}

#[test]
fn time_starts_a_step_when_every_packet_is_full() {
    let mut wire = Wire::stock();
    let send_full = |wire: &Wire| wire.phases[0][0].encrypt(0, &mut [0x40; 1200], HEADER.len());
    send_full(&wire);
    wire.send(Side::Server);
    wire.machine.wait(Duration::from_secs(120));
    send_full(&wire);
    assert_eq!(wire.machine.draws(), 1);
}

#[test]
fn a_late_packet_opens_until_the_grace_ends() {
    let mut wire = Wire::stock();
    let late = wire.seal(Side::Client);
    wire.step();
    wire.machine.wait(GRACE / 2);
    assert!(wire.opens(&late));
    wire.machine.wait(GRACE / 2);
    assert!(!wire.opens(&late));
}

#[test]
fn the_old_key_stays_while_the_peer_still_uses_it() {
    let mut wire = Wire::stock();
    wire.keys[0].handle().step();
    wire.round_trips(1);
    assert_eq!(wire.epochs(), [1, 0]);
    wire.machine.wait(60 * GRACE);
    wire.send(Side::Server);
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_erases_the_old_key_too() {
    let mut wire = Wire::stock();
    wire.step();
    let holds_old_key = |side| wire.with_state(side, |state| state.previous.is_some());
    assert!(holds_old_key(Side::Client) && holds_old_key(Side::Server));
    tokio::time::sleep(2 * GRACE).await;
    assert!(!holds_old_key(Side::Client) && !holds_old_key(Side::Server));
}

#[test]
fn no_damaged_packet_changes_the_state() {
    let mut wire = Wire::stock();
    wire.keys[0].handle().step();
    for from in [Side::Client, Side::Server, Side::Client] {
        let genuine = wire.seal(from);
        let before = (wire.epochs(), wire.machine.draws());
        for bit in 0..genuine.body.len() * 8 {
            let mut forged = genuine.clone();
            forged.body[bit / 8] ^= 1 << (bit % 8);
            assert!(!wire.opens(&forged));
            forged.body.truncate(bit / 8);
            assert!(!wire.opens(&forged));
        }
        assert_eq!((wire.epochs(), wire.machine.draws()), before);
        assert!(wire.opens(&genuine));
    }
    assert_eq!(wire.epochs(), [1, 1]);
}

#[test]
fn replays_of_every_packet_at_every_moment_do_no_harm() {
    let mut wire = Wire::new(Cipher::Aes128Gcm, RatchetPolicy::default().with_packets(0));
    for from in [Side::Client, Side::Server].repeat(12) {
        wire.send(from);
        let before = wire.epochs();
        wire.sent.iter().for_each(|packet| _ = wire.opens(packet));
        assert_eq!(wire.epochs(), before);
    }
    assert!(wire.epochs()[0] > 8);
}

#[test]
fn a_low_order_share_is_dropped_with_its_packet() {
    let mut wire = Wire::stock();
    wire.keys[0].handle().step();
    wire.seal(Side::Client);
    let offer = wire.with_state(Side::Client, |state| {
        let offer = state.exchange.clone();
        if let Exchange::Offered(_, share) = &mut state.exchange {
            *share = PublicKey([0; 32]);
        }
        offer
    });
    let weak = wire.seal(Side::Client);
    assert!(!wire.opens(&weak));
    wire.with_state(Side::Client, |state| state.exchange = offer);
    wire.round_trips(2);
    assert_eq!(wire.epochs(), [1, 1]);
}

#[test]
fn the_control_byte_looks_random() {
    let mut wire = Wire::stock();
    wire.round_trips(2000);
    let mut bytes: Vec<_> = wire.sent.iter().map(|packet| packet.body.last()).collect();
    bytes.sort_unstable();
    bytes.dedup();
    assert_eq!(bytes.len(), 256);
}

#[test]
fn a_key_is_never_used_past_the_ciphers_limit() {
    let limit = Cipher::Aes128Gcm.confidentiality_limit();
    let mut wire = Wire::new(
        Cipher::Aes128Gcm,
        RatchetPolicy::default().with_packets(u64::MAX),
    );
    wire.with_state(Side::Client, |state| state.sent = limit / 2);
    wire.round_trips(2);
    assert_eq!(wire.epochs(), [1, 1], "no policy puts a step off this long");

    wire.with_state(Side::Client, |state| state.sent = limit - CLOSING_MARGIN);
    let reply = wire.seal(Side::Server);
    assert!(!wire.opens(&reply));
    assert_eq!(wire.phases[0][0].integrity_limit(), 0, "quinn must close");
    wire.send(Side::Client);

    wire.with_state(Side::Client, |state| state.sent = limit);
    assert!(wire.seal(Side::Client).body.iter().all(|&byte| byte == 0));
}

#[test]
fn the_key_in_reserve_opens_only_the_newest_packet() {
    let mut wire = Wire::stock();
    let [first, second, third] = [(); 3].map(|()| wire.seal(Side::Client));
    assert!(wire.opens(&second));
    assert!(!wire.opens_with(1, &first) && !wire.opens_with(1, &second));
    assert!(wire.opens_with(1, &third));
}
