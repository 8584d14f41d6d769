//! Carries curl's requests to Python's HTTP server, through `firstflight forward` and `serve --to`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::install;
use crate::shell;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const PAGE: &str = "served over TCP, carried over QUIC\n";

/// A process whose output is read by lines. It is killed when this is dropped.
struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.with_context(|| format!("cannot start {command:?}"))?;
        let stdout = BufReader::new(child.stdout.take().context("no standard output")?);
        let (sender, lines) = channel();
        thread::spawn(move || {
            stdout
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    fn line(&self) -> Result<String> {
        self.lines
            .recv_timeout(TIME_LIMIT)
            .context("a process fell silent")
    }

    /// A text field of the next event.
    fn field(&self, name: &str) -> Result<String> {
        let event: Value = serde_json::from_str(&self.line()?)?;
        let text = event[name]
            .as_str()
            .with_context(|| format!("no {name} in {event}"))?;
        Ok(text.to_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub(super) fn run() -> Result<()> {
    let (curl, python) = (
        install::apt("curl", "curl")?,
        install::apt("python3", "python3")?,
    );
    shell::build("firstflight", "dev")?;
    let dir = tempfile::tempdir()?;
    let command = |program: &Path, args: &str| {
        let mut command = Command::new(program);
        command.args(args.split(' ')).current_dir(&dir);
        command
    };
    let program = shell::target_dir().join("debug/firstflight");
    let firstflight = |args: &str| command(&program, &format!("{args} --log warn"));
    let curl = |args: &str| {
        let common = "--disable --silent --show-error --noproxy * --max-time 60";
        shell::read(&mut command(&curl, &format!("{common} {args}")))
    };

    let large: Vec<u8> = (0..2_000_000u32).flat_map(u32::to_le_bytes).collect();
    fs::create_dir(dir.path().join("site"))?;
    fs::write(dir.path().join("site/page"), PAGE)?;
    fs::write(dir.path().join("site/large"), &large)?;
    let http = "-u -m http.server 0 --bind 127.0.0.1 --directory site --protocol HTTP/1.1";
    let http = Process::start(command(&python, http).stderr(Stdio::null()))?;
    let banner = http.line()?;
    let port = banner.split(' ').skip_while(|word| *word != "port").nth(1);
    let port = port.with_context(|| format!("no port in `{banner}`"))?;

    shell::read(&mut firstflight("keygen key"))?;
    let serve = |address: &str| {
        let args = format!(
            "serve --key key --state state --record-out record --json --listen {address} --to 127.0.0.1:{port}"
        );
        Process::start(&mut firstflight(&args))
    };
    let server = serve("127.0.0.1:0")?;
    let target = server.field("target")?;
    let client = format!("{target} --record record --cache cache --json");
    let forward = Process::start(&mut firstflight(&format!(
        "forward --listen 127.0.0.1:0 {client}"
    )))?;
    let url = format!("http://{}", forward.field("address")?);

    ensure!(curl(&format!("{url}/page"))? == PAGE, "the page differs");
    ensure!(
        forward.field("early")? == "accepted",
        "the first request was not early data"
    );
    println!("curl's first request was early data");

    let connects = curl(&format!(
        "--write-out %{{num_connects}}, --output a {url}/large --output b {url}/page"
    ))?;
    ensure!(
        connects == "1,0,",
        "the connection was not kept alive: {connects}"
    );
    ensure!(
        fs::read(dir.path().join("a"))? == large,
        "the download differs"
    );
    println!("8 MB and a second request crossed one connection");

    let pages = curl(&format!(
        "--parallel --parallel-immediate --parallel-max 4 --no-progress-meter {url}/page?[1-40]"
    ))?;
    ensure!(pages == PAGE.repeat(40), "parallel requests differ");
    println!("40 requests crossed 4 at a time");

    fs::write(dir.path().join("request"), "GET /page HTTP/1.0\r\n\r\n")?;
    let request = fs::File::open(dir.path().join("request"))?;
    let reply = shell::read(firstflight(&format!("call {client}")).stdin(request))?;
    ensure!(
        reply.contains(" 200 OK") && reply.ends_with(PAGE),
        "call got: {reply}"
    );
    println!("`call` got the page too");

    drop(server);
    let server = serve(target.rsplit('@').next().unwrap_or_default())?;
    server.line()?;
    // A node vouches only for the time since it started, which must cover the handshake.
    thread::sleep(Duration::from_secs(1));
    ensure!(
        curl(&format!("{url}/page"))? == PAGE,
        "the page differs after a restart"
    );
    println!("the same `forward` works after the server was killed and started again");
    Ok(())
}
