//! No `Debug` output and no log line, at any level, holds a secret.
//!
//! Every key starts as 32 or more bytes of randomness, so all of those are searched for. Derived keys
//! cannot be known from outside, so any 32 bytes that are printed and are not public count too.

use std::{
    cell::RefCell,
    collections::HashSet,
    fmt::{self, Write},
    sync::{Arc, Mutex},
};

use firstflight::{Env, Handshake, Identity, RatchetPolicy, Request, session::Random};
use firstflight_testkit::{SeededRandom, TestClock};
use tokio::time::sleep;
use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
    subscriber::Interest,
};

use crate::{
    lock,
    rig::{Rig, SECOND, link},
};

const REQUEST: &str = "a request that only its handler may see";
/// This many bytes of a secret in a row are a leak.
const PIECE: usize = 8;

thread_local! {
    /// What this thread has printed, if it is being watched.
    static PRINTED: RefCell<Option<String>> = const { RefCell::new(None) };
}

fn print(value: &dyn fmt::Debug) {
    let text = format!("{value:?}");
    PRINTED.with_borrow_mut(|printed| printed.as_mut().map(|all| writeln!(all, "{text}")));
}

struct Everything;

fn print_field(_: &Field, value: &dyn fmt::Debug) {
    print(value);
}

impl Subscriber for Everything {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        PRINTED.with_borrow(Option::is_some)
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        span.record(&mut print_field);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        values.record(&mut print_field);
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut print_field);
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Randomness that remembers what may have become a key.
struct Watched(SeededRandom, Mutex<Vec<Vec<u8>>>);

impl Random for Watched {
    fn fill(&self, bytes: &mut [u8]) {
        self.0.fill(bytes);
        // The state directory draws a node's public id and its secret together.
        let skip = if bytes.len() == 48 { 16 } else { 0 };
        if bytes.len() >= 32 {
            lock(&self.1).push(bytes[skip..].to_vec());
        }
    }
}

impl fmt::Debug for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watched")
    }
}

/// The runs of bytes that `line` spells out, in hex or as a list of numbers.
fn spelled(line: &str) -> Vec<Vec<u8>> {
    let mut runs = Vec::new();
    for word in line.split(|c: char| !c.is_ascii_hexdigit()) {
        let pairs = (0..word.len() / 2).map(|i| u8::from_str_radix(&word[2 * i..][..2], 16));
        runs.push(pairs.map(Result::unwrap).collect());
    }
    for list in line.split(['[', ']']) {
        for radix in [10, 16] {
            let items = list.split(',').map(|n| u8::from_str_radix(n.trim(), radix));
            runs.extend(items.collect::<Result<Vec<_>, _>>());
        }
    }
    runs
}

fn leaks<'a>(printed: &'a str, secrets: &[Vec<u8>], public: &[&[u8]]) -> Vec<&'a str> {
    let pieces: HashSet<_> = secrets.iter().flat_map(|s| s.windows(PIECE)).collect();
    let is_leak = |run: Vec<u8>| {
        run.windows(PIECE).any(|piece| pieces.contains(piece))
            || (run.len() >= 32 && !public.contains(&&run[..]))
    };
    printed
        .lines()
        .filter(|line| line.contains(REQUEST) || spelled(line).into_iter().any(is_leak))
        .collect()
}

#[test]
fn the_search_finds_a_secret_however_it_is_printed() {
    let secret = SeededRandom::new(1).bytes(32);
    let hex: String = secret[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    let part = &secret[4..12];
    let printed = format!(
        "key={hex}\nKey({part:?})\n{part:02X?}\n{:?}\n{REQUEST}",
        [7; 32]
    );
    assert_eq!(leaks(&printed, &[secret], &[]).len(), 5);
}

#[tokio::test(start_paused = true)]
async fn no_debug_output_and_no_log_line_holds_a_secret() {
    tracing::subscriber::set_global_default(Everything).unwrap();
    for &handshake in Handshake::ALL {
        PRINTED.set(Some(String::new()));
        let random = Arc::new(Watched(SeededRandom::new(1), Mutex::default()));
        let env = Env::new(Arc::new(TestClock::new()), random.clone());
        let [server, client] = [(); 2].map(|()| Identity::generate_with(&*random));
        let exported = live(handshake, &env, &server, &client).await;

        let printed = PRINTED.take().unwrap();
        assert!(printed.contains("got Handshake packet"), "TRACE is off");
        let mut secrets = lock(&random.1).clone();
        secrets.extend([exported.to_vec(), REQUEST.into()]);
        let ids = [server.id(), client.id()];
        let leaks = leaks(&printed, &secrets, &[ids[0].as_bytes(), ids[1].as_bytes()]);
        assert!(leaks.is_empty(), "{handshake}: {leaks:#?}");
    }
}

/// Goes through first contact, a return, a ratchet step, a refusal and a shutdown, and prints every
/// value on the way. Returns a secret from the exporter.
async fn live(handshake: Handshake, env: &Env, server: &Identity, client: &Identity) -> [u8; 32] {
    let mut rig = Rig::new();
    (rig.identity, rig.credential) = (server.clone(), server.clone().into());
    rig.net.set_link(link().with_duplication(0.3));
    let builder = rig.server().env(env.clone()).post_quantum(true);
    print(&(server, client, &rig.credential, env, &builder));
    let mut node = rig.listen(builder).await;
    print(&(&node.server, &node.record));
    let serving = node.server.clone();
    let handler = async |request: Request| {
        print(&(&request.connection, request.connection.quinn().await?));
        Ok(request.body)
    };
    node.tasks
        .spawn(async move { serving.serve(handler).await });

    let builder = || {
        let builder = rig.client(handshake).env(env.clone());
        let builder = builder.ratchet(RatchetPolicy::default().with_packets(2));
        match handshake {
            Handshake::Optls => builder,
            _ => builder.identity(client.clone()),
        }
    };
    let first = builder().post_quantum(handshake == Handshake::Bloom);
    print(&first);
    let (client, target) = (
        first.record(node.record.clone()).build().unwrap(),
        rig.target(),
    );
    for _ in 0..4 {
        assert_eq!(client.call(&target, REQUEST).await.unwrap(), REQUEST);
    }
    let connection = client.connect(&target).await.unwrap();
    print(&(&connection, connection.open_bi().await));
    let (quinn, mut exported) = (connection.quinn().await.unwrap(), [0; 32]);
    let exporting = connection.export_keying_material(&mut exported, b"label", b"");
    exporting.await.unwrap();
    print(&(&client, client.request(&target, ""), &connection, quinn));
    print(&(connection.ratchet(), connection.stats()));
    print(&firstflight::session::adapter::Negotiated::of(quinn));

    let stranger = builder().alpns(["other"]).build().unwrap();
    print(&stranger.call(&target, REQUEST).await.unwrap_err());
    node.server.shutdown().await;
    print(&connection.closed().await);
    sleep(SECOND).await;
    exported
}
