//! The faults that the conformance suite puts to the other handshakes, put to TLS.

use bytes::BytesMut;
use firstflight::{Cause, Error, Handshake};
use firstflight_testkit::{Verdict, tls};
use quinn_proto::{ConnectionId, crypto::ServerConfig};

use crate::{
    open_connections::{connect, transfer},
    rig::{Rig, link, within},
};

#[tokio::test(start_paused = true)]
async fn key_updates_without_pause_from_both_sides_under_loss_change_no_byte() {
    let rig = Rig::new();
    let node = rig.listen(rig.server()).await;
    let ends = connect(&rig, &node, Handshake::Tls).await;
    let quinns = [
        ends[0].quinn().await.unwrap(),
        ends[1].quinn().await.unwrap(),
    ];
    rig.net.set_link(link().with_loss(0.1).with_reordering(0.1));
    transfer(&ends, |_| {
        quinns.iter().for_each(|quinn| quinn.force_key_update())
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn damaged_packets_change_nothing() {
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

/// Changes the frames of a client's first Initial packet, which has no token, and protects it again.
fn edit_initial(keys: &dyn ServerConfig, packet: &mut [u8], edit: impl FnOnce(&mut [u8])) {
    let source_at = 6 + usize::from(packet[5]);
    let number_at = source_at + 1 + usize::from(packet[source_at]) + 3;
    let destination = ConnectionId::new(&packet[6..source_at]);
    let keys = keys.initial_keys(1, &destination).unwrap();
    keys.header.remote.decrypt(number_at, packet);
    let (header, sealed) = packet.split_at_mut(number_at + 1);
    let mut frames = BytesMut::from(&*sealed);
    keys.packet.remote.decrypt(0, header, &mut frames).unwrap();
    edit(&mut frames);
    sealed[..frames.len()].copy_from_slice(&frames);
    keys.packet.remote.encrypt(0, packet, number_at + 1);
    keys.header.remote.encrypt(number_at, packet);
}

#[tokio::test(start_paused = true)]
async fn malformed_transport_parameters_close_that_connection_alone() {
    /// The extension's type, and the high byte of its length.
    const PARAMETERS: [u8; 3] = [0, 57, 0];
    let rig = Rig::new();
    let node = rig.echo(rig.server()).await;
    // The extension is cut short, and then its first parameter claims an endless length.
    for (offset, bytes) in [(3, &[1][..]), (4, &[0xff; 16])] {
        let mut keys = Some(tls::setup(tls::Mode::ServerOnly).server.crypto);
        rig.net.set_filter(move |datagram| {
            if let Some(keys) = keys.take_if(|_| datagram.payload[0] & 0xb0 == 0x80) {
                edit_initial(&*keys, &mut datagram.payload, |frames| {
                    let at = frames.windows(3).position(|bytes| bytes == PARAMETERS);
                    frames[at.unwrap() + offset..][..bytes.len()].copy_from_slice(bytes);
                });
            }
            Verdict::Pass
        });
        let client = rig.client_of(&node, Handshake::Tls);
        let result = within(1, client.connect(&rig.target())).await;
        assert!(
            matches!(
                result,
                Err(Error::NotDelivered(Cause::Closed(_) | Cause::Handshake(_)))
            ),
            "{result:?}"
        );
        within(2, rig.call_once(&client, 10)).await;
    }
}
