//! A device that wakes, posts one authenticated reading and exits, across a 300 ms round trip with
//! 5% loss. Each waking is a process of its own, with only its key and its cache on disk.

use std::{
    path::Path,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use firstflight::{
    Client, Env, Identity, RecordCache, Server, Target,
    session::{Clock, SystemClock, SystemRandom, UnixTime},
};
use firstflight_testkit::{Link, Relay};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [flash, target, clock] => wake(Path::new(flash), &target.parse()?, clock == "1970").await,
        _ => collect().await,
    }
}

/// All that the device does.
async fn wake(flash: &Path, collector: &Target, has_lost_time: bool) -> anyhow::Result<()> {
    let start = Instant::now();
    let mut client = Client::builder()
        .identity(Identity::load(flash.join("device.key"))?)
        .cache(RecordCache::on_disk(flash.join("cache"))?);
    if has_lost_time {
        client = client.env(Env::new(
            Arc::new(FlatBattery(start)),
            Arc::new(SystemRandom),
        ));
    }
    let client = client.timeout(Duration::from_secs(30)).build()?;
    let response = client.request(collector, "temperature=21.5").send().await?;
    println!(
        "  device: done in {:.0?}, early data: {}",
        start.elapsed(),
        response.early
    );
    client.close().await;
    Ok(())
}

/// A clock that starts again from 1970.
#[derive(Debug)]
struct FlatBattery(Instant);

impl Clock for FlatBattery {
    fn wall(&self) -> UnixTime {
        UnixTime::new(self.0.elapsed())
    }

    fn monotonic(&self) -> Duration {
        SystemClock.monotonic()
    }
}

/// Runs the collector and the bad link, and wakes the device four times.
async fn collect() -> anyhow::Result<()> {
    let flash = tempfile::tempdir()?;
    let device = Identity::load_or_generate(flash.path().join("device.key"))?.id();
    let server = Server::builder(Identity::generate())
        .allow([device].into_iter().collect())
        .bind("127.0.0.1:0")
        .await?;
    let relay = Relay::new(
        7,
        Link::new(Duration::from_millis(150)).with_loss(0.05),
        server.local_addr(),
    )?;
    let target = Target::new(server.id(), relay.address());
    tokio::spawn(async move {
        let store = |request: firstflight::Request| async move {
            let device = request
                .peer
                .ok_or("the allow list admits no anonymous client")?;
            println!("  collector: {:?} from {device:.12}…", request.body);
            Ok("stored")
        };
        server.serve(store).await;
    });

    for (story, clock) in [
        (
            "The first waking has no record, and needs two round trips.",
            "now",
        ),
        (
            "With the record in its cache it needs one, unless a packet is lost.",
            "now",
        ),
        ("And again.", "now"),
        (
            "With its clock at 1970 it cannot trust the record, and needs two.",
            "1970",
        ),
    ] {
        println!("{story}");
        let mut device = Command::new(std::env::current_exe()?);
        device.arg(flash.path()).arg(target.to_string()).arg(clock);
        ensure!(
            tokio::task::spawn_blocking(move || device.status())
                .await??
                .success(),
            "the device failed"
        );
    }
    Ok(())
}
