//! Contenders with no sockets and no runtime.

use std::{mem, task::Poll, time::Duration};

use firstflight_record::Identity;
use minimalt::proto::CloseReason;

use crate::{
    BATCH, Users,
    support::{Duplex, SERVICE},
};

/// Connections that are made and closed. With `many`, each has a tunnel of its own, closed too.
pub(crate) fn connections(many: bool, users: Users) -> impl FnMut() -> [f64; 1] {
    let (mut duplex, returning) = (Duplex::new(), Identity::generate());
    let destination = duplex.destination.clone();
    let shared = duplex.client.endpoint.connect(duplex.now, &destination);
    move || {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        duplex.round_trip(
            |client, now| {
                for _ in 0..BATCH {
                    let tunnel = if many {
                        client.connect(now, &destination)
                    } else {
                        shared
                    };
                    ours.push(
                        client
                            .open(now, tunnel, SERVICE, users.next(&returning).as_ref())
                            .unwrap(),
                    );
                }
            },
            |_, _| {},
        );
        while theirs.len() < BATCH {
            duplex.round_trip(
                |_, _| {},
                |server, _| theirs.extend(std::iter::from_fn(|| server.accept(SERVICE))),
            );
        }
        duplex.round_trip(
            |client, _| {
                for id in ours {
                    assert_eq!(client.poll_accepted(id), Poll::Ready(Ok(())));
                    client.close(id, CloseReason::Done);
                    many.then(|| client.close_tunnel(id.tunnel()));
                }
            },
            |server, _| {
                theirs
                    .into_iter()
                    .for_each(|id| server.close(id, CloseReason::Done))
            },
        );
        duplex.settle(Duration::ZERO);
        assert_eq!(duplex.server.endpoint.tunnel_count(), 1);
        [BATCH as f64 / mem::take(&mut duplex.server.cpu).as_secs_f64()]
    }
}

/// 4 MB a round on one connection. The CPU time is that of both sides.
pub(crate) fn bulk() -> impl FnMut() -> [f64; 2] {
    let (mut duplex, data) = (Duplex::new(), vec![0x5a; 4_000_000]);
    let tunnel = duplex
        .client
        .endpoint
        .connect(duplex.now, &duplex.destination);
    let ours = duplex
        .client
        .endpoint
        .open(duplex.now, tunnel, SERVICE, None)
        .unwrap();
    duplex.settle(Duration::ZERO);
    let theirs = duplex.server.endpoint.accept(SERVICE).unwrap();
    move || {
        let (mut written, mut read) = (0, 0);
        while read < data.len() {
            duplex.round_trip(
                |client, now| {
                    if written < data.len()
                        && let Poll::Ready(len) = client.write(now, ours, &data[written..], false)
                    {
                        written += len.unwrap();
                    }
                },
                |server, now| {
                    while let Poll::Ready(piece) = server.read(now, theirs) {
                        read += piece.unwrap().unwrap().bytes.len();
                    }
                },
            );
        }
        let cpu = mem::take(&mut duplex.client.cpu) + mem::take(&mut duplex.server.cpu);
        [
            read as f64 / 1e6 / cpu.as_secs_f64(),
            mem::take(&mut duplex.bytes) as f64 * 1e3 / read as f64,
        ]
    }
}
