//! Sets up an endpoint and its [`Acceptor`].

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex},
};

use firstflight_session::{
    adapter::{self, Handshakes},
    gate::Gate,
};
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, TokioRuntime};
use quinn_proto::RandomConnectionIdGenerator;

use super::{
    Acceptor, Admission, ServerConfig, acceptor::Decided, admission::Doorman, states::Pairing,
};
use crate::{ThreadPools, Workers};

/// The settings of an [`Acceptor`].
#[derive(Debug)]
#[must_use]
pub struct AcceptorBuilder {
    config: Arc<ServerConfig>,
    others: Handshakes,
    workers: Arc<dyn Workers>,
    admission: Admission,
}

impl Acceptor {
    /// An endpoint on `address` with quinn's default settings, and its acceptor.
    pub fn bind(address: SocketAddr, config: Arc<ServerConfig>) -> io::Result<(Endpoint, Self)> {
        let socket = TokioRuntime.wrap_udp_socket(UdpSocket::bind(address)?)?;
        Self::builder(config).listen(socket, |_, _| {})
    }

    /// Starts on an acceptor with other settings.
    pub fn builder(config: Arc<ServerConfig>) -> AcceptorBuilder {
        AcceptorBuilder {
            config,
            others: Handshakes::new(),
            workers: Arc::new(ThreadPools),
            admission: Admission::default(),
        }
    }
}

impl AcceptorBuilder {
    /// Serves `others` on the same port.
    pub fn with_handshakes(self, others: Handshakes) -> Self {
        Self { others, ..self }
    }

    /// Replaces the pool that pairings run on.
    pub fn with_workers(self, workers: Arc<dyn Workers>) -> Self {
        Self { workers, ..self }
    }

    /// Sets the limits on first contacts.
    pub fn with_admission(self, admission: Admission) -> Self {
        Self { admission, ..self }
    }

    /// An endpoint on `socket`, and its acceptor. `tune` changes quinn's settings, other than its
    /// versions and its crypto.
    pub fn listen(
        self,
        socket: Arc<dyn AsyncUdpSocket>,
        tune: impl FnOnce(&mut EndpointConfig, &mut quinn::ServerConfig),
    ) -> io::Result<(Endpoint, Acceptor)> {
        let Self {
            config,
            others,
            workers,
            admission,
        } = self;
        let doorman = Arc::new(Mutex::new(Doorman::new(admission, workers.parallelism())));
        let handshakes = others.with(Arc::new(Decided::new(
            &config,
            Pairing::Unadmitted(doorman.clone()),
        )));
        let gate = Gate::new(socket, handshakes.versions(), config.env.clock.clone());
        let mut endpoint = adapter::endpoint_config(handshakes.versions());
        // quinn's default ids have only 3 random bytes, so that of a Retry would often be in use.
        endpoint.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
        let mut quinn = quinn::ServerConfig::from(handshakes.clone());
        tune(&mut endpoint, &mut quinn);
        let admitted = Decided::new(&config, Pairing::Skip).within(handshakes.clone(), &quinn);
        let endpoint = Endpoint::new_with_abstract_socket(
            endpoint,
            Some(quinn),
            gate.clone(),
            Arc::new(TokioRuntime),
        )?;
        Ok((
            endpoint,
            Acceptor {
                config,
                gate,
                handshakes,
                admitted,
                workers,
                doorman,
            },
        ))
    }
}
