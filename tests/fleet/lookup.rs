//! What a client asks DNS, how long it keeps the answer, and which node it picks.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight::{Cause, Client, EarlyStatus, Error, dns::mock::Fault};
use tokio::net::UdpSocket;

use crate::{
    assert_fails,
    service::{NAME, Service},
    world::{SERVER, address},
};

/// A, AAAA, the index, and the six names of slot 0.
const FIRST_ROUND: usize = 9;
const TTL: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_new_client_needs_one_round_trip_to_the_resolver_and_one_to_the_server() {
    let service = Service::new().await;
    let _node = service.node(1).await;

    // It answers nothing until it has every question, and nothing afterwards. It has no TCP port.
    let gate = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let resolver = firstflight::dns::Resolver::new([gate.local_addr().unwrap()]).unwrap();
    let upstream = service.dns.address();
    let one_round = async {
        let (mut questions, mut buffer) = (BTreeMap::new(), [0; 1500]);
        while questions.len() < FIRST_ROUND {
            let (len, asker) = gate.recv_from(&mut buffer).await.unwrap();
            let question = buffer[2..len].to_vec();
            questions.insert(question, (buffer[..len].to_vec(), asker));
        }
        let relay = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for (question, asker) in questions.into_values() {
            relay.send_to(&question, upstream).await.unwrap();
            let len = relay.recv(&mut buffer).await.unwrap();
            gate.send_to(&buffer[..len], asker).await.unwrap();
        }
    };
    // Only the client's first flight gets through: what it sends before the server is heard.
    let heard = Arc::new(Mutex::new(false));
    service.world.drop_if(move |datagram| {
        let (mut heard, is_answer) = (heard.lock().unwrap(), datagram.source.port() == 5000);
        *heard |= is_answer;
        *heard && !is_answer
    });

    let client = service.world.client().dns(resolver).build().unwrap();
    let (response, ()) = tokio::join!(client.request(&service.target, "hello").send(), one_round);
    let response = response.unwrap();
    assert_eq!(
        (&response.body[..], response.early),
        (&b"hello"[..], EarlyStatus::Accepted)
    );
}

#[tokio::test]
async fn a_target_with_a_port_looks_up_addresses_only() {
    let service = Service::new().await;
    let _node = service.node(1).await;
    service.dns.add_address(NAME, "192.0.2.1".parse().unwrap());
    let before = service.dns.stats().udp_queries;

    let target = format!("{}:5000", service.target).parse().unwrap();
    let response = service.client().request(&target, "hello").send().await;
    assert_eq!(response.unwrap().early, EarlyStatus::None);
    assert_eq!(service.dns.stats().udp_queries - before, 2);
}

#[tokio::test]
async fn by_default_a_target_with_a_port_is_found_in_the_hosts_file() {
    let service = Service::new().await;
    let server = service.world.server().bind("127.0.0.1:0").await.unwrap();
    let target = format!("{}@localhost:{}", server.id(), server.local_addr().port());
    let connection = Client::new()
        .unwrap()
        .connect(&target.parse().unwrap())
        .await;
    assert_eq!(connection.unwrap().peer(), Some(server.id()));
}

#[tokio::test]
async fn without_a_record_the_addresses_and_the_default_port_are_used() {
    let service = Service::new().await;
    let _node = service.world.start(service.world.server()).await;
    service.dns.add_address(NAME, address(SERVER).ip());
    let client = service.client();
    let response = client.request(&service.target, "hello").send().await;
    assert_eq!(response.unwrap().early, EarlyStatus::None);
}

#[tokio::test]
async fn a_name_that_does_not_exist_is_named_in_the_error() {
    let service = Service::new().await;
    assert_fails!(
        service.client().call(&service.target, "hello").await,
        Error::NotDelivered(Cause::Resolve(error)) if error.to_string().contains(NAME)
    );
}

#[tokio::test]
async fn an_answer_is_kept_for_its_ttl_and_beyond_while_dns_is_down() {
    let service = Service::new().await;
    let (_first, resolver) = (service.node(1).await, service.dns.resolver());
    let client = service.builder().dns(resolver.clone()).build().unwrap();
    // The resolver's own cache runs on the real clock.
    let pass = |time| {
        resolver.clear_cache();
        service.world.clock.suspend(time);
    };
    let reached = async || {
        BTreeSet::from([
            service.reached(&client).await,
            service.reached(&client).await,
        ])
    };
    assert_eq!(reached().await, [1].into());

    let _second = service.node(2).await;
    pass(TTL / 4);
    assert_eq!(reached().await, [1].into());
    pass(TTL);
    assert_eq!(reached().await, [1, 2].into());

    service.dns.set_fault(Fault::Down);
    pass(2 * TTL);
    assert_eq!(reached().await, [1, 2].into());
}

#[tokio::test]
async fn one_client_takes_the_nodes_in_turn() {
    let service = Service::new().await;
    let _nodes = (
        service.node(1).await,
        service.node(2).await,
        service.node(3).await,
    );
    let (client, mut counts) = (service.client(), [0; 3]);
    for _ in 0..12 {
        counts[usize::from(service.reached(&client).await) - 1] += 1;
    }
    assert_eq!(counts, [4, 4, 4]);
}

#[tokio::test]
async fn new_clients_spread_over_a_fleet_that_is_larger_than_their_sample() {
    let service = Service::new().await;
    let (mut nodes, mut counts) = (Vec::new(), [0; 6]);
    for host in 1..=6 {
        nodes.push(service.node(host).await);
    }
    for _ in 0..20 {
        let client = service.client();
        for _ in 0..4 {
            counts[usize::from(service.reached(&client).await) - 1] += 1;
        }
    }
    // Every lookup reads slot 0, whose node must not get a quarter of the load for that.
    assert!(counts.iter().all(|n| (5..20).contains(n)), "{counts:?}");
}

#[tokio::test]
async fn a_dead_node_costs_one_connection_and_is_then_avoided() {
    let service = Service::new().await;
    let _nodes = (
        service.node(1).await,
        service.node(2).await,
        service.node(3).await,
    );
    let dead = address("192.0.2.2:5000");
    service
        .world
        .drop_if(move |datagram| datagram.destination == dead);
    let client = service.client();
    let call = async |body: usize| {
        // Time away makes the client let go of its open connection.
        service.world.clock.suspend(Duration::from_secs(15));
        let call = client.request(&service.target, body.to_string());
        call.idempotent().send().await.unwrap().early
    };
    let mut calls = 0;
    while call(calls).await != EarlyStatus::Resent {
        calls += 1;
        assert!(calls < 6, "the dead node was never tried");
    }
    assert_eq!(service.world.delivered().len(), calls + 1);

    let mut reached = BTreeSet::new();
    for _ in 0..6 {
        // An offer to the dead node would end with its outcome unknown.
        reached.insert(service.reached(&client).await);
    }
    assert_eq!(reached, [1, 3].into());
}
