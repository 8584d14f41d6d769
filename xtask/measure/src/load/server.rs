//! The server's process. It answers one line for each line on its standard input, and ends when that
//! closes, so it never outlives its parent.

use std::{
    future::ready,
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use firstflight::{
    Env, Identity, KeyPolicy, Server,
    session::{Clock, SystemClock, SystemRandom, UnixTime},
};
use firstflight_testkit::tls;

use crate::{LOOPBACK, REPLY_LEN, quic, sys::Usage};

const REPLY: Bytes = Bytes::from_static(&[b'!'; REPLY_LEN]);
/// Longer than a key, a ticket or the memory of an offer lasts.
const SKIP: Duration = Duration::from_secs(25 * 3600);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Serves TLS 1.3 with plain quinn
    #[arg(long)]
    tls: bool,
    /// The capacity and the failure rate of every key
    #[arg(long, num_args = 2)]
    key: Vec<f64>,
}

/// The system's clock, with skips in its monotonic time.
#[derive(Debug, Default)]
struct SkippingClock(AtomicU32);

impl Clock for SkippingClock {
    fn wall(&self) -> UnixTime {
        SystemClock.wall()
    }

    fn monotonic(&self) -> Duration {
        SystemClock.monotonic() + SKIP * self.0.load(Ordering::Relaxed)
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();
    let clock = Arc::new(SkippingClock::default());
    let server = if args.tls {
        let endpoint = quic::serve(&tls::setup(tls::Mode::Resumed), REPLY)?;
        println!("{}", endpoint.local_addr()?);
        None
    } else {
        let server = runtime.block_on(start(args, clock.clone()))?;
        println!("{} {}", server.local_addr(), server.id());
        Some(server)
    };
    for command in io::stdin().lines() {
        let bloom = || server.as_ref().context("a TLS server has no record");
        match command?.as_str() {
            "usage" => println!("{}", Usage::now().encode()),
            "record" => {
                let record = runtime.block_on(bloom()?.record());
                println!("{}", hex::encode(record.as_bytes()));
            }
            "expire" => {
                let mut records = bloom()?.records();
                clock.0.fetch_add(1, Ordering::Relaxed);
                runtime.block_on(records.changed())?;
                println!();
            }
            "mark" => mark_for_callgrind(),
            other => bail!("`{other}` is not a command"),
        }
    }
    Ok(())
}

async fn start(args: &Args, clock: Arc<dyn Clock>) -> Result<Server> {
    let mut builder = Server::builder(Identity::generate());
    if let [capacity, failure_rate] = args.key[..] {
        builder = builder.keys(KeyPolicy::fixed(capacity as u64, failure_rate)?);
    }
    let env = Env::new(clock, Arc::new(SystemRandom));
    let server = builder.env(env).bind(LOOPBACK).await?;
    let serving = server.clone();
    tokio::spawn(async move { serving.serve(|_| ready(Ok(REPLY))).await });
    Ok(server)
}

/// The function at which callgrind writes out its counts.
pub(super) const MARK: &str = "measure::load::server::mark_for_callgrind";

#[inline(never)]
fn mark_for_callgrind() {
    println!("marked");
}
