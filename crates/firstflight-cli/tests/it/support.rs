//! A user's home in a temporary folder, and the processes that run in it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

/// Only a test that is failing waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const HANDSHAKES: [&str; 5] = ["bloom", "noise", "optls", "minimalt", "tls"];

pub(crate) struct Home {
    dir: TempDir,
    /// The id of `server.key`.
    pub(crate) id: String,
}

impl Home {
    pub(crate) fn new() -> Self {
        let mut home = Self {
            dir: tempfile::tempdir().unwrap(),
            id: String::new(),
        };
        home.id = home.keygen("server.key");
        home
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// The program with these arguments, which are split at spaces.
    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_firstflight"));
        command
            .args(args.split_whitespace())
            .current_dir(&self.dir)
            .env_clear()
            .env("HOME", self.dir.path())
            .env("XDG_STATE_HOME", self.path("state"))
            .env("XDG_CACHE_HOME", self.path("cache"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, args: &str) -> Ended {
        Ended::of(&mut self.command(args), b"")
    }

    /// Sends `hello`, with `--json`.
    pub(crate) fn call(&self, target: &str, args: &str) -> Ended {
        Ended::of(
            &mut self.command(&format!("call {target} --json {args}")),
            b"hello",
        )
    }

    pub(crate) fn keygen(&self, name: &str) -> String {
        self.run(&format!("keygen {name}"))
            .exits(0)
            .text()
            .trim()
            .to_owned()
    }

    /// A server on a free port, whose record is in the file `record`.
    pub(crate) fn serve(&self, args: &str) -> Daemon {
        self.serve_on("127.0.0.1:0", args)
    }

    pub(crate) fn serve_on(&self, address: &str, args: &str) -> Daemon {
        let args =
            format!("serve --key server.key --listen {address} --record-out record --json {args}");
        let record = || fs::read(self.path("record")).ok();
        let (before, server) = (record(), Daemon::start(&mut self.command(&args)));
        // On a busy machine the first key may come after `listening`.
        assert!(eventually(|| record() != before), "{}", server.log());
        server
    }

    pub(crate) fn forward(&self, target: &str, args: &str) -> Daemon {
        Daemon::start(&mut self.command(&format!(
            "forward --listen 127.0.0.1:0 {target} --json {args}"
        )))
    }
}

/// A process that has run to its end.
#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Ended {
    pub(crate) fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        thread::spawn(move || stdin.write_all(&input));
        let (pid, (done, output)) = (Pid::from_child(&child), channel());
        thread::spawn(move || done.send(child.wait_with_output().unwrap()));
        let output = output.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            kill_process(pid, Signal::KILL).unwrap();
            panic!("{command:?} did not end");
        });
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Self {
            code: output.status.code(),
            stdout: output.stdout,
            stderr,
        }
    }

    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "no `{text}` in: {}",
            self.stderr
        );
        self
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    /// The object that `call --json` ends with.
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(self.stderr.lines().last().unwrap()).unwrap()
    }

    /// Checks that `hello` came back, and returns what became of it as early data.
    #[track_caller]
    pub(crate) fn echoed(self) -> Value {
        let ended = self.exits(0);
        assert_eq!(ended.text(), "hello");
        ended.json()["early"].clone()
    }
}

/// A process that has said `listening`. It is killed when this is dropped.
pub(crate) struct Daemon {
    child: Child,
    lines: Receiver<String>,
    log: NamedTempFile,
    /// The target or the address in that event.
    pub(crate) target: String,
}

impl Daemon {
    pub(crate) fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let (stdout, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || {
            stdout
                .lines()
                .try_for_each(|line| sender.send(line.unwrap()))
        });
        let mut daemon = Self {
            child,
            lines,
            log,
            target: String::new(),
        };
        let first: Value = serde_json::from_str(&daemon.line()).unwrap();
        assert_eq!(first["event"], "listening");
        daemon.target = first
            .get("target")
            .unwrap_or(&first["address"])
            .as_str()
            .unwrap()
            .to_owned();
        daemon
    }

    pub(crate) fn address(&self) -> &str {
        self.target.rsplit('@').next().unwrap()
    }

    pub(crate) fn line(&self) -> String {
        self.lines
            .recv_timeout(PATIENCE)
            .unwrap_or_else(|error| panic!("{error}: {}", self.log()))
    }

    /// The next event of this kind.
    pub(crate) fn event(&self, kind: &str) -> Value {
        let mut events =
            std::iter::repeat_with(|| serde_json::from_str::<Value>(&self.line()).unwrap());
        events.find(|event| event["event"] == kind).unwrap()
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub(crate) fn logs(&self, text: &str) {
        assert!(
            eventually(|| self.log().contains(text)),
            "no `{text}` in: {}",
            self.log()
        );
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for a clean exit, and returns the request events that were not read.
    #[track_caller]
    pub(crate) fn wait(mut self) -> Vec<String> {
        assert!(
            eventually(|| self.child.try_wait().unwrap().is_some()),
            "{}",
            self.log()
        );
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{}", self.log());
        self.lines
            .iter()
            .filter(|line| line.contains(r#""event":"request""#))
            .collect()
    }

    #[track_caller]
    pub(crate) fn stop(self) -> Vec<String> {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub(crate) fn connect(&self) -> TcpStream {
        connect(self.address())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub(crate) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}

pub(crate) fn connect(address: &str) -> TcpStream {
    let tcp = TcpStream::connect(address).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).unwrap();
    tcp
}

/// A TCP server that runs `serve` on a thread for each connection.
pub(crate) fn backend(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for tcp in listener.incoming() {
            let serve = serve.clone();
            thread::spawn(move || serve(tcp.unwrap()));
        }
    });
    address
}

/// A TCP port that is held, and refuses every connection.
pub(crate) fn dead_backend() -> (socket2::Socket, SocketAddr) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

pub(crate) fn read_all(mut tcp: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    tcp.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Bytes in which any shift or swap shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0u32..).flat_map(u32::to_le_bytes).take(len).collect()
}
