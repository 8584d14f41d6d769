//! Slow work that an endpoint hands out, so that it can run off the packet loop.

use std::sync::Arc;

use firstflight_session::{Env, Secret, aead::Cipher, x25519::PublicKey};

use super::{Responder, Route, TunnelId};
use crate::{
    exchange::{Carrier, Host, KeyPair},
    tunnel::{
        Control, Decoder, Epoch, FirstPacket, Header, Puzzle, Solution, Tid, authenticator_context,
    },
};

/// A key exchange for a new tunnel, or a puzzle to solve.
#[derive(Debug)]
pub struct Job(Work);

/// The result of a [`Job`], for [`Endpoint::finish_job`](super::Endpoint::finish_job).
#[derive(Debug)]
#[must_use]
pub struct Done(pub(super) Outcome);

#[derive(Debug)]
enum Work {
    Exchange {
        from: Route,
        header: Header,
        packet: Vec<u8>,
        keys: Keys,
    },
    Solve {
        tunnel: TunnelId,
        tid: Option<Tid>,
        puzzle: Puzzle,
    },
}

#[derive(Debug)]
struct Keys {
    ephemeral: [Option<Arc<KeyPair>>; 2],
    host: Arc<Host>,
    env: Env,
}

#[derive(Debug)]
pub(super) enum Outcome {
    Exchanged {
        from: Route,
        header: Header,
        packet: Vec<u8>,
        opened: Option<Opened>,
    },
    Solved {
        tunnel: TunnelId,
        tid: Option<Tid>,
        solution: Option<Solution>,
    },
}

/// A first packet that opened. Whether it is a replay has yet to be checked.
#[derive(Debug)]
pub(super) struct Opened {
    pub(super) epoch: Box<Epoch>,
    /// The ephemeral key's share and the tunnel's binding, or `None` for the long-term key.
    pub(super) key: Option<(PublicKey, Secret)>,
}

impl Job {
    pub(super) fn exchange(
        from: Route,
        header: Header,
        packet: &[u8],
        responder: &Responder,
        env: &Env,
    ) -> Self {
        let keys = Keys {
            ephemeral: responder.keyring.keys(),
            host: responder.host.clone(),
            env: env.clone(),
        };
        Self(Work::Exchange {
            from,
            header,
            packet: packet.to_vec(),
            keys,
        })
    }

    pub(crate) fn solve(tunnel: TunnelId, tid: Option<Tid>, puzzle: Puzzle) -> Self {
        Self(Work::Solve {
            tunnel,
            tid,
            puzzle,
        })
    }

    /// Does the work. An exchange takes tens of microseconds, and a puzzle up to a second or so.
    pub fn run(self) -> Done {
        Done(match self.0 {
            Work::Exchange {
                from,
                header,
                packet,
                keys,
            } => {
                let opened = keys.open(&header, &packet);
                Outcome::Exchanged {
                    from,
                    header,
                    packet,
                    opened,
                }
            }
            Work::Solve {
                tunnel,
                tid,
                puzzle,
            } => Outcome::Solved {
                tunnel,
                tid,
                solution: puzzle.solve(),
            },
        })
    }
}

impl Keys {
    /// Nothing in the clear names the key or the cipher, since a rekey would have to show the same.
    fn open(&self, header: &Header, packet: &[u8]) -> Option<Opened> {
        let ephemeral = self.ephemeral.iter().flatten().map(|key| (&**key, true));
        for (key, is_ephemeral) in ephemeral.chain([(&self.host.long_term, false)]) {
            let secret = key
                .respond(Carrier::Tunnel, &self.host.name, &header.share?)
                .ok()?;
            for cipher in [Cipher::Aes128Gcm, Cipher::ChaCha20Poly1305] {
                let mut packet = packet.to_vec();
                let Some(first) = FirstPacket::open(cipher, &secret, header, &mut packet) else {
                    continue;
                };
                let (epoch, body) = first.accept(secret, None, &self.env);
                let key = is_ephemeral.then(|| (key.share(), epoch.binding()));
                if let (Some((_, binding)), Some(bytes)) = (&key, body.first_bytes()) {
                    self.meet_user(binding, bytes);
                }
                return Some(Opened { epoch, key });
            }
        }
        None
    }

    /// Does the exchange with the first connection's user here, so that the packet loop finds it cached.
    fn meet_user(&self, binding: &Secret, mut bytes: &[u8]) {
        if let Ok(Some(rpc)) = Decoder::default().next(&mut bytes)
            && let Ok(Some(Control::Create {
                connection,
                user: Some(user),
                service,
            })) = rpc.control()
            && !self.host.remembers(&user)
        {
            self.host
                .verify(&user, binding, &authenticator_context(connection, service));
        }
    }
}
