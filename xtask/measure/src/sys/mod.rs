//! What the operating system says about this process. Where it does not say, a figure is NaN.

#[cfg(target_os = "linux")]
#[allow(
    unsafe_code,
    reason = "namespaces, TUN devices, scheduling and malloc's statistics"
)]
mod linux;

use std::fs;

use anyhow::{Context, Result};

#[cfg(target_os = "linux")]
pub(crate) use self::linux::{isolate, on_half, run_last};

/// Other systems have no network namespaces.
#[cfg(not(target_os = "linux"))]
pub(crate) fn isolate(
    _: std::net::Ipv4Addr,
    _: std::net::Ipv4Addr,
    _: u16,
) -> std::io::Result<fs::File> {
    Err(std::io::ErrorKind::Unsupported.into())
}

/// Whose cores.
#[derive(Clone, Copy)]
pub(crate) enum Half {
    Server,
    Clients,
}

/// On other systems all threads share all cores.
#[cfg(not(target_os = "linux"))]
pub(crate) fn on_half<T>(_: Half, work: impl FnOnce() -> T) -> std::io::Result<T> {
    Ok(work())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn run_last() -> std::io::Result<()> {
    Ok(())
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// What a process has used and holds. Memory is in MB.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    pub(crate) resident: f64,
    pub(crate) peak_resident: f64,
    /// Allocated and not freed. Unlike resident memory, it falls as soon as something is let go.
    pub(crate) heap: f64,
    /// Of the current tokio runtime.
    pub(crate) tasks: f64,
    pub(crate) descriptors: f64,
}

impl Usage {
    pub(crate) fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let megabytes = |key| {
            let line = status.lines().find_map(|line| line.strip_prefix(key));
            let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok());
            kib.unwrap_or(f64::NAN) * 1024.0 / 1e6
        };
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let runtime = tokio::runtime::Handle::try_current();
        Self {
            cpu_seconds: cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9,
            resident: megabytes("VmRSS:"),
            peak_resident: megabytes("VmHWM:"),
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            heap: linux::heap_in_use() as f64 / 1e6,
            #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
            heap: f64::NAN,
            tasks: runtime.map_or(f64::NAN, |runtime| {
                runtime.metrics().num_alive_tasks() as f64
            }),
            descriptors: fs::read_dir("/dev/fd").map_or(f64::NAN, |open| open.count() as f64),
        }
    }

    pub(crate) fn encode(self) -> String {
        let fields = [
            self.cpu_seconds,
            self.resident,
            self.peak_resident,
            self.heap,
            self.tasks,
            self.descriptors,
        ];
        fields.map(|field| field.to_string()).join(" ")
    }

    pub(crate) fn decode(line: &str) -> Result<Self> {
        let mut fields = line.split(' ');
        let mut next = || anyhow::Ok(fields.next().context("a field is missing")?.parse()?);
        Ok(Self {
            cpu_seconds: next()?,
            resident: next()?,
            peak_resident: next()?,
            heap: next()?,
            tasks: next()?,
            descriptors: next()?,
        })
    }
}
