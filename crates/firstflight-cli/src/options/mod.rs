//! Options that several commands share, and the environment variable of every option.

mod client;
mod credential;
mod diagnostics;
mod names;
mod publishing;
mod server;

use std::{env, path::Path, time::Duration};

use anyhow::{Context, ensure};
use clap::{
    Arg, ArgAction, Command,
    builder::{BoolishValueParser, RangedI64ValueParser},
};
use firstflight::record::file::read_text;
use tokio::net::TcpListener;

pub(crate) use self::{
    client::ClientOptions,
    credential::ends_soon,
    names::{NameOptions, ResolverOptions},
    server::ServerOptions,
};

/// The application protocol of calls.
pub(crate) const ALPN: &str = match str::from_utf8(firstflight::ALPN) {
    Ok(text) => text,
    Err(_) => panic!("it is ASCII"),
};

/// The default limit on a request, and on a reply.
pub(crate) const MAX_SIZE: usize = 16 << 20;

/// Lets `FIRSTFLIGHT_SOME_NAME` stand in for every `--some-name`.
pub(crate) fn with_environment(command: Command) -> Command {
    command
        .mut_args(with_variable)
        .mut_subcommands(with_environment)
}

fn with_variable(arg: Arg) -> Arg {
    let Some(long) = arg.get_long() else {
        return arg;
    };
    let name = format!("FIRSTFLIGHT_{}", long.to_uppercase().replace('-', "_"));
    let is_switch = matches!(arg.get_action(), ArgAction::SetTrue);
    // clap would count these as given, and find them in conflict with other options.
    let is_unset = env::var(&name).is_ok_and(|value| {
        let is_off = ["0", "false", "no", "off"].contains(&&*value.to_lowercase());
        value.is_empty() || (is_switch && is_off)
    });
    match (is_unset, is_switch) {
        (true, _) => arg,
        (false, true) => arg
            .env(name)
            .hide_env(true)
            .value_parser(BoolishValueParser::new()),
        (false, false) => arg.env(name).hide_env(true),
    }
}

/// Reads a positive number of seconds, which may have a fraction.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok();
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("give a number of seconds above zero, such as 10 or 0.5")
}

/// Reads a length of time with a unit.
pub(crate) fn length(text: &str) -> Result<Duration, &'static str> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
    let seconds = units.into_iter().find_map(|(unit, seconds)| {
        let count: u32 = text.trim().strip_suffix(unit)?.parse().ok()?;
        Some(u64::from(count) * seconds)
    });
    seconds
        .map(Duration::from_secs)
        .ok_or("write a whole number and a unit, such as 90m, 12h or 7d")
}

/// Checks the form of `HOST:PORT`. The name is looked up when it is used.
pub(crate) fn host_and_port(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let is_host = |host: &str| !host.is_empty() && !host.contains([':', '/', '@', ' ']);
    let is_named = text
        .split_once(':')
        .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
    if is_named || text.parse::<std::net::SocketAddr>().is_ok() {
        return Ok(text.to_owned());
    }
    Err("write HOST:PORT, such as 127.0.0.1:4433, [::]:4433 or localhost:4433")
}

/// Reads a limit on connections.
pub(crate) fn count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=1 << 20)
}

pub(crate) async fn listen_tcp(address: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address).await;
    listener.with_context(|| format!("cannot listen on {address}"))
}

/// Refuses a place for output that holds a private key, since a slip of the hand would destroy it.
pub(crate) fn spare_keys(path: &Path) -> anyhow::Result<()> {
    let is_key = path.is_file()
        && read_text(path, 1 << 20).is_ok_and(|text| text.contains("PRIVATE KEY-----"));
    ensure!(
        !is_key,
        "{} holds a private key, so it is not replaced",
        path.display()
    );
    Ok(())
}
