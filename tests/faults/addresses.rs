//! Addresses that change, and addresses at which nobody listens.

use std::net::SocketAddr;

use firstflight::{Candidate, Handshake, Record, Resolve, Resolving, Target};
use tokio::time::{sleep, timeout};

use crate::rig::{ROUND_TRIP, Rig, SECOND};

/// Gives the same addresses for every name.
pub(crate) struct Fixed(pub(crate) Vec<SocketAddr>, pub(crate) Option<Record>);

impl Resolve for Fixed {
    fn resolve<'a>(&'a self, _: &'a Target) -> Resolving<'a> {
        let candidate = |&address| Candidate::new(address, self.1.clone());
        Box::pin(async move { Ok(self.0.iter().map(candidate).collect()) })
    }
}

#[tokio::test(start_paused = true)]
async fn a_transfer_survives_a_new_port_a_new_address_and_a_new_socket() {
    for &handshake in Handshake::ALL {
        let rig = Rig::new();
        let node = rig.echo(rig.server()).await;
        let client = rig.client_of(&node, handshake);
        let inside = client.local_addr().unwrap();
        let last = SocketAddr::from(([10, 3, 0, 1], 7));
        let capture = rig.net.capture();
        let moves = async {
            sleep(3 * ROUND_TRIP).await;
            rig.net.rebind(inside, (inside.ip(), 7).into());
            sleep(2 * ROUND_TRIP).await;
            rig.net.rebind(inside, ([10, 2, 0, 1], 7).into());
            sleep(2 * ROUND_TRIP).await;
            client.rebind_to(rig.net.bind(last)).unwrap();
        };
        tokio::join!(rig.call_once(&client, 200_000), moves);
        let moved = capture.take().into_iter().filter(|d| d.destination == last);
        assert!(moved.count() > 20, "{handshake}: it was over too soon");
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_with_one_dead_address_is_answered_once_within_a_second() {
    let both: [SocketAddr; 2] = ["[::1]:4433", "127.0.0.1:4433"].map(|a| a.parse().unwrap());
    for address in both {
        let mut rig = Rig::new();
        rig.address = address;
        let node = rig.echo(rig.server()).await;
        let target = format!("{}@localhost:4433", rig.identity.id());
        let target: Target = target.parse().unwrap();
        for &handshake in Handshake::ALL {
            for record in [None, Some(node.record.clone())] {
                let client = rig
                    .client(handshake)
                    .socket(rig.net.bind("[::]:0".parse().unwrap()))
                    .resolver(Fixed(both.to_vec(), record));
                let client = client.build().unwrap();
                let reply = timeout(SECOND, client.call(&target, "hello")).await;
                assert_eq!(reply.unwrap().unwrap(), "hello", "{handshake}");
                sleep(5 * SECOND).await;
                assert_eq!(rig.delivered(), ["hello"], "{handshake}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_record_with_a_higher_serial_fails_only_the_first_call() {
    let rig = Rig::new();
    let start = firstflight_testkit::TestClock::START;
    rig.server_clock.set_wall(start + 600 * SECOND);
    let gone = rig.echo(rig.stateless_server()).await;
    let stale = Fixed(vec![rig.address], Some(gone.record.clone()));
    gone.kill().await;
    rig.server_clock.set_wall(start);
    let _node = rig.echo(rig.stateless_server()).await;

    let client = rig.client(Handshake::Bloom).resolver(stale);
    let client = client.build().unwrap();
    let target = format!("{}@stale.test:4433", rig.identity.id());
    let target: Target = target.parse().unwrap();
    client.call(&target, "first").await.unwrap_err();
    assert_eq!(client.call(&target, "second").await.unwrap(), "second");
}
