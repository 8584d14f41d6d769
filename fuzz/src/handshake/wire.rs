//! Carries the flights of two of quinn's crypto sessions with no quinn, and cuts and edits them.

use quinn_proto::{Side, TransportError, crypto::Session};

use crate::Input;

/// One side of a connection.
pub struct End {
    pub side: Side,
    pub session: Box<dyn Session>,
    /// What it has written and the peer has yet to read: one entry for each encryption level.
    pub flights: Vec<Vec<u8>>,
    pub failure: Option<TransportError>,
}

impl End {
    pub fn new(side: Side, session: Box<dyn Session>) -> Self {
        let mut end = Self {
            side,
            session,
            flights: Vec::new(),
            failure: None,
        };
        end.write();
        end
    }

    fn write(&mut self) {
        loop {
            let mut flight = Vec::new();
            let keys = self.session.write_handshake(&mut flight);
            self.flights.extend((!flight.is_empty()).then_some(flight));
            if keys.is_none() {
                break;
            }
        }
    }

    pub fn read(&mut self, flight: &[u8], fragment_len: usize) {
        for fragment in flight.chunks(fragment_len) {
            if self.failure.is_none() {
                self.failure = self.session.read_handshake(fragment).err();
                self.write();
            }
        }
    }

    /// It has one once it has finished.
    pub fn exporter(&self) -> Option<[u8; 16]> {
        let mut bytes = [0; 16];
        (self.failure.is_none() && !self.session.is_handshaking()).then(|| {
            self.session
                .export_keying_material(&mut bytes, b"fuzz", b"")
                .unwrap();
            bytes
        })
    }
}

/// The bytes that came from the client, and those from the server.
#[derive(Default)]
pub struct Wire {
    pub sent: [Vec<u8>; 2],
    pub received: [Vec<u8>; 2],
    /// Counted from 1.
    pub edited_flight: usize,
}

impl Wire {
    /// Runs until neither the client nor the server has more to say.
    pub fn run(ends: &mut [End; 2], input: &mut Input<'_>) -> Self {
        let fragment_len = *input.pick(&[usize::MAX, 1000, 31, 1]);
        let mut wire = Self {
            edited_flight: input.below(16),
            ..Self::default()
        };
        let mut count = 0;
        while let Some(from) = ends.iter().position(|end| !end.flights.is_empty()) {
            let mut flight = ends[from].flights.remove(0);
            wire.sent[from].extend_from_slice(&flight);
            count += 1;
            if count == wire.edited_flight {
                flight = input.edited(&flight);
            }
            wire.received[from].extend_from_slice(&flight);
            ends[1 - from].read(&flight, fragment_len);
        }
        wire
    }

    /// Bytes after a side's last message may still be waiting for the rest of their frame.
    pub fn is_intact(&self) -> bool {
        (0..2).all(|from| self.received[from].starts_with(&self.sent[from]))
    }
}
