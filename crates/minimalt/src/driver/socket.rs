//! Opens UDP sockets.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use quinn::{AsyncUdpSocket, Runtime, TokioRuntime};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::runtime::Handle;

/// What each socket asks for. The system may give less.
const BUFFER_LEN: usize = 2 << 20;

pub(super) fn runtime() -> io::Result<Handle> {
    Handle::try_current().map_err(io::Error::other)
}

/// `[::]` serves IPv4 too, where the system allows.
pub(super) fn bind(address: SocketAddr) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    runtime()?;
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM,
        Some(Protocol::UDP),
    )?;
    if address.is_ipv6() {
        _ = socket.set_only_v6(false);
    }
    _ = socket.set_recv_buffer_size(BUFFER_LEN);
    _ = socket.set_send_buffer_size(BUFFER_LEN);
    socket.bind(&address.into())?;
    TokioRuntime.wrap_udp_socket(socket.into())
}

/// A socket on any free port, for IPv6 too if the system has it.
pub(super) fn bind_any() -> io::Result<Arc<dyn AsyncUdpSocket>> {
    bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))
}
