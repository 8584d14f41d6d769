//! A server on an emulated network, and a way to connect to it from a new client each time.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use firstflight_session::{ErrorKind, HandshakeError};
use quinn::{Connection, ConnectionError, Endpoint, TransportConfig};
use tokio::sync::mpsc;

use super::tamper::Tamper;
use super::{Case, Factory, Subject};
use crate::{Link, Network, SeededRandom, Setup, lock};

pub(super) const DELAY: Duration = Duration::from_millis(10);
pub(super) const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 4433);
pub(super) const CLIENT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 0);
/// Long enough for a run of lost retransmissions.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// How the server meets a first flight.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Door {
    pub(super) retry: bool,
    pub(super) refuse: bool,
}

pub(super) struct World {
    pub(super) net: Network,
    pub(super) tamper: Tamper,
    setup: Setup,
    door: Arc<Mutex<Door>>,
    established: mpsc::UnboundedReceiver<Connection>,
}

/// Both ends of a connection.
pub(super) struct Ends {
    pub(super) client: Connection,
    pub(super) server: Connection,
    pub(super) client_endpoint: Endpoint,
}

pub(super) fn subject_with_alpns(
    factory: Factory<'_>,
    client: &[&str],
    server: &[&str],
) -> Subject {
    let bytes = |alpns: &[&str]| alpns.iter().map(|alpn| alpn.as_bytes().to_vec()).collect();
    factory(&Case {
        env: crate::env(1),
        client_alpns: bytes(client),
        server_alpns: bytes(server),
    })
}

pub(super) fn subject(factory: Factory<'_>) -> Subject {
    subject_with_alpns(factory, &["test"], &["test"])
}

impl World {
    pub(super) fn new(subject: &Subject) -> Self {
        let net = Network::new(1, Link::new(DELAY));
        let tamper = Tamper::default();
        let mut transport = TransportConfig::default();
        transport.max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
        let setup = Setup::new(
            tamper.wrap(subject.client.clone()),
            tamper.wrap(subject.server.clone()),
        );
        let mut setup = setup.with_transport(transport);
        setup.server_name.clone_from(&subject.server_name);
        setup.endpoint.rng_seed(Some([1; 32]));

        let server = net.endpoint(SERVER, setup.endpoint.clone(), Some(setup.server.clone()));
        let door = Arc::default();
        let (sender, established) = mpsc::unbounded_channel();
        tokio::spawn(serve(server, Arc::clone(&door), sender));
        Self {
            net,
            tamper,
            setup,
            door,
            established,
        }
    }

    pub(super) fn set_door(&self, door: Door) {
        *lock(&self.door) = door;
    }

    /// Connects from a new address. An error is the client's, and means that the server did not
    /// finish either.
    pub(super) async fn try_connect(&mut self) -> Result<Ends, ConnectionError> {
        let client_endpoint = self.net.endpoint(CLIENT, self.setup.endpoint.clone(), None);
        let address = client_endpoint
            .local_addr()
            .expect("the socket has an address");
        let connecting = client_endpoint.connect_with(
            self.setup.client.clone(),
            SERVER,
            &self.setup.server_name,
        );
        let accepted = async {
            loop {
                match self.established.recv().await.expect("the server stopped") {
                    server if server.remote_address() == address => return server,
                    _ => {}
                }
            }
        };
        // A client that cannot even start has found its own transport parameters to be malformed.
        let client = connecting
            .map_err(|_| ConnectionError::LocallyClosed)?
            .await?;
        tokio::select! {
            biased;
            server = accepted => Ok(Ends { client, server, client_endpoint }),
            error = client.closed() => Err(error),
        }
    }

    pub(super) async fn connect(&mut self) -> Ends {
        self.try_connect().await.expect("the handshake failed")
    }

    /// Requires a new connection to work.
    pub(super) async fn serves_on(&mut self) {
        self.tamper.clear();
        self.connect().await.trade(1000).await;
    }

    /// Requires the handshake to fail within three round trips, and returns the cause.
    pub(super) async fn fails_by_name(&mut self, what: &str) -> ErrorKind {
        let start = self.net.elapsed();
        let Err(error) = self.try_connect().await else {
            panic!("{what} connected")
        };
        assert!(
            self.net.elapsed() - start <= 6 * DELAY,
            "{what} failed late, with: {error}"
        );
        HandshakeError::from_quinn(&error)
            .unwrap_or_else(|| panic!("{what} failed with no name: {error}"))
            .kind()
    }
}

async fn serve(
    endpoint: Endpoint,
    door: Arc<Mutex<Door>>,
    established: mpsc::UnboundedSender<Connection>,
) {
    while let Some(incoming) = endpoint.accept().await {
        let door = *lock(&door);
        if door.retry && incoming.may_retry() {
            incoming.retry().expect("a retry is allowed");
        } else if door.refuse {
            incoming.refuse();
        } else {
            let established = established.clone();
            tokio::spawn(async move {
                if let Ok(connection) = incoming.await {
                    _ = established.send(connection);
                }
            });
        }
    }
}

impl Ends {
    /// Sends `len` bytes each way at once, and requires them to arrive unchanged.
    pub(super) async fn trade(&self, len: usize) {
        self.try_trade(len).await.expect("a stream failed");
    }

    pub(super) async fn try_trade(&self, len: usize) -> Result<(), Box<dyn std::error::Error>> {
        tokio::try_join!(
            carry(&self.client, &self.server, len),
            carry(&self.server, &self.client, len)
        )?;
        Ok(())
    }

    pub(super) fn each_way(&self) -> [(&Connection, &Connection); 2] {
        [(&self.client, &self.server), (&self.server, &self.client)]
    }
}

async fn carry(
    from: &Connection,
    to: &Connection,
    len: usize,
) -> Result<(), Box<dyn std::error::Error>> {
    let data = SeededRandom::new(len as u64 + from.side() as u64).bytes(len);
    let send = async {
        let mut stream = from.open_uni().await?;
        stream.write_all(&data).await?;
        Ok::<_, Box<dyn std::error::Error>>(stream.finish()?)
    };
    let receive = async { Ok(to.accept_uni().await?.read_to_end(len).await?) };
    let ((), received) = tokio::try_join!(send, receive)?;
    assert!(received == data, "a stream's bytes changed");
    Ok(())
}
