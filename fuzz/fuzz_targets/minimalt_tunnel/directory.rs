//! A directory and a resolver on an emulated network, with edits to what either of them seals.

use std::time::Duration;

use firstflight_fuzz::{
    Input,
    hostile::Script,
    tally,
    world::{self, SERVER, USER, address},
};
use firstflight_testkit::{Link, Network, TestClock};
use minimalt::{
    Client, Destination, Server, Settings,
    directory::{Directory, Names, Resolver},
    proto::Endpoint,
};

const NAMES: [&str; 2] = ["known.test", "unknown.test"];

pub(crate) fn run(input: &mut Input<'_>) {
    let script = Script::default();
    script.run(|| firstflight_fuzz::world::block_on(serve(&script, input)));
}

async fn serve(script: &Script, input: &mut Input<'_>) {
    let (network, clock) = (
        Network::new(1, Link::new(Duration::from_millis(5))),
        TestClock::new(),
    );
    let settings = |seed| {
        Settings::default()
            .with_env(clock.env(seed))
            .with_max_puzzle_bits(6)
    };
    let mut names = Names::default();
    names.insert(NAMES[0], SERVER.id()).unwrap();
    let server = Server::with_socket(&*USER, network.bind(address(0)), settings(1));
    let _directory = Directory::new(server.unwrap(), names);
    let client = Client::with_socket(network.bind(address(1)), settings(2)).unwrap();
    let resolver = Resolver::new(&client, Destination::new(USER.id(), address(0)));

    for seed in 3..9 {
        let [registers, lies, is_delegated, is_forged, waits, ..] = input.flags();
        let name = input.pick(&NAMES);
        if lies {
            script.add_plaintext(input);
        }
        if waits {
            tokio::time::sleep(input.duration().min(Duration::from_secs(70))).await;
        }
        let after = |script: &Script| {
            if script.has_lied() {
                " after a lie"
            } else {
                ""
            }
        };
        if registers {
            let (now, credential) = (tokio::time::Instant::now(), world::credential(is_delegated));
            let settings = settings(seed).with_advertised([address(2)]);
            let server = Endpoint::server(now.into_std(), credential.clone(), settings).unwrap();
            let record = world::forged(
                server.record().unwrap().clone(),
                is_forged,
                &credential,
                input,
            );
            let outcome = resolver.register(name, &record).await;
            tally::parsed(&format!("registered{}", after(script)), outcome);
        } else {
            let outcome = resolver.resolve(name).await;
            tally::parsed(&format!("resolved{}", after(script)), outcome);
        }
        if input.is_empty() {
            break;
        }
    }
}
