//! A request from a client that has never met the server.

use firstflight::{
    Cause, Cipher, Client, EarlyData, EarlyStatus::*, Error, Handshake, Identity, Record,
    RecordCache, Target, session::ErrorKind,
};
use firstflight_testkit::{Datagram, Link};
use tokio::time::Instant;

use crate::{assert_fails, world::*};

#[tokio::test(start_paused = true)]
async fn with_a_record_the_reply_takes_one_round_trip() {
    let world = World::new();
    let node = world.start(world.server()).await;
    for cipher in [Cipher::Aes128Gcm, Cipher::ChaCha20Poly1305] {
        let client = world
            .client()
            .cipher(cipher)
            .record(node.server.record().await)
            .build()
            .unwrap();
        assert_eq!(world.call(&client, "hello").await.unwrap(), (1, Accepted));
        assert_eq!(world.last(), (true, Option::None));
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_datagram_alone_delivers_the_request() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let mut count = 0;
    world.drop_if(move |_| {
        count += 1;
        count > 1
    });
    let client = world.client_with(node.server.record().await);
    assert_fails!(
        world.call(&client, "hello").await,
        Error::OutcomeUnknown(Cause::TimedOut)
    );
    assert_eq!(world.delivered(), ["hello"]);
}

#[tokio::test(start_paused = true)]
async fn with_no_record_it_takes_two_and_brings_one() {
    let world = World::new();
    let _node = world.start(world.server()).await;
    let folder = tempfile::tempdir().unwrap();
    for expected in [(2, None), (1, Accepted)] {
        let client = world
            .client()
            .cache(RecordCache::on_disk(&folder).unwrap())
            .build()
            .unwrap();
        assert_eq!(world.call(&client, "hello").await.unwrap(), expected);
        client.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_stated_sizes_fit_one_round_trip() {
    let world = World::new();
    let server = world.listen(world.server()).await;
    let (target, record) = (world.target(), server.record().await);
    let sized = |request: firstflight::Request| async move {
        Ok(vec![
            7;
            usize::from(u16::from_be_bytes([
                request.body[0],
                request.body[1]
            ]))
        ])
    };
    tokio::spawn(async move { server.serve(sized).await });

    for (request_len, reply_len, padded, expected) in [
        (8000, 10, false, 1),
        (2, 2200, false, 1),
        (2, 9000, false, 2),
        (2, 2300, true, 1),
        (2, 9000, true, 1),
    ] {
        let mut request = u16::to_be_bytes(reply_len).to_vec();
        request.resize(request_len, 0);
        let (client, start) = (world.client_with(record.clone()), Instant::now());
        let call = client.request(&target, request).expect_reply_of(if padded {
            reply_len.into()
        } else {
            0
        });
        assert_eq!(
            call.send().await.unwrap().body.len(),
            usize::from(reply_len)
        );
        assert_eq!(
            round_trips(start),
            expected,
            "{request_len} bytes for {reply_len}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn auto_skips_the_kem_on_a_fast_network() {
    for (one_way_micros, policy, expected) in [
        (0, EarlyData::Auto, None),
        (0, EarlyData::Always, Accepted),
        (9000, EarlyData::Auto, Accepted),
        (9000, EarlyData::Never, None),
    ] {
        let world = World::new();
        world
            .net
            .set_link(Link::new(std::time::Duration::from_micros(one_way_micros)));
        let _node = world.start(world.server()).await;
        let (client, target) = (
            world.client().early_data(policy).build().unwrap(),
            world.target(),
        );
        client.call(&target, "measure").await.unwrap();
        // The ticket has expired and the record has not.
        world
            .clock
            .suspend(std::time::Duration::from_secs(13 * 3600));
        assert_eq!(
            client.request(&target, "again").send().await.unwrap().early,
            expected,
            "{policy:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn every_handshake_shares_the_port_and_names_a_wrong_server() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let stranger = Identity::from_seed(&[9; 32]).id();
    let wrong = Target::new(stranger, address(SERVER));
    let either: Target = format!("{stranger},{}@{SERVER}", world.identity.id())
        .parse()
        .unwrap();
    for &handshake in Handshake::ALL {
        let client = world.client().handshake(handshake).build().unwrap();
        let start = Instant::now();
        assert_fails!(client.call(&wrong, "no").await, Error::NotDelivered(Cause::Handshake(e)) if e.kind() == ErrorKind::WrongServer);
        assert_eq!(round_trips(start), 1, "{handshake}");
        assert_eq!(
            client
                .request(&either, "yes")
                .send()
                .await
                .unwrap()
                .handshake,
            handshake
        );

        let client = world
            .client()
            .handshake(handshake)
            .record(node.server.record().await)
            .build()
            .unwrap();
        assert_eq!(
            world.call(&client, "yes").await.unwrap().0,
            if handshake == Handshake::Bloom { 1 } else { 2 }
        );
    }
    assert!(world.delivered().iter().all(|body| body == "yes"));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_alpn_fails_by_name_in_one_round_trip() {
    let world = World::new();
    let node = world.start(world.server()).await;
    for &handshake in Handshake::ALL {
        let client = world
            .client()
            .handshake(handshake)
            .alpns(["other"])
            .record(node.server.record().await);
        let start = Instant::now();
        let result = world.call(&client.build().unwrap(), "no").await;
        assert_fails!(result, Error::NotDelivered(Cause::Handshake(e)) if e.kind() == ErrorKind::UnknownAlpn);
        assert_eq!(round_trips(start), 1, "{handshake}");
    }
}

#[tokio::test(start_paused = true)]
async fn forged_and_foreign_records_are_not_used() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let mut forged = node.server.record().await.as_bytes().to_vec();
    forged[300] ^= 1;
    let error = Record::verify(&forged, &[world.identity.id()]).unwrap_err();
    assert!(error.to_string().contains("forged"), "{error}");

    let other = world
        .start_at(
            "192.0.2.2:4433",
            world.server_for(Identity::from_seed(&[9; 32])),
        )
        .await;
    let resolver = Addresses(vec![(SERVER, Some(other.server.record().await))]);
    let client: Client = world.client().resolver(resolver).build().unwrap();
    assert_eq!(
        client
            .request(&world.named_target(), "hello")
            .send()
            .await
            .unwrap()
            .early,
        None
    );
}

#[tokio::test(start_paused = true)]
async fn the_server_serves_on_after_cut_first_flights() {
    let world = World::new();
    let node = world.start(world.server()).await;
    let record = node.server.record().await;
    let first = world
        .first_datagram(&world.client_with(record.clone()), "first")
        .await;
    for len in (0..first.payload.len()).step_by(13) {
        world.net.inject(Datagram::new(
            address("203.0.113.1:9"),
            first.destination,
            &first.payload[..len],
        ));
    }
    assert_eq!(
        world
            .call(&world.client_with(record), "second")
            .await
            .unwrap(),
        (1, Accepted)
    );
    assert_eq!(world.delivered(), ["first", "second"]);
}
