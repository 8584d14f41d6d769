//! A server's long-term key, and the users that it has checked with it.

use firstflight_record::{Credential, Id};
use firstflight_session::Secret;

use super::{Authenticator, KeyPair, ServerId, UserKey, UserKeys};
use crate::SetupError;

#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) credential: Credential,
    pub(crate) name: ServerId,
    pub(crate) long_term: KeyPair,
    users: UserKeys,
}

impl Host {
    pub(crate) fn new(credential: Credential) -> Result<Self, SetupError> {
        Ok(Self {
            name: (&credential.chain()).into(),
            long_term: credential
                .signer()
                .x25519()
                .ok_or(SetupError::SignOnly)?
                .into(),
            users: UserKeys::default(),
            credential,
        })
    }

    /// Whether [`verify`](Self::verify) can do without an exchange.
    pub(crate) fn remembers(&self, authenticator: &Authenticator) -> bool {
        self.users.get(authenticator.user, &self.name).is_some()
    }

    /// The user, if it made `authenticator` for this server, `binding` and `context`.
    pub(crate) fn verify(
        &self,
        authenticator: &Authenticator,
        binding: &Secret,
        context: &[u8],
    ) -> Option<Id> {
        if let Some(key) = self.users.get(authenticator.user, &self.name) {
            return key.verify(authenticator, binding, context);
        }
        let user = Id::from_bytes(authenticator.user).ok()?;
        let key = UserKey::at_server(&self.long_term, user, &self.name).ok()?;
        key.verify(authenticator, binding, context)?;
        self.users.insert(&self.name, key);
        Some(user)
    }
}

#[cfg(test)]
mod tests {
    use firstflight_record::Identity;

    use super::*;

    #[test]
    fn an_authenticator_holds_for_one_user_server_binding_and_context() {
        let host = |byte| Host::new(Identity::from_seed(&[byte; 32]).into()).unwrap();
        let (server, other_server) = (host(1), host(2));
        let (alice, bob) = (Identity::from_seed(&[3; 32]), Identity::from_seed(&[4; 32]));
        let (tunnel, other_tunnel) = (Secret::new([5; 32]), Secret::new([6; 32]));
        let genuine = UserKeys::default()
            .at_client(&alice, &server.name)
            .unwrap()
            .authenticate(&tunnel, b"1");
        let renamed = Authenticator {
            user: *bob.id().as_bytes(),
            ..genuine
        };

        for cached in [false, true] {
            assert_eq!(server.remembers(&genuine), cached);
            assert_eq!(server.verify(&genuine, &other_tunnel, b"1"), None);
            assert_eq!(server.verify(&genuine, &tunnel, b"2"), None);
            assert_eq!(server.verify(&renamed, &tunnel, b"1"), None);
            assert_eq!(other_server.verify(&genuine, &tunnel, b"1"), None);
            assert_eq!(server.verify(&genuine, &tunnel, b"1"), Some(alice.id()));
        }
        assert!(!server.remembers(&renamed));
    }
}
