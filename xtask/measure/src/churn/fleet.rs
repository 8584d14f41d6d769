//! What surrounds the members of a fleet: their store and its replica, and nginx in front.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener, UdpSocket},
    path::Path,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use firstflight_testkit::RedisServer;
use tempfile::TempDir;

pub(super) const MEMBERS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping it ends its processes.
pub(super) struct Fleet {
    pub(super) store: RedisServer,
    pub(super) replica: Option<RedisServer>,
    pub(super) members: [SocketAddr; MEMBERS],
    /// Where clients send, over UDP or TCP.
    pub(super) address: SocketAddr,
    /// Where members find the store.
    pub(super) store_url: String,
    nginx: Child,
    folder: TempDir,
}

impl Fleet {
    /// With a replica, members reach the store through nginx, which turns to the replica when the
    /// primary has gone.
    pub(super) fn start(has_replica: bool, log: &File) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let store = RedisServer::start(folder.path(), "");
        let replica =
            has_replica.then(|| RedisServer::start(folder.path(), "--dbfilename replica.rdb"));
        let [address, store_front, members @ ..] = free_addresses::<{ MEMBERS + 2 }>();
        // As the manual advises, TCP has an upstream of its own, and nginx counts no failures. If it does,
        // it takes a member that has come back for dead, and can be left with none.
        let upstream = members.map(|member| format!("server {member} max_fails=0;"));
        let mut servers = format!(
            "upstream udp {{ {0} }} upstream tcp {{ {0} }}
             server {{ listen {address} udp; proxy_pass udp; proxy_timeout 30s; }}
             server {{ listen {address}; proxy_pass tcp; }}",
            upstream.concat()
        );
        let mut store_url = store.url();
        if let Some(replica) = &replica {
            replica.follow(&store);
            let (primary, replica) = (store.address(), replica.address());
            servers += &format!(
                "upstream store {{ server {primary}; server {replica} backup; }}
                 server {{ listen {store_front}; proxy_pass store; }}"
            );
            store_url = format!("redis://{store_front}");
        }
        let mut fleet = Self {
            nginx: nginx(folder.path(), &servers, log)?,
            store,
            replica,
            members,
            address,
            store_url,
            folder,
        };
        // nginx writes this file once it listens.
        let deadline = Instant::now() + PATIENCE;
        while !fleet.folder.path().join("nginx.pid").exists() {
            let is_starting = fleet.nginx.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(is_starting, "nginx does not start");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(fleet)
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        _ = self.nginx.kill();
        _ = self.nginx.wait();
    }
}

/// One process, so that all clients take their turns in one round robin.
fn nginx(folder: &Path, servers: &str, log: &File) -> Result<Child> {
    let settings = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
         daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 16384; }}
         stream {{ {servers} }}"
    );
    fs::write(folder.join("nginx.conf"), settings)?;
    let mut command = Command::new("/usr/sbin/nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    (command.arg(folder).stderr(log.try_clone()?).spawn())
        .context("cannot run nginx: on Debian, install nginx and libnginx-mod-stream")
}

/// Addresses that are free for UDP and for TCP. They lie below the ports that the kernel gives to
/// clients, which could otherwise take a member's while it is being replaced.
fn free_addresses<const N: usize>() -> [SocketAddr; N] {
    let first = 10_000 + (std::process::id() % 1000) as u16 * 20;
    let mut free = (first..32_768)
        .map(|port| SocketAddr::new(crate::LOOPBACK.ip(), port))
        .filter(|it| UdpSocket::bind(it).is_ok() && TcpListener::bind(it).is_ok());
    [(); N].map(|()| free.next().expect("no port is free"))
}
