//! The directory and name service.

use std::sync::{Arc, Mutex};

use firstflight_record::{Id, Record};
use firstflight_session::{Clock, Version};
use minimalt::{
    Cause, Client, Destination, Refusal, Server, VERSION,
    directory::{Directory, DirectoryError, Lookup, Names, Resolver, Upstream},
};
use tokio::time::sleep;

use crate::world::*;

const DIRECTORY: &str = "10.0.0.53:4435";

/// `a` and `b` belong to the identity that [`World::server`] has.
fn start(world: &World) -> Directory {
    let names = Names::parse(&format!("a {0}\nb {0}", identity(1).id())).unwrap();
    let (socket, settings) = (
        world.net.bind(address(DIRECTORY)),
        world.seeded(Directory::settings()),
    );
    Directory::new(
        Server::with_socket(identity(53), socket, settings).unwrap(),
        names,
    )
}

fn resolver(client: &Client) -> Resolver {
    Resolver::new(
        client,
        Destination::new(identity(53).id(), address(DIRECTORY)),
    )
}

/// A resolver on the server's host.
fn registrar(world: &World) -> Resolver {
    resolver(&Client::with_socket(world.net.bind(address("10.0.0.1:0")), world.settings()).unwrap())
}

fn refused<T>(name: &str, refusal: Refusal) -> Result<T, DirectoryError> {
    Err(DirectoryError::Refused {
        name: name.into(),
        refusal,
    })
}

/// `record` again, with a later serial and `extra` more bytes.
fn enlarged(record: &Record, extra: usize) -> Record {
    Record::builder(
        record.node_id(),
        record.serial() + 1,
        record.not_before(),
        record.not_after(),
    )
    .addresses(record.addresses().to_vec())
    .section(VERSION, record.section(VERSION).unwrap())
    .section(Version(9), vec![0; extra])
    .sign(&identity(1).into())
    .unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_reply_takes_three_round_trips_from_a_cold_boot_and_two_with_a_lookup() {
    let world = World::new();
    let (_directory, server, registrar) = (start(&world), world.server(), registrar(&world));
    registrar
        .register("a", &enlarged(&server.record(), 2500))
        .await
        .unwrap();
    registrar.register("b", &server.record()).await.unwrap();

    let resolver = resolver(&world.client());
    let call = async |name| {
        timed(async {
            resolver
                .tunnel(name)
                .await
                .unwrap()
                .call("echo", name)
                .await
                .unwrap()
        })
        .await
        .1
    };
    assert_eq!(
        [call("a").await, call("b").await, call("B.").await],
        [3.0, 2.0, 1.0]
    );
    assert_eq!(world.requests(), ["a", "b", "B."]);
}

#[tokio::test(start_paused = true)]
async fn each_refusal_names_its_cause() {
    let world = World::new();
    let (directory, server, resolver) = (start(&world), world.server(), resolver(&world.client()));
    let other = world.server_at("10.0.0.9:1", identity(9).into(), world.settings());
    let wildcard = world.server_at("0.0.0.0:2", identity(1).into(), world.settings());
    let (old, new) = (server.record(), enlarged(&server.record(), 0));
    let now = world.clock.wall();
    let for_quinn = minimalt::ServerConfig::new(identity(1))
        .unwrap()
        .with_env(world.clock.env(1));
    let for_quinn = for_quinn
        .record(old.addresses(), Default::default())
        .unwrap();

    assert_eq!(
        resolver.resolve("c").await,
        refused("c", Refusal::UnknownName)
    );
    assert_eq!(
        resolver.resolve("").await,
        refused("", Refusal::UnknownName)
    );
    assert_eq!(
        resolver.resolve("a").await,
        refused("a", Refusal::NotRegistered)
    );
    assert_eq!(
        resolver.register("c", &old).await,
        refused("c", Refusal::UnknownName)
    );
    assert_eq!(
        resolver.keep_registered("a", &other).await.map(drop),
        refused("a", Refusal::WrongIdentity)
    );
    assert_eq!(
        resolver.register("a", &wildcard.record()).await,
        refused("a", Refusal::NoAddress)
    );
    assert_eq!(
        resolver.register("a", &for_quinn).await,
        refused("a", Refusal::BadRecord)
    );
    assert_eq!(resolver.register("a", &new).await, Ok(()));
    assert_eq!(
        resolver.register("a", &old).await,
        refused("a", Refusal::OlderRecord)
    );
    assert_eq!(resolver.resolve("a").await, Ok(new));

    world.clock.set_wall(now + 1000 * SECOND);
    assert_eq!(
        resolver.resolve("a").await,
        refused("a", Refusal::NotRegistered)
    );
    assert_eq!(
        resolver.register("a", &old).await,
        refused("a", Refusal::Expired)
    );
    world.clock.set_wall(now);

    let client =
        Client::with_socket(world.net.bind(address("10.0.0.8:0")), world.settings()).unwrap();
    assert_eq!(
        Resolver::new(&client, old).resolve("a").await,
        refused("a", Refusal::NotADirectory)
    );

    // Down under an open tunnel, and down from the start.
    directory.server().abort().await;
    for resolver in [resolver, self::resolver(&client)] {
        let error = resolver.resolve("b").await.unwrap_err();
        assert_eq!(error, DirectoryError::Unreachable(Cause::NoAnswer));
        assert_eq!(
            error.to_string(),
            "cannot reach the directory: the server did not answer"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_registers_each_new_record_by_itself() {
    let world = World::new();
    let (_directory, resolver) = (start(&world), resolver(&world.client()));
    let server = world.server_with(world.settings().with_key_lifetime(66 * SECOND));
    let _registration = registrar(&world)
        .keep_registered("a", &server)
        .await
        .unwrap();
    for _ in 0..3 {
        let record = server.next_record(&server.record()).await.unwrap();
        sleep(RTT).await;
        assert_eq!(resolver.resolve("a").await, Ok(record));
    }
}

#[tokio::test(start_paused = true)]
async fn after_the_directory_restarts_servers_register_again_and_clients_find_them() {
    let world = World::new();
    let (server, resolver) = (world.server(), resolver(&world.client()));
    // The server starts first.
    let registration = registrar(&world)
        .keep_registered("a", &server)
        .await
        .unwrap();
    assert_eq!(
        registration.status(),
        Err(DirectoryError::Unreachable(Cause::NoAnswer))
    );

    for crash in [true, false, true] {
        let directory = start(&world);
        sleep(12 * SECOND).await;
        assert_eq!(registration.status(), Ok(()));
        assert_eq!(
            resolver
                .tunnel("a")
                .await
                .unwrap()
                .call("echo", "found")
                .await,
            Ok("found".into())
        );
        sleep(30 * SECOND).await;
        match crash {
            true => directory.server().abort().await,
            false => directory.shutdown().await,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn new_names_keep_only_the_records_whose_binding_stays() {
    let world = World::new();
    let (directory, server, resolver) = (start(&world), world.server(), resolver(&world.client()));
    resolver.register("a", &server.record()).await.unwrap();
    resolver.register("b", &server.record()).await.unwrap();
    directory
        .set_names(Names::parse(&format!("a {}\nb {}", server.id(), identity(9).id())).unwrap());
    assert_eq!(resolver.resolve("a").await, Ok(server.record()));
    assert_eq!(
        resolver.resolve("b").await,
        refused("b", Refusal::NotRegistered)
    );
}

/// A stand-in for DNS that gives its answers from the last to the first.
#[derive(Clone, Default)]
struct Dns(Arc<Mutex<Vec<Option<Vec<Record>>>>>);

impl Upstream for Dns {
    fn look_up(&self, name: &str, id: Id) -> Lookup {
        assert_eq!((name, id), ("a", identity(1).id()));
        let answer = self.0.lock().unwrap().pop().expect("one lookup too many");
        Box::pin(async {
            sleep(RTT).await;
            Ok(answer.ok_or("SERVFAIL")?)
        })
    }
}

#[tokio::test(start_paused = true)]
async fn the_directory_looks_upstream_once_and_checks_what_it_finds() {
    let (world, dns) = (World::new(), Dns::default());
    let (_directory, server) = (start(&world).with_upstream(dns.clone()), world.server());
    let forged = world
        .server_at("10.0.0.9:1", identity(9).into(), world.settings())
        .record();
    *dns.0.lock().unwrap() = vec![
        Some(vec![forged.clone(), server.record()]),
        Some(vec![forged]),
        None,
    ];
    let (first, second) = (resolver(&world.client()), registrar(&world));

    assert_eq!(first.resolve("c").await, refused("c", Refusal::UnknownName));
    for refusal in [Refusal::Upstream, Refusal::NotRegistered] {
        assert_eq!(
            timed(first.resolve("a")).await,
            (refused("a", refusal), 2.0)
        );
        assert_eq!(second.resolve("a").await, refused("a", refusal));
        sleep(6 * SECOND).await;
    }
    assert_eq!(
        tokio::join!(first.resolve("a"), second.resolve("a")),
        (Ok(server.record()), Ok(server.record()))
    );
    assert_eq!(registrar(&world).resolve("a").await, Ok(server.record()));
    assert!(dns.0.lock().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_directory_is_no_amplifier() {
    let world = World::new();
    let (directory, server, client) = (start(&world), world.server(), world.client());
    registrar(&world)
        .register("a", &enlarged(&server.record(), 7500))
        .await
        .unwrap();

    // First T1, and then T2 with four requests for the largest record, all in a victim's name.
    for resolver in [
        resolver(&client),
        Resolver::new(&client, directory.server().record()),
    ] {
        let resolve = || resolver.resolve("a");
        let lookups = async {
            assert!(
                tokio::join!(resolve(), resolve(), resolve(), resolve())
                    .0
                    .is_err()
            )
        };
        assert!(world.reflected_share("10.6.6.6:1", lookups).await > 0.0);
        sleep(20 * SECOND).await;
    }
    assert_eq!(
        directory.server().tunnel_count(),
        0,
        "tunnels from an unproven address are collected"
    );
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_shares_a_dead_tunnel_fails_with_the_first_to_give_up() {
    let world = World::new();
    let (directory, resolver) = (start(&world), resolver(&world.client()));
    resolver.resolve("a").await.unwrap_err();
    directory.server().abort().await;
    let second = async {
        sleep(5 * SECOND).await;
        timed(resolver.resolve("b")).await
    };
    let silence = Err(DirectoryError::Unreachable(Cause::NoAnswer));
    assert_eq!(
        tokio::join!(resolver.resolve("a"), second),
        (silence.clone(), (silence, 50.1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_that_outlives_its_upstream_still_answers() {
    let world = World::new();
    let _server = start(&world).with_upstream(Dns::default()).server().clone();
    assert_eq!(
        resolver(&world.client()).resolve("a").await,
        refused("a", Refusal::NotRegistered)
    );
}
