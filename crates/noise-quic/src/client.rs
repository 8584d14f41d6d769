//! The client's side of the handshake.
//!
//! It finishes only with the holder of a key that it was given, and for a delegated key only while
//! the delegation is valid.

use std::sync::Arc;

use firstflight_record::{Chain, Delegation, Id, Identity, Record};
use firstflight_session::{
    ClientHandshake, Env, ErrorKind, HandshakeError, MAX_ALPNS, Output, PeerIdentity,
    RatchetPolicy, Session, Side, Step, Version, adapter,
    aead::Cipher,
    check_alpn,
    codec::{DecodeError, Reader},
    collect_alpns, x25519,
};

use crate::{
    PrivateKey, PublicKey, VERSION,
    key::DUMMY,
    noise::{Noise, Prologue},
    resolver::Static,
    schedule::Schedule,
    wire::{self, Answer, Hello, Hint, MAX_SERVER_KEYS, Offer, Reply, Route, Tie},
};

/// How a client connects to one server. It converts into a [`quinn::ClientConfig`].
///
/// Use one configuration for many connections: it remembers an exchange that they have in common.
///
/// ```
/// # use noise_quic::{ClientConfig, PrivateKey};
/// let server = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=".parse()?;
/// let config: quinn::ClientConfig = ClientConfig::for_keys([server])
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
    fn of_chain(own: PrivateKey, chain: Chain) -> Self {
        Self::new(own, chain.signing_key().to_x25519(), Some(chain))
    }

    fn new(own: PrivateKey, key: x25519::PublicKey, chain: Option<Chain>) -> Self {
        let hint = wire::hint(&key, chain.as_ref().map(Chain::id).as_ref());
        Self {
            local: Static::new(own, key),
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
    /// An anonymous client of a server that has one of these ids, of which there are 1 to 8.
    ///
    /// It tries them all in its first flight, at the cost of one more key and exchange each.
    ///
    /// ```
    /// use noise_quic::{ClientConfig, Identity, ServerConfig};
    ///
    /// let service = Identity::generate();
    /// let client = ClientConfig::new([service.id()]).with_identity(Identity::generate());
    /// let server = ServerConfig::new(service)?;
    /// # Ok::<(), noise_quic::KeyError>(())
    /// ```
    pub fn new(trusted: impl IntoIterator<Item = Id>) -> Self {
        let pin = |id: Id| Pinned::of_chain(DUMMY.clone(), id.into());
        Self::pinning(trusted.into_iter().map(pin).collect())
    }

    /// Like [`Self::new`], for a server that holds one of these raw keys.
    pub fn for_keys(trusted: impl IntoIterator<Item = PublicKey>) -> Self {
        let pin = |key: PublicKey| Pinned::new(DUMMY.clone(), key.0, None);
        Self::pinning(trusted.into_iter().map(pin).collect())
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

    /// Proves `identity` to the server, in place of any raw key. Without one the client is anonymous.
    #[must_use]
    pub fn with_identity(self, identity: impl Into<Option<Identity>>) -> Self {
        match identity.into() {
            Some(identity) => Self {
                id: Some(identity.id()),
                ..self.with_key(PrivateKey::of(&identity))
            },
            None => self.with_key(DUMMY.clone()),
        }
    }

    /// Takes the server's node key from its record. A delegated node can be reached no other way.
    ///
    /// A record that is not from a trusted id is ignored.
    #[must_use]
    pub fn with_record(mut self, record: impl Into<Option<Record>>) -> Self {
        let Some(record) = record.into() else {
            return self;
        };
        for server in &mut self.servers {
            if server.id() == Some(record.id()) {
                *server = Pinned::of_chain(server.local.key.clone(), *record.chain());
            }
        }
        self
    }

    /// Authenticates with a raw `key`, in place of any identity.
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
            alpns: collect_alpns(alpns),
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
        if !(1..=MAX_SERVER_KEYS).contains(&self.servers.len()) {
            let detail = "a Noise client needs from 1 to 8 server keys";
            return Err(HandshakeError::new(ErrorKind::Unsupported, detail));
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
        check_alpn(&config.alpns, answer.alpn)?;
        if let Some(alpn) = answer.alpn {
            out.alpn(alpn);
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
