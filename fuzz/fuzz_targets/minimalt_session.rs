//! Both sides of MinimaLT's handshake for quinn: offers, authenticators and the record's section.

#![no_main]

use firstflight_fuzz::{
    Input,
    handshake::Choices,
    world::{ALPNS, SERVER, USER},
};
use firstflight_session::{Limits, RatchetPolicy};
use minimalt::{ClientConfig, Policy, ServerConfig};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let choices = Choices::new(input);
    let (clock, credential) = (&choices.clock, &choices.credential);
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
    let mut client = ClientConfig::new([SERVER.id()])
        .with_identity(choices.has_user.then(|| USER.clone()))
        .with_alpns(&ALPNS[input.below(3)..])
        .with_env(clock.env(2));
    if choices.takes_early {
        server = server.with_early_data_not_forward_secret();
    }
    if choices.sends_early {
        client = client.with_early_data_not_forward_secret();
    }
    if choices.ratchets {
        client = client.with_ratchet(RatchetPolicy::default());
    }
    if choices.has_record {
        let record = server.record(&[], Limits::default()).unwrap();
        client = client.with_record(choices.published(record, input));
    }
    choices.run(client, server, input);
});
