//! The settings that the handshakes' targets draw first.

use std::sync::Arc;

use firstflight_record::{Credential, Record};
use firstflight_session::{ClientHandshake, ServerHandshake};
use firstflight_testkit::TestClock;

use super::Subject;
use crate::{Input, world};

/// A target ignores what its handshake does not have.
pub struct Choices {
    pub clock: TestClock,
    pub credential: Credential,
    pub has_record: bool,
    is_forged: bool,
    pub sends_early: bool,
    pub takes_early: bool,
    pub ratchets: bool,
    pub has_user: bool,
}

impl Choices {
    pub fn new(input: &mut Input<'_>) -> Self {
        let flags = input.flags();
        Self {
            clock: TestClock::new(),
            credential: world::credential(flags[0]),
            has_record: flags[1],
            is_forged: flags[2],
            sends_early: flags[3],
            takes_early: flags[4],
            ratchets: flags[5],
            has_user: flags[6],
        }
    }

    /// `record` as the client gets it.
    pub fn published(&self, record: Record, input: &mut Input<'_>) -> Record {
        world::forged(record, self.is_forged, &self.credential, input)
    }

    /// Connects the two sides a few times.
    pub fn run(
        self,
        client: impl ClientHandshake,
        server: impl ServerHandshake,
        input: &mut Input<'_>,
    ) {
        let subject = Subject {
            client: Arc::new(client),
            server: Arc::new(server),
            clock: self.clock,
        };
        subject.run(input);
    }
}
