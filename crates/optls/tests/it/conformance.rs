//! The conformance suite, once for each kind of credential and each mode.

use firstflight_session::{PeerIdentity, RatchetPolicy};
use firstflight_testkit::conformance::{Case, Subject};
use optls::{CertifiedKey, ClientConfig, Mode, Role, ServerConfig, ServerKey};

use crate::support::*;

fn subject(
    case: &Case,
    client: ClientConfig,
    servers: [ServerConfig; 2],
    peer: PeerIdentity,
) -> Subject {
    let client = client
        .with_alpns(case.client_alpns.clone())
        .with_env(case.env.clone());
    let [server, impostor] = servers.map(|server| {
        server
            .with_alpns(case.server_alpns.clone())
            .with_env(case.env.clone())
    });
    Subject::new(client, server).with_server_identity(peer, impostor)
}

mod period_delegation_and_tickets {
    use super::*;

    firstflight_testkit::conformance!(|case: &Case| {
        let servers = [1, 2].map(|seed| ServerConfig::new(identity(seed)));
        subject(
            case,
            ClientConfig::new([identity(1).id()]),
            servers,
            identity(1).id().into(),
        )
    });
}

mod nonce_delegation_and_ratchet {
    use super::*;

    firstflight_testkit::conformance!(|case: &Case| {
        let client = ClientConfig::new([identity(1).id()])
            .with_mode(Mode::SemiStatic)
            .with_ratchet(RatchetPolicy::default());
        let servers =
            [1, 2].map(|seed| ServerConfig::new(ServerKey::PerNonce(identity(seed).into())));
        subject(case, client, servers, identity(1).id().into())
    });
}

mod certificate {
    use super::*;

    firstflight_testkit::conformance!(|case: &Case| {
        let client = ClientConfig::for_trust(trust_in(&authority(1))).with_mode(Mode::SemiStatic);
        let servers = [1, 2].map(|seed| {
            let credential = authority(seed).certify(
                key(1).public_key(),
                &[NAME],
                Role::Server,
                period(90 * DAY),
            );
            ServerConfig::new(CertifiedKey::new(credential.unwrap(), key(1)).unwrap())
        });
        subject(case, client, servers, PeerIdentity::Name(NAME.into()))
    });
}

fn external(case: &Case, mode: Mode) -> Subject {
    let client = |seed| {
        let client = ClientConfig::pre_shared(psk("label", seed)).with_mode(mode);
        client
            .with_alpns(case.client_alpns.clone())
            .with_env(case.env.clone())
    };
    let [server, impostor] = [1, 2].map(|seed| {
        let server = ServerConfig::pre_shared(psk("label", seed)).with_modes([mode]);
        server
            .with_alpns(case.server_alpns.clone())
            .with_env(case.env.clone())
    });
    let label = PeerIdentity::PreShared(b"label".to_vec());
    Subject::new(client(1), server)
        .with_server_identity(label.clone(), impostor)
        .with_client_identity(label)
        .with_refused_client(client(2))
}

mod external_psk {
    use super::*;

    firstflight_testkit::conformance!(|case: &Case| external(case, Mode::Psk));
}

mod external_psk_dhe {
    use super::*;

    firstflight_testkit::conformance!(|case: &Case| external(case, Mode::PskDhe));
}
