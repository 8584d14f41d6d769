//! The calls into Linux and glibc that have no safe wrapper.

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, UdpSocket},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Moves the calling thread to a new network namespace, whose one interface is a TUN device from
/// `own` to `peer`, and returns the device.
///
/// Neither has a name outside, so the kernel removes both when the thread and the file are gone,
/// however the process ends.
pub(crate) fn isolate(own: Ipv4Addr, peer: Ipv4Addr, mtu: u16) -> io::Result<File> {
    // SAFETY: it takes no pointer, and this flag changes nothing that other threads rely on.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
    let device = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    let flags = |flags: libc::c_int| (flags as libc::c_short).to_ne_bytes();
    let address = |address: Ipv4Addr| {
        let family = (libc::AF_INET as libc::sa_family_t).to_ne_bytes();
        [&family[..], &[0; 2], &address.octets()].concat()
    };
    let kind = flags(libc::IFF_TUN | libc::IFF_NO_PI);
    configure(&device, libc::TUNSETIFF as _, &kind)?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let mtu = libc::c_int::from(mtu).to_ne_bytes();
    configure(&socket, libc::SIOCSIFADDR as _, &address(own))?;
    configure(&socket, libc::SIOCSIFDSTADDR as _, &address(peer))?;
    configure(&socket, libc::SIOCSIFMTU as _, &mtu)?;
    configure(&socket, libc::SIOCSIFFLAGS as _, &flags(libc::IFF_UP))?;
    Ok(device)
}

/// Makes a request whose argument is a `struct ifreq`: the interface's name, and then `value`.
fn configure(file: &impl AsRawFd, request: libc::Ioctl, value: &[u8]) -> io::Result<()> {
    let mut argument = [0; size_of::<libc::ifreq>()];
    argument[..4].copy_from_slice(b"tun0");
    argument[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: each request made in this file copies one `ifreq` in or out, and follows no pointer
    // in it. The buffer is that long.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request, argument.as_mut_ptr()) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The bytes that malloc has handed out and not got back.
#[cfg(target_env = "gnu")]
pub(super) fn heap_in_use() -> usize {
    // SAFETY: it takes no argument, and locks each arena while it reads it.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// Lets every other thread run before the calling one, and at once.
pub(crate) fn run_last() -> io::Result<()> {
    // SAFETY: all zeros is a valid `sched_param`, which the call only reads.
    check(unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) })
}

/// Runs `work` on half of the cores. The threads and processes that it starts stay there.
pub(crate) fn on_half<T>(half: super::Half, work: impl FnOnce() -> T) -> io::Result<T> {
    let all = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)));
    let mut chosen = CpuSet::new();
    let cores = match half {
        super::Half::Server => &cores[..cores.len().div_ceil(2)],
        super::Half::Clients => &cores[cores.len() / 2..],
    };
    cores.iter().for_each(|&core| chosen.set(core));
    sched_setaffinity(None, &chosen)?;
    let result = work();
    sched_setaffinity(None, &all)?;
    Ok(result)
}
