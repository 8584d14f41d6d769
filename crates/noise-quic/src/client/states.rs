//! The client's side of the handshake.
//!
//! It finishes only with the holder of a key that it was given, and for a delegated key only while
//! the delegation is valid.

use std::sync::Arc;

use firstflight_session::{
    ClientHandshake, ErrorKind, HandshakeError, MAX_ALPNS, Output, PeerIdentity, Session, Side,
    Step, Version, aead::Cipher, check_alpn, codec::DecodeError,
};

use super::ClientConfig;
use crate::{
    VERSION,
    noise::{Noise, Prologue},
    schedule::Schedule,
    wire::{self, Answer, Hello, MAX_SERVER_KEYS, Offer, Reply, Route, Tie},
};

impl ClientConfig {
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
