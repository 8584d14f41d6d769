//! Both sides of OPTLS in every mode: delegations, certificates, tickets, shared keys, early data.

#![no_main]

use std::sync::{Arc, LazyLock};

use firstflight_fuzz::{
    Input,
    handshake::Subject,
    world::{self, ALPNS, DAY, SERVER},
};
use firstflight_record::Record;
use firstflight_session::{RatchetPolicy, Secret, delivery::NodeId};
use firstflight_testkit::{SeededRandom, Setup, TestClock};
use optls::{
    CertifiedKey, ClientConfig, Curve, DhKey, Mode, Period, Psk, Role, ServerConfig, Trust, x509,
};

static CERTIFIED: LazyLock<(CertifiedKey, Trust)> = LazyLock::new(|| {
    let period = Period::starting(TestClock::START, DAY);
    let root = x509::Signer::root("root", &SERVER, period).unwrap();
    let key = DhKey::generate_with(Curve::X25519, &SeededRandom::new(3));
    let credential = root.certify(key.public(), &[Setup::SERVER_NAME], Role::Server, period);
    let trust = Trust::default().with_roots(root.certificates()).unwrap();
    (CertifiedKey::new(credential.unwrap(), key).unwrap(), trust)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let [
        is_delegated,
        has_record,
        is_forged,
        sends_early,
        takes_early,
        ratchets,
        ..,
    ] = input.flags();
    let (clock, credential) = (TestClock::new(), world::credential(is_delegated));
    let psk = || Psk::new(*b"label", Secret::new([4; 32])).unwrap();
    let (mut client, mut server) = match input.below(4) {
        1 => (
            ClientConfig::pre_shared(psk()),
            ServerConfig::pre_shared(psk()),
        ),
        2 => (
            ClientConfig::new(CERTIFIED.1.clone()),
            ServerConfig::new(CERTIFIED.0.clone()),
        ),
        _ => (
            ClientConfig::new(SERVER.id()),
            ServerConfig::new(credential.clone()),
        ),
    };
    let modes = [Mode::SemiStatic, Mode::PskDhe, Mode::Psk];
    server = server
        .with_modes(&modes[..3 - input.below(3)])
        .with_alpns(ALPNS)
        .with_env(clock.env(1));
    client = client
        .with_mode(*input.pick(&modes))
        .with_alpns(ALPNS[input.below(3)..].to_vec())
        .with_env(clock.env(2));
    if takes_early {
        server = server.with_replayable_early_data().with_replay_filter(16);
    }
    if sends_early {
        client = client.with_replayable_early_data();
    }
    if ratchets {
        client = client.with_ratchet(RatchetPolicy::default());
    }
    if has_record && let Ok(section) = server.record_section() {
        let record = Record::builder(NodeId([7; 16]), 1, TestClock::START, TestClock::START + DAY)
            .alpns(ALPNS)
            .section(optls::VERSION, section)
            .sign(&credential);
        client = client.with_record(world::forged(
            record.unwrap(),
            is_forged,
            &credential,
            input,
        ));
    }
    Subject {
        client: Arc::new(client),
        server: Arc::new(server),
        clock,
    }
    .run(input);
});
