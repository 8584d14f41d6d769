//! Key logs and qlog traces. Both are off unless a builder is told otherwise: no environment
//! variable turns them on.

use std::sync::Arc;

use firstflight_session::{
    ClientHandshake,
    adapter::{ClientAdapter, Handshakes},
};
use quinn::TransportConfig;
use rustls::{KeyLog, NoKeyLog};

#[derive(Default)]
pub(crate) struct Diagnostics {
    pub(crate) key_log: Option<Arc<dyn KeyLog>>,
    #[cfg(feature = "qlog")]
    pub(crate) qlog: Option<Box<dyn std::io::Write + Send + Sync>>,
}

impl Diagnostics {
    /// Call it once, while the builder is still the only owner of `transport`.
    #[cfg_attr(not(feature = "qlog"), allow(unused_variables))]
    pub(crate) fn start(&mut self, transport: &mut Arc<TransportConfig>) {
        if self.key_log.is_some() {
            tracing::warn!("key logging is on: whoever reads the log can decrypt the traffic");
        }
        #[cfg(feature = "qlog")]
        if let Some(writer) = self.qlog.take() {
            let mut config = quinn::QlogConfig::default();
            config.writer(writer);
            Arc::get_mut(transport)
                .expect("nothing has been given the settings yet")
                .qlog_stream(config.into_stream());
        }
    }

    pub(crate) fn tls_key_log(&self) -> Arc<dyn KeyLog> {
        self.key_log.clone().unwrap_or_else(|| Arc::new(NoKeyLog))
    }

    pub(crate) fn handshakes(&self) -> Handshakes {
        match &self.key_log {
            Some(log) => Handshakes::new().with_key_log(log.clone()),
            None => Handshakes::new(),
        }
    }

    pub(crate) fn client_config(&self, handshake: Arc<dyn ClientHandshake>) -> quinn::ClientConfig {
        match &self.key_log {
            Some(log) => ClientAdapter::new(handshake).with_key_log(log.clone()),
            None => ClientAdapter::new(handshake),
        }
        .into()
    }
}
