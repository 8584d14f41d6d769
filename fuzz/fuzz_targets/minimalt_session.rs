//! Both sides of MinimaLT's handshake for quinn: offers, authenticators and the record's section.

#![no_main]

use std::sync::Arc;

use firstflight_fuzz::{
    Input,
    handshake::Subject,
    world::{self, ALPNS, SERVER, USER},
};
use firstflight_session::{Limits, RatchetPolicy};
use firstflight_testkit::TestClock;
use minimalt::{ClientConfig, Policy, ServerConfig};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let [
        is_delegated,
        has_record,
        is_forged,
        sends_early,
        takes_early,
        ratchets,
        has_user,
        _,
    ] = input.flags();
    let (clock, credential) = (TestClock::new(), world::credential(is_delegated));
    let policies = [
        Policy::anonymous(),
        Policy::strangers(),
        Policy::known([USER.id()]),
    ];
    let mut server = ServerConfig::new(credential.clone())
        .unwrap()
        .with_policy(input.pick(&policies).clone())
        .with_key_capacity(*input.pick(&[64, 1]))
        .with_alpns(ALPNS)
        .with_env(clock.env(1));
    let mut client = ClientConfig::new(&[SERVER.id()])
        .with_identity(has_user.then(|| USER.clone()))
        .with_alpns(&ALPNS[input.below(3)..])
        .with_env(clock.env(2));
    if takes_early {
        server = server.with_early_data_not_forward_secret();
    }
    if sends_early {
        client = client.with_early_data_not_forward_secret();
    }
    if ratchets {
        client = client.with_ratchet(RatchetPolicy::default());
    }
    if has_record {
        let record = server.record(&[], Limits::default()).unwrap();
        client = client.with_record(world::forged(record, is_forged, &credential, input));
    }
    Subject {
        client: Arc::new(client),
        server: Arc::new(server),
        clock,
    }
    .run(input);
});
