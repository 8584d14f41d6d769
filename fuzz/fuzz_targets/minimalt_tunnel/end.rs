//! One endpoint and its application, which writes a pattern and checks the one that it reads.

use std::{collections::VecDeque, task::Poll, time::Instant};

use firstflight_fuzz::{hostile::Script, tally};
use minimalt::proto::{ConnectionId, Endpoint};

pub(crate) const SERVICES: [&str; 3] = ["open", "users", "absent"];

pub(crate) struct End {
    pub(crate) endpoint: Endpoint,
    pub(crate) script: Script,
    pub(crate) connections: Vec<Connection>,
    /// Datagrams on their way to the peer.
    pub(crate) outbox: VecDeque<Vec<u8>>,
    pub(crate) is_server: bool,
}

/// A direction of a connection counts up from its first byte. A client starts each connection with
/// another byte, so the server would notice one that came twice.
pub(crate) struct Connection {
    pub(crate) id: ConnectionId,
    next_written: u8,
    first_read: Option<u8>,
    next_read: Option<u8>,
}

impl End {
    pub(crate) fn new(endpoint: Endpoint, is_server: bool) -> Self {
        Self {
            endpoint,
            script: Script::default(),
            connections: Vec::new(),
            outbox: VecDeque::new(),
            is_server,
        }
    }

    pub(crate) fn add(&mut self, id: ConnectionId) {
        let next_written = self.connections.len() as u8;
        self.connections.push(Connection {
            id,
            next_written,
            first_read: None,
            next_read: None,
        });
    }

    pub(crate) fn write(&mut self, now: Instant, index: usize, len: usize, last: bool) {
        let connection = &mut self.connections[index];
        let next = &mut connection.next_written;
        let bytes: Vec<_> = (0..len).map(|at| next.wrapping_add(at as u8)).collect();
        if let Poll::Ready(Ok(written)) = self.endpoint.write(now, connection.id, &bytes, last) {
            *next = next.wrapping_add(written as u8);
        }
    }

    /// Reads all that has arrived. With a hostile peer any bytes are fair.
    pub(crate) fn read(&mut self, now: Instant, is_honest: bool) {
        for connection in &mut self.connections {
            _ = self.endpoint.poll_accepted(connection.id);
            while let Poll::Ready(Ok(Some(piece))) = self.endpoint.read(now, connection.id) {
                tally::count(match (self.is_server, is_honest) {
                    (true, true) => "Server read",
                    (true, false) => "Server read after a lie",
                    (false, true) => "Client read",
                    (false, false) => "Client read after a lie",
                });
                for &byte in piece.bytes.iter().filter(|_| is_honest) {
                    connection.first_read.get_or_insert(byte);
                    let expected = connection.next_read.replace(byte.wrapping_add(1));
                    assert!(expected.is_none_or(|next| next == byte), "bytes changed");
                }
            }
        }
        let mut firsts: Vec<_> = self
            .connections
            .iter()
            .filter_map(|c| c.first_read)
            .collect();
        firsts.sort_unstable();
        let has_twins = firsts.windows(2).any(|pair| pair[0] == pair[1]);
        assert!(
            !(self.is_server && has_twins),
            "a connection was delivered twice"
        );
    }

    /// Does all that the endpoint asks for at `now`. It must then be able to rest.
    pub(crate) fn drive(&mut self, now: Instant) {
        for _ in 0..64 {
            while let Some(job) = self.endpoint.poll_job() {
                self.endpoint.finish_job(now, job.run());
            }
            let mut datagram = Vec::new();
            while self
                .script
                .run(|| self.endpoint.poll_transmit(now, 1, &mut datagram))
                .is_some()
            {
                self.outbox.push_back(datagram.clone());
                assert!(
                    self.outbox.len() < 100_000,
                    "the endpoint sends without end"
                );
            }
            while self.endpoint.poll_event().is_some() {}
            for service in SERVICES {
                while let Some(id) = self.endpoint.accept(service) {
                    self.add(id);
                }
            }
            if self.endpoint.poll_timeout().is_none_or(|due| due > now) {
                return;
            }
            self.endpoint.handle_timeout(now);
        }
        panic!("the endpoint's timer spins");
    }
}
