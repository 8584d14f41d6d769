//! What can happen to a connection that is in use.

use firstflight::{Cause, Connection, Error, Handshake};
use firstflight_testkit::Verdict;
use tokio::{io::AsyncWriteExt, time::sleep};

use crate::rig::{Node, ROUND_TRIP, Rig, SECOND, link, noise, within};

/// Both ends of a new connection.
async fn connect(rig: &Rig, node: &Node, handshake: Handshake) -> [Connection; 2] {
    let client = rig.client(handshake).build().unwrap();
    let connection = client.connect(&rig.target()).await.unwrap();
    [connection, node.server.accept().await.unwrap()]
}

/// Sends in both directions at once, and calls `between` on the sender's end after each piece.
async fn transfer(ends: &[Connection; 2], between: impl Fn(&Connection)) {
    let message = noise(100_000);
    let one_way = async |from: &Connection, to: &Connection| {
        let send = async {
            let mut send = from.open_uni().await.unwrap();
            for piece in message.chunks(1000) {
                send.write_all(piece).await.unwrap();
                between(from);
                sleep(ROUND_TRIP / 2).await;
            }
            send.finish();
        };
        let read = async { to.accept_uni().await?.read_all(1 << 20).await };
        assert!(tokio::join!(send, read).1.unwrap() == message, "{from:?}");
    };
    tokio::join!(one_way(&ends[0], &ends[1]), one_way(&ends[1], &ends[0]));
}

#[tokio::test(start_paused = true)]
async fn ratchet_steps_without_pause_from_both_sides_under_loss_change_no_byte() {
    for handshake in [Handshake::Bloom, Handshake::Noise] {
        let rig = Rig::new();
        let node = rig.listen(rig.server()).await;
        let ends = connect(&rig, &node, handshake).await;
        rig.net.set_link(link().with_loss(0.1).with_reordering(0.1));
        transfer(&ends, |end| _ = end.ratchet().unwrap().step()).await;
        assert!(ends[0].ratchet().unwrap().epoch() >= 8, "{handshake}");
    }
}

/// The conformance suite shows this for the other handshakes.
#[tokio::test(start_paused = true)]
async fn damaged_packets_change_nothing_under_tls() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    let ends = connect(&rig, &node, Handshake::Tls).await;
    let (net, mut count) = (rig.net.clone(), 0);
    rig.net.set_filter(move |datagram| {
        let mut damaged = datagram.clone();
        count += 1;
        damaged.payload[count % datagram.payload.len()] ^= 1 << (count % 7);
        net.inject(damaged);
        Verdict::Pass
    });
    transfer(&ends, |_| {}).await;
    rig.net.clear_filter();
}

#[tokio::test(start_paused = true)]
async fn a_client_learns_of_a_restart_from_its_next_packet() {
    for &handshake in Handshake::ALL {
        let rig = Rig::new();
        let node = rig.echo(rig.server()).await;
        let (client, target) = (rig.client_of(&node, handshake), rig.target());
        rig.call_once(&client, 10).await;
        let connection = client.connect(&target).await.unwrap();
        sleep(SECOND).await;
        node.kill().await;
        let _node = rig.echo(rig.server()).await;

        let mut send = connection.open_uni().await.unwrap();
        send.write_all(b"?").await.unwrap();
        let cause = within(1, connection.closed()).await;
        assert!(matches!(cause, Cause::Restarted), "{handshake}: {cause}");

        let result = within(1, client.call(&target, "")).await;
        assert!(
            matches!(result, Err(Error::OutcomeUnknown(Cause::Restarted))),
            "{handshake}: {result:?}"
        );
        within(2, rig.call_once(&client, 10)).await;
    }
}

/// The first answer is lost, and the next process turns the request away when it is sent again.
#[tokio::test(start_paused = true)]
async fn an_idempotent_call_that_has_run_is_never_reported_as_not_delivered() {
    let rig = Rig::new();
    let node = rig.echo(rig.server()).await;
    let (client, target) = (rig.client_of(&node, Handshake::Bloom), rig.target());
    let address = rig.address;
    rig.net.set_filter(move |d| match d.source == address {
        true => Verdict::Drop,
        false => Verdict::Pass,
    });
    let restart = async {
        sleep(ROUND_TRIP).await;
        node.kill().await;
        rig.net.clear_filter();
        rig.echo(rig.server().authorize(async |_| false)).await
    };
    let (result, _node) = tokio::join!(client.request(&target, "x").idempotent().send(), restart);
    assert_eq!(rig.delivered(), ["x"]);
    assert!(
        matches!(result, Err(Error::OutcomeUnknown(Cause::Refused))),
        "{result:?}"
    );
}
