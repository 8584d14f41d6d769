//! User authenticators: a MAC under the secret that a user's and a server's long-term keys share.
//!
//! An authenticator covers a secret of the tunnel and a context within it, so a copy is useless
//! anywhere else. It convinces that server alone, which could have made it itself.

use std::sync::{Arc, Mutex};

use firstflight_record::{Id, Identity};
use firstflight_session::{
    Secret, Table,
    codec::{DecodeError, Put, Reader},
    kdf,
    x25519::LowOrder,
};

use super::{KeyPair, ServerId};
use crate::lock;

/// How many user keys a cache holds.
const CACHED_KEYS: usize = 8192;

/// A user's claim to be the holder of a key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Authenticator {
    pub(crate) user: [u8; Id::LEN],
    pub(crate) tag: kdf::Hash,
}

impl Authenticator {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put(&self.user);
        out.put(&self.tag);
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            user: reader.array("user")?,
            tag: reader.array("authenticator")?,
        })
    }
}

/// The secret between one user and one server. It costs an exchange, so both sides cache it.
#[derive(Debug)]
pub(crate) struct UserKey {
    user: Id,
    secret: Secret,
}

impl UserKey {
    pub(super) fn at_server(
        long_term: &KeyPair,
        user: Id,
        server: &ServerId,
    ) -> Result<Self, LowOrder> {
        Ok(Self::derive(
            &long_term.agree(&user.to_x25519())?,
            user,
            server,
        ))
    }

    fn derive(shared: &Secret, user: Id, server: &ServerId) -> Self {
        let inputs: [&[u8]; 4] = [
            shared.expose(),
            user.as_bytes(),
            server.id.as_bytes(),
            server.key.as_bytes(),
        ];
        Self {
            user,
            secret: kdf::extract(b"minimalt 1 user", &inputs),
        }
    }

    pub(crate) fn authenticate(&self, binding: &Secret, context: &[u8]) -> Authenticator {
        Authenticator {
            user: *self.user.as_bytes(),
            tag: self.secret.mac(&binding.mac(context)),
        }
    }

    pub(super) fn verify(
        &self,
        authenticator: &Authenticator,
        binding: &Secret,
        context: &[u8],
    ) -> Option<Id> {
        let genuine = self
            .secret
            .verify_mac(&binding.mac(context), &authenticator.tag);
        genuine.then_some(self.user)
    }
}

type Parties = ([u8; Id::LEN], ServerId);

/// The user keys that were made most recently.
#[derive(Debug)]
pub(crate) struct UserKeys(Mutex<Table<Parties, Arc<UserKey>>>);

impl UserKeys {
    /// The key between `user` and `server`, made now if it is not held.
    pub(crate) fn at_client(
        &self,
        user: &Identity,
        server: &ServerId,
    ) -> Result<Arc<UserKey>, LowOrder> {
        if let Some(key) = self.get(*user.id().as_bytes(), server) {
            return Ok(key);
        }
        let shared = user.to_x25519().agree(&server.key.to_x25519())?;
        Ok(self.insert(server, UserKey::derive(&shared, user.id(), server)))
    }

    pub(super) fn get(&self, user: [u8; Id::LEN], server: &ServerId) -> Option<Arc<UserKey>> {
        lock(&self.0).get(&(user, *server)).cloned()
    }

    pub(super) fn insert(&self, server: &ServerId, key: UserKey) -> Arc<UserKey> {
        let key = Arc::new(key);
        lock(&self.0).insert((*key.user.as_bytes(), *server), key.clone());
        key
    }
}

impl Default for UserKeys {
    fn default() -> Self {
        Self(Mutex::new(Table::new(CACHED_KEYS)))
    }
}
