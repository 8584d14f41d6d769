//! Both sides of bloom-quic: KEM offers, tickets, withdrawals, ML-KEM and the record's section.

#![no_main]

use std::sync::{Arc, Mutex};

use bloom_quic::{Attempt, ClientConfig, KeyPolicy, ServerConfig};
use firstflight_fuzz::{
    Input,
    handshake::Subject,
    world::{self, ALPNS, SERVER, USER},
};
use firstflight_session::{ClientHandshake, HandshakeError, Output, Session, Version};
use firstflight_testkit::TestClock;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let [
        has_key,
        has_record,
        is_forged,
        is_delegated,
        has_user,
        withdraws,
        ..,
    ] = input.flags();
    let (clock, credential) = (TestClock::new(), world::credential(is_delegated));
    let post_quantum = input.below(8);
    let server = ServerConfig::new(credential.clone())
        .with_env(clock.env(1))
        .with_alpns(ALPNS)
        .with_post_quantum(matches!(post_quantum, 1 | 2))
        .with_keys(KeyPolicy::fixed(4, 0.1).unwrap());
    // A KEM key is what makes a run slow. Without one, tickets still carry early data.
    if has_key {
        server.maintain_now();
    }
    let mut config = ClientConfig::new([SERVER.id()])
        .with_env(clock.env(2))
        .with_alpns(&ALPNS[input.below(3)..])
        .with_post_quantum(matches!(post_quantum, 2 | 3));
    if has_user {
        config = config.with_identity(USER.clone());
    }
    if let Some(record) = server.records().borrow().clone().filter(|_| has_record) {
        config.learn(world::forged(record, is_forged, &credential, input));
    }
    let client = Arc::new(Client {
        config: Arc::new(config),
        withdraws,
        last: Mutex::default(),
    });
    Subject {
        client,
        server: Arc::new(server),
        clock,
    }
    .run(input);
});

/// A client that can follow each offer with its withdrawal.
struct Client {
    config: Arc<ClientConfig>,
    withdraws: bool,
    last: Mutex<Option<Arc<Attempt>>>,
}

impl ClientHandshake for Client {
    fn version(&self) -> Version {
        bloom_quic::VERSION
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let mut last = self.last.lock().unwrap();
        let attempt = match last.as_ref().and_then(|attempt| attempt.offered()) {
            Some(offer) if self.withdraws => self.config.attempt().withdrawing(offer),
            _ => self.config.attempt(),
        };
        last.insert(Arc::new(attempt))
            .clone()
            .start(name, parameters, out)
    }
}
