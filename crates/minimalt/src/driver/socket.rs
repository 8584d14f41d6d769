//! Opens UDP sockets, and hides from the endpoint whether an IPv4 peer is behind an IPv6 socket.

use std::{
    io,
    net::{IpAddr, SocketAddr},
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

/// An address as the endpoint sees it.
pub(super) fn unmapped(mut address: SocketAddr) -> SocketAddr {
    if let ip @ IpAddr::V4(_) = address.ip().to_canonical() {
        address.set_ip(ip);
    }
    address
}

/// An address as an IPv6 socket needs it.
pub(super) fn mapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        SocketAddr::V6(_) => address,
    }
}
