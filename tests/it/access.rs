//! Who may connect.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use firstflight::{
    Cause, Credential, EarlyStatus::*, Error, Handshake, Identity, record::Delegation,
    session::ErrorKind,
};
use firstflight_testkit::TestClock;
use tokio::time::Instant;

use crate::{assert_fails, world::*};

#[tokio::test(start_paused = true)]
async fn only_listed_clients_get_a_byte_through_and_the_rest_learn_why() {
    let world = World::new();
    let [member, stranger] = [2, 3].map(|seed| Identity::from_seed(&[seed; 32]));
    let node = world
        .start(world.server().allow([member.id()].into_iter().collect()))
        .await;
    let record = node.server.record().await;
    for &handshake in Handshake::ALL
        .iter()
        .filter(|&&handshake| handshake != Handshake::Optls)
    {
        for has_record in [false, true] {
            let client = || {
                let client = world.client().handshake(handshake);
                if has_record {
                    client.record(record.clone())
                } else {
                    client
                }
            };
            for client in [client(), client().identity(stranger.clone())] {
                let start = Instant::now();
                assert_fails!(
                    world.call(&client.build().unwrap(), "no").await,
                    Error::NotDelivered(Cause::Refused)
                );
                assert_eq!(round_trips(start), 2);
            }
            world
                .call(&client().identity(member.clone()).build().unwrap(), "yes")
                .await
                .unwrap();
            assert_eq!(
                world.last(),
                (
                    has_record && handshake == Handshake::Bloom,
                    Some(member.id())
                )
            );
        }
    }
    assert!(world.delivered().iter().all(|body| body == "yes"));
}

#[tokio::test(start_paused = true)]
async fn optls_says_that_it_cannot_use_a_client_key() {
    let world = World::new();
    let error = world
        .client()
        .handshake(Handshake::Optls)
        .identity(Identity::from_seed(&[2; 32]))
        .build()
        .unwrap_err();
    assert!(error.to_string().contains("only the server"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn the_callback_is_awaited_and_is_asked_again_for_a_ticket() {
    let world = World::new();
    let is_welcome = Arc::new(AtomicBool::new(true));
    let answer = is_welcome.clone();
    let authorize = move |_| {
        let answer = answer.load(Ordering::SeqCst);
        async move {
            pause(1).await;
            answer
        }
    };
    let node = world.start(world.server().authorize(authorize)).await;
    let client = world.client_with(node.server.record().await);
    assert_eq!(world.call(&client, "yes").await.unwrap(), (11, Accepted));
    idle().await;
    is_welcome.store(false, Ordering::SeqCst);
    assert_fails!(
        world.call(&client, "no").await,
        Error::NotDelivered(Cause::Refused)
    );
    assert_eq!(world.delivered(), ["yes"]);
}

#[tokio::test(start_paused = true)]
async fn an_allow_file_is_reloaded_and_a_removed_client_is_disconnected() {
    let world = World::new();
    let [first, second] = [2, 3].map(|seed| Identity::from_seed(&[seed; 32]));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, first.id().to_string()).unwrap();
    let _node = world.start(world.server().allow_file(file.path())).await;
    let [first_client, second_client] =
        [&first, &second].map(|user| world.client().identity(user.clone()).build().unwrap());
    let connection = first_client.connect(&world.target()).await.unwrap();

    std::fs::write(&file, "not an id").unwrap();
    pause(2).await;
    world
        .call(&first_client, "the last good list holds")
        .await
        .unwrap();
    assert_fails!(
        world.call(&second_client, "no").await,
        Error::NotDelivered(Cause::Refused)
    );

    std::fs::write(&file, format!("# new\r\n{}\r\n", second.id())).unwrap();
    assert!(matches!(connection.closed().await, Cause::Revoked));
    world.call(&second_client, "yes").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_delegated_node_serves_until_its_delegation_ends_and_again_once_renewed() {
    let world = World::new();
    let node_key = Identity::from_seed(&[4; 32]);
    let hour = Duration::from_secs(3600);
    let delegate = |hours| {
        Delegation::issue(
            &world.identity,
            node_key.id(),
            TestClock::START - hour,
            TestClock::START + hours * hour,
        )
        .unwrap()
    };
    let credential = Credential::from(&node_key)
        .with_delegation(delegate(1))
        .unwrap();
    let node = world.start(world.server_for(credential.clone())).await;
    let call = async |handshake| {
        let client = world
            .client()
            .handshake(handshake)
            .record(node.server.record().await);
        world.call(&client.build().unwrap(), "hello").await
    };
    for &handshake in Handshake::ALL {
        call(handshake).await.unwrap();
    }
    let returning = world.client().build().unwrap();
    world.call(&returning, "brings a ticket").await.unwrap();
    world.clock.suspend(2 * hour);
    assert_fails!(
        world.call(&returning, "not for an expired node").await,
        Error::NotDelivered(_)
    );
    for &handshake in Handshake::ALL {
        assert_fails!(call(handshake).await, Error::NotDelivered(Cause::Handshake(e)) if e.kind() == ErrorKind::Expired);
    }
    credential.renew(delegate(5)).unwrap();
    pause(5).await;
    for &handshake in Handshake::ALL {
        call(handshake).await.unwrap();
    }
    assert_eq!(call(Handshake::Bloom).await.unwrap(), (1, Accepted));
}

#[tokio::test(start_paused = true)]
async fn no_handshake_shows_a_clients_id_on_the_wire() {
    use firstflight::session::gate::Gate;

    let world = World::new();
    let user = Identity::from_seed(&[2; 32]);
    let node = world.start(world.server()).await;
    let shows = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    let versions =
        [Handshake::Bloom, Handshake::Noise, Handshake::Minimalt].map(Handshake::version);

    // Initial packets are protected by public keys, so an observer reads a hello as the gate does.
    let gate = Gate::new(
        world.net.bind(address("203.0.113.1:1")),
        versions,
        world.env().clock,
    );
    let observer = firstflight::session::adapter::endpoint_config(versions);
    let config = quinn::ServerConfig::from(
        firstflight::session::adapter::Handshakes::new()
            .with(Arc::new(bloom_quic::ServerConfig::new(&user)))
            .with(Arc::new(noise_quic::ServerConfig::new(&user).unwrap()))
            .with(Arc::new(
                firstflight::minimalt::ServerConfig::new(&user).unwrap(),
            )),
    );
    let observer = quinn::Endpoint::new_with_abstract_socket(
        observer,
        Some(config),
        gate.clone(),
        Arc::new(quinn::TokioRuntime),
    )
    .unwrap();

    for handshake in [Handshake::Bloom, Handshake::Noise, Handshake::Minimalt] {
        let client = world.client().handshake(handshake).identity(user.clone());
        let client = client.record(node.server.record().await).build().unwrap();
        let capture = world.net.capture();
        world.call(&client, "hello").await.unwrap();
        assert_eq!(world.last().1, Some(user.id()));

        let mut datagrams = capture.take();
        datagrams.retain(|datagram| datagram.source == client.local_addr().unwrap());
        let mut first = datagrams[0].clone();
        first.destination = observer.local_addr().unwrap();
        world.net.inject(first);
        let incoming = observer.accept().await.unwrap();
        let hello = gate.hello(&incoming).unwrap().message;
        incoming.ignore();
        assert!(handshake != Handshake::Bloom || shows(&hello, firstflight::ALPN));
        for bytes in datagrams
            .iter()
            .map(|datagram| &datagram.payload[..])
            .chain([&hello[..]])
        {
            assert!(
                !shows(bytes, user.id().as_bytes())
                    && !shows(bytes, user.id().to_x25519().as_bytes()),
                "{handshake}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tls_shows_no_clients_id_on_the_wire() {
    use firstflight::session::codec::Reader;
    use quinn::rustls::{Side, crypto::ring::cipher_suite, quic::Version};

    let (world, user) = (World::new(), Identity::from_seed(&[2; 32]));
    let _node = world.start(world.server()).await;
    let client = world
        .client()
        .handshake(Handshake::Tls)
        .identity(user.clone());
    let (client, capture) = (client.build().unwrap(), world.net.capture());
    world.call(&client, "hello").await.unwrap();
    assert_eq!(world.last().1, Some(user.id()));
    let datagrams = capture.take();

    // Anyone can open an Initial packet.
    let first = &datagrams[0].payload;
    let mut reader = Reader::new(&first[5..]);
    let [destination, _, _] = ["id", "id", "token"].map(|field| reader.vector(field).unwrap());
    let len = reader.varint("length").unwrap() as usize;
    let at = first.len() - reader.rest().len();
    let suite = cipher_suite::TLS13_AES_128_GCM_SHA256.tls13().unwrap();
    let keys = suite
        .quic_suite()
        .unwrap()
        .keys(destination, Side::Server, Version::V1)
        .remote;
    let mut packet = first[..at + len].to_vec();
    let (start, number) = packet.split_at_mut(at);
    let sample = &first[at + 4..at + 20];
    keys.header
        .decrypt_in_place(sample, &mut start[0], &mut number[..4])
        .unwrap();
    let end = at + 1 + usize::from(packet[0] & 3);
    let (header, body) = packet.split_at_mut(end);
    let number = header[at..]
        .iter()
        .fold(0, |number, &byte| number << 8 | u64::from(byte));
    let hello = keys.packet.decrypt_in_place(number, header, body).unwrap();

    let shows = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|seen| seen == part);
    assert!(shows(hello, firstflight::ALPN));
    for bytes in datagrams
        .iter()
        .map(|sent| &sent.payload[..])
        .chain([hello])
    {
        assert!(!shows(bytes, user.id().as_bytes()));
    }
}
