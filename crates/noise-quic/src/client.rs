//! The client's side of the handshake.
//!
//! It finishes only with the holder of a key that it was given, and for a delegated key only while
//! the delegation is valid.

use std::sync::Arc;

use firstflight_record::{Chain, Delegation, Id, Identity, Record};
use firstflight_session::{
    ClientHandshake, Env, ErrorKind, HandshakeError, Output, PeerIdentity, RatchetPolicy, Session,
    Side, Step, Version, adapter,
    aead::Cipher,
    codec::{DecodeError, Reader},
    x25519,
};

use crate::{
    KeyError, PrivateKey, PublicKey, VERSION,
    key::DUMMY,
    noise::{Noise, Prologue},
    resolver::Static,
    schedule::Schedule,
    wire::{self, Answer, Hello, Hint, MAX_ALPNS, MAX_SERVER_KEYS, Offer, Reply, Route, Tie},
};

/// How a client connects to one server. It converts into a [`quinn::ClientConfig`].
///
/// Use one configuration for many connections: it remembers an exchange that they have in common.
///
/// ```
/// # use noise_quic::{ClientConfig, PrivateKey};
/// let server = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=".parse()?;
/// let config: quinn::ClientConfig = ClientConfig::new(server)
///     .with_key(PrivateKey::generate())
///     .with_alpns(["sync/1"])
///     .into();
/// # Ok::<(), noise_quic::KeyError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ClientConfig {
    pub(crate) servers: Vec<Pinned>,
    pub(crate) id: Option<Id>,
    front: Option<PublicKey>,
    alpns: Vec<Vec<u8>>,
    cipher: Cipher,
    ratchet: RatchetPolicy,
    env: Env,
}

/// A server key that the client accepts.
#[derive(Clone, Debug)]
pub(crate) struct Pinned {
    /// The client's key, whose usual peer is the server's.
    pub(crate) local: Arc<Static>,
    /// The identity that the server's key was converted from.
    chain: Option<Chain>,
    hint: Hint,
}

impl Pinned {
    fn new(key: x25519::PublicKey, chain: Option<Chain>) -> Self {
        let hint = wire::hint(&key, chain.as_ref().map(Chain::id).as_ref());
        Self {
            local: Static::new(DUMMY.clone(), key),
            chain,
            hint,
        }
    }

    fn id(&self) -> Option<Id> {
        self.chain.as_ref().map(Chain::id)
    }

    /// Who the holder of this key is. A delegated node shows its current delegation, which may be
    /// newer than the one in its record.
    fn identity(&self, shown: &[u8], env: &Env) -> Result<PeerIdentity, HandshakeError> {
        let Some(chain) = &self.chain else {
            return Ok(PeerIdentity::X25519(self.local.usual_peer.0));
        };
        if let Some(known) = chain.delegation() {
            let mut encoded = Vec::new();
            known.encode(&mut encoded);
            let current = if shown == encoded {
                *known
            } else {
                Reader::whole(shown, "delegation", Delegation::decode)?
            };
            if (current.id(), current.node_key()) != (known.id(), known.node_key()) {
                return Err(HandshakeError::new(
                    ErrorKind::BadCredential,
                    "the delegation is for other keys",
                ));
            }
            current.check(env.clock.wall())?;
        }
        Ok(chain.id().into())
    }
}

impl ClientConfig {
    /// An anonymous client of the server that holds `server`.
    pub fn new(server: PublicKey) -> Self {
        Self::pinning(vec![Pinned::new(server.0, None)])
    }

    /// An anonymous client of a server that holds any one of up to 8 keys.
    ///
    /// It tries them all in its first flight, at the cost of one more key and exchange each.
    pub fn for_any_of(servers: &[PublicKey]) -> Result<Self, KeyError> {
        Self::pinning_some(
            servers
                .iter()
                .map(|server| Pinned::new(server.0, None))
                .collect(),
        )
    }

    /// A client of a server made with [`from_credential`](crate::ServerConfig::from_credential) for
    /// one of up to 8 `trusted` ids. With an `identity`, the client authenticates.
    ///
    /// A delegated node can be reached only with its `record`, which names its node key.
    ///
    /// ```
    /// # use firstflight_record::Identity;
    /// # use noise_quic::{ClientConfig, ServerConfig};
    /// let service = Identity::generate();
    /// let server = ServerConfig::from_credential(&(&service).into())?;
    /// let client = ClientConfig::for_ids(&[service.id()], None, Some(&Identity::generate()))?;
    /// # Ok::<(), noise_quic::KeyError>(())
    /// ```
    pub fn for_ids(
        trusted: &[Id],
        record: Option<&Record>,
        identity: Option<&Identity>,
    ) -> Result<Self, KeyError> {
        if record.is_some_and(|record| !trusted.contains(&record.id())) {
            return Err(KeyError::UntrustedRecord);
        }
        let pin = |&id: &Id| {
            let chain = record
                .filter(|record| record.id() == id)
                .map_or(id.into(), |record| *record.chain());
            Pinned::new(chain.signing_key().to_x25519(), Some(chain))
        };
        let config = Self::pinning_some(trusted.iter().map(pin).collect())?;
        Ok(match identity {
            Some(identity) => Self {
                id: Some(identity.id()),
                ..config.with_key(PrivateKey::of(identity))
            },
            None => config,
        })
    }

    fn pinning_some(servers: Vec<Pinned>) -> Result<Self, KeyError> {
        match servers.len() {
            1..=MAX_SERVER_KEYS => Ok(Self::pinning(servers)),
            _ => Err(KeyError::ServerCount),
        }
    }

    fn pinning(servers: Vec<Pinned>) -> Self {
        Self {
            servers,
            id: None,
            front: None,
            alpns: Vec::new(),
            cipher: Cipher::preferred(),
            ratchet: RatchetPolicy::default(),
            env: Env::default(),
        }
    }

    /// Authenticates with `key`.
    #[must_use]
    pub fn with_key(mut self, key: PrivateKey) -> Self {
        for server in &mut self.servers {
            server.local = Static::new(key.clone(), server.local.usual_peer);
        }
        Self { id: None, ..self }
    }

    /// Seals the host name to the key in the server's [`Slot::Front`](crate::Slot::Front).
    #[must_use]
    pub fn with_front_key(self, front: PublicKey) -> Self {
        Self {
            front: Some(front),
            ..self
        }
    }

    /// Sets the application protocols to offer, at most 32.
    #[must_use]
    pub fn with_alpns(self, alpns: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self {
            alpns: alpns
                .into_iter()
                .map(|alpn| alpn.as_ref().to_vec())
                .collect(),
            ..self
        }
    }

    /// Asks for this cipher in place of the one that is fastest here. A server with no AES hardware
    /// chooses ChaCha20-Poly1305 regardless.
    #[must_use]
    pub fn with_cipher(self, cipher: Cipher) -> Self {
        Self { cipher, ..self }
    }

    /// Sets when this side starts a step of the ratchet.
    #[must_use]
    pub fn with_ratchet(self, ratchet: RatchetPolicy) -> Self {
        Self { ratchet, ..self }
    }

    /// Replaces the clock and the randomness.
    #[must_use]
    pub fn with_env(self, env: Env) -> Self {
        Self { env, ..self }
    }

    /// The route as it travels, and the tie that is sealed in it.
    fn route(&self, name: &str) -> Result<(Vec<u8>, Option<Tie>), HandshakeError> {
        if !wire::is_valid_name(name) {
            let detail = "a host name is at most 255 characters of ASCII, with no spaces";
            return Err(HandshakeError::new(ErrorKind::Malformed, detail));
        }
        let route = Route {
            tie: self.front.map(|_| self.env.random_bytes()),
            name: wire::normal_name(name),
            hints: self.servers.iter().map(|server| server.hint).collect(),
        };
        let bytes = match &self.front {
            Some(front) => Noise::seal(&front.0, &route.encode(), &self.env.random)?,
            None => route.encode(),
        };
        Ok((bytes, route.tie))
    }
}

impl ClientHandshake for ClientConfig {
    fn version(&self) -> Version {
        VERSION
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        if self.alpns.len() > MAX_ALPNS {
            return Err(DecodeError::TooLarge("ALPN list").into());
        }
        let (route, tie) = self.route(name)?;
        let offer = Offer {
            parameters,
            alpns: self.alpns.iter().map(Vec::as_slice).collect(),
            cipher: self.cipher,
            id: self.id.map(|id| *id.as_bytes()),
        }
        .encode();

        let (mut attempts, mut messages) = (Vec::with_capacity(self.servers.len()), Vec::new());
        for server in &self.servers {
            let prologue = Prologue::new(&route, tie.as_ref(), server.id().as_ref());
            let mut noise = Noise::initiator(&server.local, &prologue, &self.env.random)?;
            messages.push(noise.write(&offer)?);
            attempts.push(noise);
        }
        let messages = messages.iter().map(Vec::as_slice).collect();
        out.send(
            Hello {
                is_sealed: self.front.is_some(),
                route: &route,
                messages,
            }
            .encode(),
        );
        Ok(Box::new(ExpectReply {
            config: self,
            attempts,
        }))
    }
}

impl From<ClientConfig> for quinn::ClientConfig {
    fn from(config: ClientConfig) -> Self {
        adapter::client_config(config)
    }
}

struct ExpectReply {
    config: Arc<ClientConfig>,
    /// One for each of the configuration's servers.
    attempts: Vec<Noise>,
}

impl Session for ExpectReply {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self { config, attempts } = *self;
        let reply = Reply::decode(message)?;
        // snow does not erase its state. Moved off the heap first, it leaves no final secret there.
        let attempt = attempts
            .into_iter()
            .zip(&config.servers)
            .nth(reply.index.into());
        let (mut noise, server) = attempt.ok_or(DecodeError::Invalid("key index"))?;
        let payload = noise.read(reply.message)?;
        let schedule = noise.finish();

        let answer = Answer::decode(&payload)?;
        let identity = server.identity(answer.delegation, &config.env)?;
        match answer.alpn {
            Some(alpn) if config.alpns.iter().any(|offered| offered == alpn) => out.alpn(alpn),
            None if config.alpns.is_empty() => {}
            _ => {
                return Err(HandshakeError::new(
                    ErrorKind::UnknownAlpn,
                    "the server chose no protocol on offer",
                ));
            }
        }
        out.peer_parameters(answer.parameters);
        out.handshake_secrets(schedule.handshake_secrets(answer.cipher));
        Ok(Step::expect(ExpectConfirmation {
            config,
            schedule,
            cipher: answer.cipher,
            identity,
        }))
    }
}

struct ExpectConfirmation {
    config: Arc<ClientConfig>,
    schedule: Schedule,
    cipher: Cipher,
    identity: PeerIdentity,
}

impl Session for ExpectConfirmation {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let confirmed = self.schedule.check_confirmation(Side::Server, message)?;
        out.peer(self.identity);
        out.send(confirmed.client_confirmation());
        confirmed.start_traffic(self.cipher, self.config.ratchet, &self.config.env, out);
        Ok(Step::Finished)
    }
}
