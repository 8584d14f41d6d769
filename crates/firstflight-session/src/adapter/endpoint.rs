//! Endpoints that know custom QUIC versions, which `Endpoint::client` and `Endpoint::server` do not.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use quinn::{Endpoint, EndpointConfig, TokioRuntime};

use super::{Handshakes, client_config};
use crate::{ClientHandshake, Version};

/// An endpoint configuration that supports exactly `versions`.
pub fn endpoint_config(versions: impl IntoIterator<Item = Version>) -> EndpointConfig {
    let mut config = EndpointConfig::default();
    config.supported_versions(versions.into_iter().map(|version| version.0).collect());
    config
}

/// Like [`Endpoint::client`], with `handshake` as the default for `connect`.
pub fn client_endpoint(
    address: SocketAddr,
    handshake: impl ClientHandshake,
) -> io::Result<Endpoint> {
    let config = endpoint_config([handshake.version()]);
    let mut endpoint = Endpoint::new(
        config,
        None,
        UdpSocket::bind(address)?,
        Arc::new(TokioRuntime),
    )?;
    endpoint.set_default_client_config(client_config(handshake));
    Ok(endpoint)
}

/// Like [`Endpoint::server`], for one [`ServerHandshake`](crate::ServerHandshake) or several.
pub fn server_endpoint(
    address: SocketAddr,
    handshakes: impl Into<Handshakes>,
) -> io::Result<Endpoint> {
    let handshakes = handshakes.into();
    let config = endpoint_config(handshakes.versions());
    Endpoint::new(
        config,
        Some(handshakes.into()),
        UdpSocket::bind(address)?,
        Arc::new(TokioRuntime),
    )
}
