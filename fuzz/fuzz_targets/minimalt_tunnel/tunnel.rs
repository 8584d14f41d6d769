//! Two endpoints, with the fuzzer as both applications, the network and the clock.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use firstflight_fuzz::{
    Input,
    hostile::SMUGGLE,
    tally,
    world::{self, SERVER, USER, address},
};
use firstflight_session::codec::Put;
use firstflight_testkit::TestClock;
use minimalt::{
    Destination, Policy, Settings,
    proto::{CloseReason, Endpoint, TunnelId},
};

use crate::end::{End, SERVICES};

const MAX_STEPS: usize = 120;
const CLIENT: usize = 0;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

struct World {
    now: Instant,
    clock: TestClock,
    /// The client, then the server.
    ends: [End; 2],
    /// What each has sent that was delivered.
    history: [Vec<Vec<u8>>; 2],
    client_host: u8,
    has_smuggled: bool,
    destination: Destination,
    tunnel: TunnelId,
}

pub(crate) fn run(input: &mut Input<'_>) {
    let mut world = World::new(input);
    world.open(0, false);
    if !world.ends[CLIENT].connections.is_empty() {
        world.write(CLIENT, 0, 10, true);
    }
    for _ in 0..input.below(4) {
        world.round_trip();
    }
    for _ in 0..MAX_STEPS {
        if !input.is_empty() {
            world.step(input);
        }
    }
    world.round_trip();
    (0..2).for_each(|side| world.read(side));
    let stats = world.ends[CLIENT].endpoint.stats(world.tunnel);
    if stats.is_some_and(|stats| stats.rekeys > 0) {
        tally::count("rekeyed");
    }
}

impl World {
    fn new(input: &mut Input<'_>) -> Self {
        let [
            is_delegated,
            lacks_record,
            is_forged,
            is_small,
            is_loaded,
            ..,
        ] = input.flags();
        let (now, clock) = (*START, TestClock::new());
        let settings = |seed| {
            let settings = Settings::default()
                .with_env(clock.env(seed))
                .with_max_puzzle_bits(6);
            match is_small {
                true => settings
                    .with_max_tunnels(2)
                    .with_max_connections(2)
                    .with_key_capacity(2)
                    .with_receive_window(1)
                    .with_tunnel_buffer(1)
                    .with_max_message_size(4000),
                false => settings,
            }
        };
        let credential = world::credential(is_delegated);
        let rate = if is_loaded { 1 } else { 10_000 };
        let served = settings(1)
            .with_advertised([address(0)])
            .with_exchange_rate(rate);
        let mut server = Endpoint::server(now, credential.clone(), served).unwrap();
        server.listen(SERVICES[0], Policy::anonymous()).unwrap();
        server
            .listen(SERVICES[1], Policy::known([USER.id()]))
            .unwrap();
        let mut destination = Destination::new(SERVER.id(), address(0));
        if !lacks_record {
            let record = server.record().unwrap().clone();
            destination =
                destination.with_record(world::forged(record, is_forged, &credential, input));
        }
        let mut client = Endpoint::client(now, settings(2));
        Self {
            tunnel: client.connect(now, &destination),
            ends: [End::new(client, false), End::new(server, true)],
            history: Default::default(),
            client_host: 1,
            has_smuggled: false,
            now,
            clock,
            destination,
        }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let choice = input.below(36);
        let (side, now) = (choice % 2, self.now);
        let end = &mut self.ends[side];
        match choice / 2 {
            0 | 1 => self.round_trip(),
            2 => self.pass(input.duration()),
            3 => self.read(side),
            4 => end.script.add_plaintext(input),
            5 => drop(end.outbox.pop_front()),
            6 => {
                if let Some(datagram) = end.outbox.pop_back() {
                    self.deliver(side, datagram);
                }
            }
            7 if !self.history[side].is_empty() => {
                let sample = input.pick(&self.history[side]);
                self.deliver(side, input.edited(sample));
            }
            8 => self.open(input.below(3), side == CLIENT),
            9 if side == CLIENT => _ = end.endpoint.rekey(now, self.tunnel),
            9 => self.tunnel = self.ends[CLIENT].endpoint.connect(now, &self.destination),
            10 => {
                self.client_host = 1 + input.below(3) as u8;
                if side == CLIENT {
                    end.endpoint.moved(now);
                }
            }
            11 => match (side, input.below(4)) {
                (CLIENT, 0) => end.endpoint.close_tunnel(self.tunnel),
                (_, 1) => end.endpoint.close_all(),
                (_, 2) => end.endpoint.unlisten(SERVICES[0]),
                _ => self.clock.suspend(input.duration()),
            },
            action @ 12.. if !end.connections.is_empty() => {
                let index = input.below(end.connections.len());
                let id = end.connections[index].id;
                match action {
                    12 | 13 => self.write(side, index, usize::from(input.u16()) / 3, action == 12),
                    14 if input.below(2) == 0 => _ = end.endpoint.finish(id),
                    14 => end.endpoint.close(
                        id,
                        CloseReason::Failed(&String::from_utf8_lossy(input.bytes()).repeat(2)),
                    ),
                    _ => self.smuggle(side, index, input),
                }
            }
            _ => {}
        }
        self.ends.iter_mut().for_each(|end| end.drive(self.now));
    }

    fn open(&mut self, service: usize, as_user: bool) {
        let client = &mut self.ends[CLIENT];
        let user = as_user.then(|| &*USER);
        if let Ok(id) = client
            .endpoint
            .open(self.now, self.tunnel, SERVICES[service], user)
        {
            client.add(id);
        }
    }

    fn write(&mut self, side: usize, index: usize, len: usize, last: bool) {
        self.ends[side].write(self.now, index, len, last);
    }

    fn read(&mut self, side: usize) {
        let is_honest = !self.has_smuggled && !self.ends.iter().any(|end| end.script.has_lied());
        self.ends[side].read(self.now, is_honest);
    }

    /// Puts an RPC of the fuzzer's choice into the stream of `side`.
    fn smuggle(&mut self, side: usize, index: usize, input: &mut Input<'_>) {
        let mut bytes = SMUGGLE.to_vec();
        bytes.put_u32(input.below(8).saturating_sub(3) as u32);
        bytes.put_u8(input.below(18) as u8);
        let mut arguments = Vec::new();
        // Most control RPCs start with the number of a connection or a request.
        if let number @ ..5 = input.below(8) {
            arguments.put_u32(number as u32);
        }
        arguments.put(input.bytes());
        bytes.put_u16(arguments.len() as u16);
        bytes.put(&arguments);
        let end = &mut self.ends[side];
        _ = end
            .endpoint
            .write(self.now, end.connections[index].id, &bytes, false);
        self.has_smuggled = true;
    }

    fn deliver(&mut self, from: usize, mut datagram: Vec<u8>) {
        self.history[from].push(datagram.clone());
        let source = address(if from == CLIENT { self.client_host } else { 0 });
        let to = &mut self.ends[1 - from];
        to.endpoint.receive(self.now, source.into(), &mut datagram);
        to.drive(self.now);
    }

    fn round_trip(&mut self) {
        for from in 0..2 {
            self.pass(Duration::from_millis(15));
            while let Some(datagram) = self.ends[from].outbox.pop_front() {
                self.deliver(from, datagram);
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.clock.suspend(time);
        self.ends.iter_mut().for_each(|end| end.drive(self.now));
    }
}
