//! Both sides of noise-quic: routes in the clear and sealed, payloads, ids and delegations.

#![no_main]

use firstflight_fuzz::{
    Input,
    handshake::Choices,
    samples::RECORDS,
    world::{ALPNS, SERVER, USER},
};
use noise_quic::{ClientAuth, ClientConfig, PrivateKey, ServerConfig, Slot};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let choices = Choices::new(input);
    let (clock, credential) = (&choices.clock, &choices.credential);
    let [has_front, trusts_two, ..] = input.flags();
    let auth = [
        ClientAuth::Optional,
        ClientAuth::Required,
        ClientAuth::Anonymous,
    ];
    let server = ServerConfig::new(credential.clone())
        .unwrap()
        .with_client_auth(*input.pick(&auth))
        .with_alpns(ALPNS)
        .with_env(clock.env(1));
    let trusted = [USER.id(), SERVER.id()]
        .into_iter()
        .skip((!trusts_two).into());
    let mut client = ClientConfig::new(trusted)
        .with_record(credential.delegation().map(|_| RECORDS[1].0.clone()))
        .with_identity(choices.has_user.then(|| USER.clone()))
        .with_alpns(&ALPNS[input.below(3)..])
        .with_env(clock.env(2));
    if has_front {
        let front = PrivateKey::from_bytes(&[9; 32]).unwrap();
        client = client.with_front_key(front.public_key());
        server.keyring().set(Slot::Front, front);
    }
    choices.run(client, server, input);
});
