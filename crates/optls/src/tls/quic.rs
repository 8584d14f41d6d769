//! Runs the plug-in under quinn: quinn's own rustls session, with a scope around the one call that
//! reaches the hooks.

use std::any::Any;
use std::sync::Arc;

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn_proto::crypto::{
    self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, UnsupportedVersion,
};
use quinn_proto::transport_parameters::TransportParameters;
use quinn_proto::{ConnectError, ConnectionId, Side, TransportError};

use super::scope::Scope;

/// A quinn crypto configuration whose sessions are scoped.
pub(super) struct Scoped<C>(pub(super) Arc<C>);

impl crypto::ClientConfig for Scoped<QuicClientConfig> {
    fn start_session(
        self: Arc<Self>,
        version: u32,
        server_name: &str,
        params: &TransportParameters,
    ) -> Result<Box<dyn crypto::Session>, ConnectError> {
        let inner = self.0.clone().start_session(version, server_name, params)?;
        Ok(Box::new(Session {
            inner,
            scope: Scope::default(),
        }))
    }
}

impl crypto::ServerConfig for Scoped<QuicServerConfig> {
    fn initial_keys(
        &self,
        version: u32,
        dst_cid: &ConnectionId,
    ) -> Result<Keys, UnsupportedVersion> {
        self.0.initial_keys(version, dst_cid)
    }

    fn retry_tag(&self, version: u32, orig_dst_cid: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.0.retry_tag(version, orig_dst_cid, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        params: &TransportParameters,
    ) -> Box<dyn crypto::Session> {
        let inner = self.0.clone().start_session(version, params);
        Box::new(Session {
            inner,
            scope: Scope::default(),
        })
    }
}

struct Session {
    inner: Box<dyn crypto::Session>,
    scope: Scope,
}

impl crypto::Session for Session {
    fn read_handshake(&mut self, buf: &[u8]) -> Result<bool, TransportError> {
        let result = self.scope.enter(|| self.inner.read_handshake(buf));
        if result.is_err() || !self.inner.is_handshaking() {
            self.scope.finish();
        }
        result.map_err(|mut error| {
            if let Some(cause) = self.scope.failure.take() {
                error.reason = cause.public_text();
            }
            error
        })
    }

    /// An [`Authentication`](super::Authentication) if the peer used a MAC. Otherwise the identity
    /// is what quinn gives for ordinary TLS: the certificate chain, if there is one.
    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        let authentication = &self.scope.authentication;
        match authentication.peer {
            Some(_) => Some(Box::new(authentication.clone())),
            None => self.inner.peer_identity(),
        }
    }

    fn initial_keys(&self, dst_cid: &ConnectionId, side: Side) -> Keys {
        self.inner.initial_keys(dst_cid, side)
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.inner.handshake_data()
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        self.inner.early_crypto()
    }

    fn early_data_accepted(&self) -> Option<bool> {
        self.inner.early_data_accepted()
    }

    fn is_handshaking(&self) -> bool {
        self.inner.is_handshaking()
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.inner.transport_parameters()
    }

    fn write_handshake(&mut self, buf: &mut Vec<u8>) -> Option<Keys> {
        self.inner.write_handshake(buf)
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.inner.next_1rtt_keys()
    }

    fn is_valid_retry(&self, orig_dst_cid: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.inner.is_valid_retry(orig_dst_cid, header, payload)
    }

    fn export_keying_material(
        &self,
        output: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        self.inner.export_keying_material(output, label, context)
    }
}
