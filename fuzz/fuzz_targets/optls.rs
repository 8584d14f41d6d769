//! Both sides of OPTLS in every mode: delegations, certificates, tickets, shared keys, early data.

#![no_main]

use std::sync::LazyLock;

use firstflight_fuzz::{
    Input,
    handshake::Choices,
    samples::{AUTHORITY, PERIOD, TRUST, dh_key},
    world::{ALPNS, DAY, SERVER},
};
use firstflight_record::Record;
use firstflight_session::{RatchetPolicy, Secret, delivery::NodeId};
use firstflight_testkit::{Setup, TestClock};
use optls::{CertifiedKey, ClientConfig, Curve, Mode, Psk, Role, ServerConfig};

static CERTIFIED: LazyLock<CertifiedKey> = LazyLock::new(|| {
    let key = dh_key(Curve::X25519);
    let credential = AUTHORITY.certify(
        key.public_key(),
        &[Setup::SERVER_NAME],
        Role::Server,
        *PERIOD,
    );
    CertifiedKey::new(credential.unwrap(), key).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let choices = Choices::new(input);
    let (clock, credential) = (&choices.clock, &choices.credential);
    let psk = || Psk::new(*b"label", Secret::new([4; 32])).unwrap();
    let (mut client, mut server) = match input.below(4) {
        1 => (
            ClientConfig::pre_shared(psk()),
            ServerConfig::pre_shared(psk()),
        ),
        2 => (
            ClientConfig::for_trust(TRUST.clone()),
            ServerConfig::new(CERTIFIED.clone()),
        ),
        _ => (
            ClientConfig::new([SERVER.id()]),
            ServerConfig::new(credential.clone()),
        ),
    };
    let modes = [Mode::SemiStatic, Mode::PskDhe, Mode::Psk];
    server = server
        .with_modes(modes.into_iter().take(3 - input.below(3)))
        .with_alpns(ALPNS)
        .with_env(clock.env(1));
    client = client
        .with_mode(*input.pick(&modes))
        .with_alpns(ALPNS[input.below(3)..].to_vec())
        .with_env(clock.env(2));
    if choices.takes_early {
        server = server.with_early_data_replayable().with_replay_filter(16);
    }
    if choices.sends_early {
        client = client.with_early_data_replayable();
    }
    if choices.ratchets {
        client = client.with_ratchet(RatchetPolicy::default());
    }
    if choices.has_record
        && let Ok(section) = server.record_section()
    {
        let record = Record::builder(NodeId([7; 16]), 1, TestClock::START, TestClock::START + DAY)
            .alpns(ALPNS)
            .section(optls::VERSION, section)
            .sign(credential);
        client = client.with_record(choices.published(record.unwrap(), input));
    }
    choices.run(client, server, input);
});
