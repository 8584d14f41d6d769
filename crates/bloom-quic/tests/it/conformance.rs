use bloom_quic::{ClientConfig, KeyPolicy, ServerConfig};
use firstflight_record::Identity;
use firstflight_session::aead::Cipher;
use firstflight_testkit::conformance::{Case, Subject};

fn subject(case: &Case, has_record: bool, tune: fn(ClientConfig) -> ClientConfig) -> Subject {
    let [identity, impostor, user] = [(); 3].map(|()| Identity::generate_with(&*case.env.random));
    let server = |identity: &Identity| {
        ServerConfig::new(identity)
            .with_env(case.env.clone())
            .with_alpns(&case.server_alpns)
            .with_post_quantum(true)
            .with_keys(KeyPolicy::fixed(64, 0.01).unwrap())
    };
    let (server, impostor) = (server(&identity), server(&impostor));
    server.maintain_now();
    let client = ClientConfig::new([identity.id()])
        .with_env(case.env.clone())
        .with_alpns(&case.client_alpns);
    let client = tune(client.with_identity(user.clone()));
    if has_record {
        client.learn(server.records().borrow().clone().unwrap());
    }
    Subject::new(client, server)
        .with_server_identity(identity.id().into(), impostor)
        .with_client_identity(user.id().into())
}

mod without_a_record {
    use super::*;
    firstflight_testkit::conformance!(|case: &Case| subject(case, false, |client| client));
}

mod with_a_record_and_chacha20 {
    use super::*;
    firstflight_testkit::conformance!(|case: &Case| subject(case, true, |client| client
        .with_cipher(Cipher::ChaCha20Poly1305)));
}

mod post_quantum {
    use super::*;
    firstflight_testkit::conformance!(
        |case: &Case| subject(case, true, |client| client.with_post_quantum(true))
    );
}
