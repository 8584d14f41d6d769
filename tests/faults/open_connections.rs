//! What can happen to a connection that is in use.

use firstflight::{Cause, Connection, Error, Handshake};
use firstflight_testkit::Verdict;
use tokio::{io::AsyncWriteExt, task::JoinSet, time::sleep};

use crate::rig::{Node, ROUND_TRIP, Rig, SECOND, link, noise, within};

/// Both ends of a new connection.
pub(crate) async fn connect(rig: &Rig, node: &Node, handshake: Handshake) -> [Connection; 2] {
    let client = rig.client(handshake).build().unwrap();
    let connection = client.connect(&rig.target()).await.unwrap();
    [connection, node.server.accept().await.unwrap()]
}

/// Sends in both directions at once, and calls `between` on the sender's end after each piece.
pub(crate) async fn transfer(ends: &[Connection; 2], between: impl Fn(&Connection)) {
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

#[tokio::test(start_paused = true)]
async fn idempotent_calls_that_use_every_stream_do_not_take_a_slow_server_for_dead() {
    let rig = Rig::new();
    let slowly = async |request| {
        sleep(4 * SECOND).await;
        request
    };
    let node = rig.serve(rig.server(), slowly).await;
    let (client, mut calls) = (rig.client_of(&node, Handshake::Bloom), JoinSet::new());
    for _ in 0..100 {
        let (client, target) = (client.clone(), rig.target());
        calls.spawn(async move { client.request(&target, "").idempotent().send().await });
    }
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert_eq!(rig.delivered().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_gives_up_spares_the_others_in_its_first_flight() {
    let rig = Rig::new();
    let node = rig.echo(rig.server()).await;
    let (client, target) = (rig.client_of(&node, Handshake::Bloom), rig.target());
    let hasty = client.request(&target, "a").timeout(ROUND_TRIP / 2).send();
    let (hasty, patient) = tokio::join!(biased; hasty, client.call(&target, "b"));
    assert!(matches!(hasty, Err(Error::OutcomeUnknown(Cause::TimedOut))));
    assert_eq!(patient.unwrap(), "b");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_the_application_took_itself_is_never_reported_as_not_delivered() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    let [ours, theirs] = connect(&rig, &node, Handshake::Bloom).await;
    let (mut send, mut recv) = ours.open_bi().await.unwrap();
    send.write_all(b"greeting").await.unwrap();
    let _taken = theirs.accept_bi().await.unwrap();
    let calls = node.server.responder(async |_| Ok(""));
    let (result, ..) = tokio::join!(
        recv.read_all(10),
        calls.serve(theirs),
        node.server.shutdown()
    );
    assert!(
        matches!(result, Err(Error::OutcomeUnknown(Cause::ShuttingDown))),
        "{result:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_close_takes_effect_while_early_streams_wait_for_room() {
    let rig = Rig::new();
    let one_stream = rig.server().transport(|transport| {
        transport.max_concurrent_uni_streams(1u32.into());
    });
    let node = rig.listen(one_stream).await;
    let client = rig.client_of(&node, Handshake::Bloom);
    let ours = client.connect(&rig.target()).await.unwrap();
    let mut streams = [
        ours.open_uni().await.unwrap(),
        ours.open_uni().await.unwrap(),
    ];
    streams[0].write_all(b"a").await.unwrap();
    let theirs = node.server.accept().await.unwrap();
    sleep(SECOND).await;
    ours.close(7, b"");
    within(1, theirs.closed()).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_was_reset_is_never_acknowledged() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    let [ours, _theirs] = connect(&rig, &node, Handshake::Bloom).await;
    let mut send = ours.open_uni().await.unwrap();
    send.reset(1);
    within(1, send.acknowledged()).await.unwrap_err();
}
