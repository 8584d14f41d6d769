//! Opens UDP sockets that serve both IP families where the system allows.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn::{AsyncUdpSocket, Runtime, TokioRuntime};
use socket2::{Domain, Socket, Type};

/// Room for a burst of first flights. The system may grant less.
const RECEIVE_BUFFER: usize = 2 << 20;

/// The IPv6 wildcard takes IPv4 too, and becomes the IPv4 wildcard on a host without IPv6.
pub(crate) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let is_dual = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), Type::DGRAM, None) {
        Err(_) if is_dual => return bind((Ipv4Addr::UNSPECIFIED, address.port()).into()),
        socket => socket?,
    };
    if is_dual && let Err(error) = socket.set_only_v6(false) {
        tracing::warn!(%error, "the socket serves IPv6 only");
    }
    if let Err(error) = socket.set_recv_buffer_size(RECEIVE_BUFFER) {
        tracing::debug!(%error, "the socket keeps its default buffer");
    }
    socket
        .bind(&address.into())
        .map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))?;
    Ok(socket.into())
}

pub(crate) fn bind_any() -> io::Result<UdpSocket> {
    bind((Ipv6Addr::UNSPECIFIED, 0).into())
}

pub(crate) fn register(socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    TokioRuntime.wrap_udp_socket(socket)
}
