//! Sends the gate Initial packets that are properly sealed, whatever frames they hold.
//!
//! It must hand on nothing but what it was given, and each Initial packet at most once.

use std::{
    collections::VecDeque,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, LazyLock, Mutex},
    task::{Context, Poll, Waker},
};

use firstflight_fuzz::{Input, tally, world};
use firstflight_session::{adapter::Handshakes, codec::Put, gate::Gate};
use firstflight_testkit::TestClock;
use noise_quic::{ServerConfig, VERSION};
use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use quinn_proto::{ConnectionId, crypto::ServerConfig as _};

static HANDSHAKES: LazyLock<Handshakes> =
    LazyLock::new(|| ServerConfig::new(world::credential(false)).unwrap().into());

pub(crate) fn run(input: &mut Input<'_>) {
    let (socket, clock) = (Arc::new(Inbox::default()), TestClock::new());
    let gate = Gate::new(socket.clone(), [VERSION], Arc::new(clock.clone()));
    let (mut given, mut unclaimed) = (Vec::new(), Vec::new());
    let mut buffer = vec![0; 1 << 16];
    while !input.is_empty() && given.len() < 100 {
        let [is_early, is_damaged, is_late, other_host, is_batch, ..] = input.flags();
        let mut datagram = packet(is_early, input);
        if is_damaged {
            datagram = input.edited(&datagram);
            datagram.truncate(4000);
        }
        if is_late {
            clock.suspend(input.duration());
        }
        let copies = if is_batch { 2 + input.below(14) } else { 1 };
        let meta = RecvMeta {
            addr: world::address(other_host.into()),
            len: datagram.len() * copies,
            stride: datagram.len(),
            ..RecvMeta::default()
        };
        socket
            .0
            .lock()
            .unwrap()
            .push_back((meta, datagram.repeat(copies)));
        unclaimed.extend(vec![(meta.addr, datagram.clone()); copies]);
        given.push((meta.addr, datagram));

        let (mut metas, mut cx) = ([RecvMeta::default()], Context::from_waker(Waker::noop()));
        while gate
            .poll_recv(&mut cx, &mut [IoSliceMut::new(&mut buffer)], &mut metas)
            .is_ready()
        {
            let [meta] = metas;
            for bytes in buffer[..meta.len].chunks(meta.stride.max(1)) {
                let is_it = |(from, sent): &(_, Vec<_>)| *from == meta.addr && sent == bytes;
                match unclaimed.iter().position(is_it) {
                    Some(index) => drop(unclaimed.swap_remove(index)),
                    // A 0-RTT packet is passed at once, and again after its hello.
                    None => assert!(bytes[0] & 0x10 != 0 && given.iter().any(is_it)),
                }
                if !given.last().is_some_and(is_it) {
                    tally::count("gate released a held packet");
                }
            }
        }
    }
}

fn packet(is_early: bool, input: &mut Input<'_>) -> Vec<u8> {
    let [has_token, is_short, other_id, has_junk, ..] = input.flags();
    let id = ConnectionId::new(&[other_id.into(); 8]);
    let mut packet = vec![if is_early { 0xd0 } else { 0xc0 }];
    packet.put_u32(VERSION.0);
    packet.put_vector(&id);
    packet.put_vector(&[]);
    if is_early {
        return packet;
    }
    let len = if is_short { 600 } else { 1200 };
    packet.put_vector(if has_token { b"token" } else { b"" });
    packet.put_varint(len as u64);
    let number_at = packet.len();
    packet.put_u8(0);
    for _ in 0..input.below(4) {
        packet.put_u8(6);
        packet.put_varint(input.u8().into());
        packet.put_vector(input.bytes());
    }
    if has_junk {
        packet.put(input.bytes());
    }
    packet.resize(number_at + len, 0);
    let keys = HANDSHAKES.initial_keys(VERSION.0, &id).unwrap();
    keys.packet.remote.encrypt(0, &mut packet, number_at + 1);
    keys.header.remote.encrypt(number_at, &mut packet);
    packet
}

/// A socket that receives what is put into it, and sends nothing.
#[derive(Debug, Default)]
struct Inbox(Mutex<VecDeque<(RecvMeta, Vec<u8>)>>);

impl AsyncUdpSocket for Inbox {
    fn poll_recv(
        &self,
        _: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let Some((meta, bytes)) = self.0.lock().unwrap().pop_front() else {
            return Poll::Pending;
        };
        buffers[0][..bytes.len()].copy_from_slice(&bytes);
        metas[0] = meta;
        Poll::Ready(Ok(1))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        unreachable!("the gate does not send")
    }

    fn try_send(&self, _: &Transmit<'_>) -> io::Result<()> {
        unreachable!("the gate does not send")
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(world::address(9))
    }
}
