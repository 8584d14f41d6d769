//! Sits between a quinn server and its crypto layer, and notes the calls.

use std::any::Any;
use std::sync::{Arc, Mutex};

use bytes::BytesMut;
use firstflight_testkit::Setup;
use quinn_proto::crypto::{
    CryptoError, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, ServerConfig,
    Session, UnsupportedVersion,
};
use quinn_proto::transport_parameters::TransportParameters;
use quinn_proto::{ConnectionId, Side, TransportError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    /// `read_handshake`, with this many bytes.
    Read(usize),
    /// `write_handshake`, which returned keys.
    Keys,
    /// `write_handshake`, which returned none.
    NoKeys,
    EarlyCrypto,
    NextKeys,
    /// The 1-RTT key of this phase was asked to open a packet.
    Decrypt(usize),
}

#[derive(Clone, Default)]
pub(super) struct Spy(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    calls: Vec<Call>,
    integrity_limit: Option<u64>,
}

impl Spy {
    pub(super) fn on_server(mut setup: Setup) -> (Setup, Self) {
        let spy = Self::default();
        setup.server.crypto = Arc::new(Spied(setup.server.crypto, spy.clone(), 0));
        (setup, spy)
    }

    pub(super) fn take(&self) -> Vec<Call> {
        std::mem::take(&mut self.0.lock().unwrap().calls)
    }

    pub(super) fn set_integrity_limit(&self, limit: u64) {
        self.0.lock().unwrap().integrity_limit = Some(limit);
    }

    fn note(&self, call: Call) {
        self.0.lock().unwrap().calls.push(call);
    }
}

/// A session counts the keys that it has given out. A 1-RTT key knows its phase.
struct Spied<T>(T, Spy, usize);

impl ServerConfig for Spied<Arc<dyn ServerConfig>> {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.0.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.0.retry_tag(version, id, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        parameters: &TransportParameters,
    ) -> Box<dyn Session> {
        Box::new(Spied(
            self.0.clone().start_session(version, parameters),
            self.1.clone(),
            0,
        ))
    }
}

impl Spied<Box<dyn Session>> {
    /// The first pair is for Handshake packets, and the second is phase 0.
    fn watch(&mut self, keys: KeyPair<Box<dyn PacketKey>>) -> KeyPair<Box<dyn PacketKey>> {
        self.2 += 1;
        let watch = |key| match self.2.checked_sub(2) {
            Some(phase) => Box::new(Spied(key, self.1.clone(), phase)) as _,
            None => key,
        };
        KeyPair {
            local: watch(keys.local),
            remote: watch(keys.remote),
        }
    }
}

impl Session for Spied<Box<dyn Session>> {
    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        self.1.note(Call::Read(bytes.len()));
        self.0.read_handshake(bytes)
    }

    fn write_handshake(&mut self, buffer: &mut Vec<u8>) -> Option<Keys> {
        let keys = self.0.write_handshake(buffer);
        self.1.note(if keys.is_some() {
            Call::Keys
        } else {
            Call::NoKeys
        });
        keys.map(|keys| Keys {
            header: keys.header,
            packet: self.watch(keys.packet),
        })
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        self.1.note(Call::EarlyCrypto);
        self.0.early_crypto()
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.1.note(Call::NextKeys);
        self.0.next_1rtt_keys().map(|keys| self.watch(keys))
    }

    /// Always denies it, to show that a server does not listen.
    fn early_data_accepted(&self) -> Option<bool> {
        Some(false)
    }

    fn initial_keys(&self, id: &ConnectionId, side: Side) -> Keys {
        self.0.initial_keys(id, side)
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.0.handshake_data()
    }

    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        self.0.peer_identity()
    }

    fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.0.transport_parameters()
    }

    fn is_valid_retry(&self, id: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.0.is_valid_retry(id, header, payload)
    }

    fn export_keying_material(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        self.0.export_keying_material(out, label, context)
    }
}

impl PacketKey for Spied<Box<dyn PacketKey>> {
    fn decrypt(&self, number: u64, header: &[u8], body: &mut BytesMut) -> Result<(), CryptoError> {
        self.1.note(Call::Decrypt(self.2));
        self.0.decrypt(number, header, body)
    }

    fn integrity_limit(&self) -> u64 {
        self.1
            .0
            .lock()
            .unwrap()
            .integrity_limit
            .unwrap_or(self.0.integrity_limit())
    }

    fn encrypt(&self, number: u64, packet: &mut [u8], header_len: usize) {
        self.0.encrypt(number, packet, header_len);
    }

    fn tag_len(&self) -> usize {
        self.0.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        self.0.confidentiality_limit()
    }
}
