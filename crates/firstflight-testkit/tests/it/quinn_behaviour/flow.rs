//! The order of quinn's calls and packets, on which the adapter is built.

use std::sync::Arc;
use std::time::Duration;

use firstflight_testkit::{PairError, Verdict};
use quinn::{ConnectError, ConnectionError, EndpointConfig};
use quinn_proto::HashedConnectionIdGenerator;

use super::spy::{Call, Spy};
use super::{DELAY, ROUND_TRIP, SERVER, Toy, endpoints, pair, round_trips, setup};

#[test]
fn keys_are_collected_at_once_and_no_handshake_data_is_asked_for_after_the_end() {
    use Call::{EarlyCrypto, Keys, NextKeys, NoKeys, Read};
    let (setup, spy) = Spy::on_server(setup(Toy::default()));
    let mut pair = pair(setup);
    pair.connect().unwrap();
    let mut calls = spy.take();
    calls.retain(|call| !matches!(call, Call::Decrypt(_) | NoKeys));
    assert!(
        matches!(
            calls[..],
            [Read(_), Keys, Keys, NextKeys, EarlyCrypto, Read(2)]
        ),
        "{calls:?}"
    );

    pair.run_for(10 * ROUND_TRIP).unwrap();
    assert!(!spy.take().contains(&NoKeys));
}

#[test]
fn two_initial_messages_do_not_establish_a_connection() {
    let mut pair = pair(setup(Toy {
        skips_confirmations: true,
        ..Toy::default()
    }));
    pair.start().unwrap();
    pair.run_for(2 * ROUND_TRIP).unwrap();
    assert!(!pair.server.connection().crypto_session().is_handshaking());
    assert!(!pair.client.is_connected() && !pair.server.is_connected());
}

#[test]
fn a_long_message_comes_in_fragments() {
    let (setup, spy) = Spy::on_server(setup(Toy {
        hello_padding: 3000,
        ..Toy::default()
    }));
    pair(setup).connect().unwrap();
    let calls = spy.take();
    let before_keys = calls.iter().take_while(|&&call| call != Call::Keys);
    assert_eq!(
        before_keys
            .filter(|call| matches!(call, Call::Read(_)))
            .count(),
        3
    );
}

#[test]
fn a_server_answers_before_the_client_confirms_only_if_it_has_traffic_keys() {
    for (withholds_keys, expected) in [(false, 1), (true, 2)] {
        assert_eq!(
            round_trips(
                &mut pair(setup(Toy {
                    withholds_keys,
                    ..Toy::early()
                })),
                10
            ),
            expected
        );
    }
}

#[test]
fn a_server_sends_an_unproved_address_three_times_what_it_got() {
    let mut pair = pair(setup(Toy {
        confirmation_padding: 10_000,
        ..Toy::default()
    }));
    pair.start().unwrap();
    pair.run_for(DELAY + DELAY / 2).unwrap();
    assert_eq!(
        (pair.client.take_cost().bytes, pair.server.take_cost().bytes),
        (1200, 3600)
    );
}

#[test]
fn an_endpoint_must_be_told_of_a_custom_version() {
    let mut setup = setup(Toy::default());
    setup.endpoint = EndpointConfig::default();
    assert!(matches!(
        pair(setup).start(),
        Err(PairError::Start(ConnectError::UnsupportedVersion))
    ));
}

#[tokio::test(start_paused = true)]
async fn accept_itself_reads_the_first_message() {
    let (setup, spy) = Spy::on_server(setup(Toy::default()));
    let (_net, client, server) = endpoints(setup);
    let _connecting = client.connect(SERVER, "").unwrap();
    let incoming = server.accept().await.unwrap();
    assert_eq!(spy.take(), []);
    let _accepting = incoming.accept().unwrap();
    assert!(matches!(spy.take()[0], Call::Read(_)));
}

#[tokio::test(start_paused = true)]
async fn a_restarted_server_resets_old_connections_only_with_the_same_two_keys() {
    for (same_reset_key, same_id_key) in [(true, true), (true, false), (false, true)] {
        let mut setup = setup(Toy::default());
        setup
            .endpoint
            .cid_generator(|| Box::new(HashedConnectionIdGenerator::from_key(1)));
        let (net, client, server) = endpoints(setup.clone());
        let connecting = client.connect(SERVER, "").unwrap();
        let (outgoing, _incoming) =
            tokio::join!(connecting, async { server.accept().await.unwrap().await });
        tokio::time::sleep(Duration::from_secs(5)).await;

        // The old process vanishes without a word.
        net.set_filter(|datagram| match datagram.source.port() {
            1 => Verdict::Drop,
            _ => Verdict::Pass,
        });
        net.rebind(SERVER, "10.0.0.1:1".parse().unwrap());
        if !same_reset_key {
            setup.endpoint.reset_key(Arc::new(ring::hmac::Key::new(
                ring::hmac::HMAC_SHA256,
                &[2; 32],
            )));
        }
        if !same_id_key {
            setup
                .endpoint
                .cid_generator(|| Box::new(HashedConnectionIdGenerator::from_key(2)));
        }
        let _restarted = net.endpoint(SERVER, setup.endpoint, Some(setup.server));

        let outgoing = outgoing.unwrap();
        outgoing.send_datagram(vec![0; 100].into()).unwrap();
        let expected = if same_reset_key && same_id_key {
            ConnectionError::Reset
        } else {
            ConnectionError::TimedOut
        };
        assert_eq!(outgoing.closed().await, expected);
    }
}
