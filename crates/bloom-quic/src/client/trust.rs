//! Which server a client will talk to.

use firstflight_record::{Id, Record, Roots};
use firstflight_session::{ErrorKind, HandshakeError, UnixTime};

#[derive(Debug)]
pub(super) enum Trust {
    Ids(Vec<Id>),
    Name(String, Roots),
}

impl Trust {
    /// Whether `id` is that server. A name is bound to an id only by the certificates in a record.
    pub(super) fn check(
        &self,
        id: Id,
        record: Option<&Record>,
        now: UnixTime,
    ) -> Result<(), HandshakeError> {
        let wrong = |detail| Err(HandshakeError::new(ErrorKind::WrongServer, detail));
        match (self, record) {
            (Self::Ids(ids), _) if ids.contains(&id) => Ok(()),
            (Self::Ids(_), _) => wrong("the server's id is not one that the client asked for"),
            (Self::Name(name, roots), Some(record)) if record.id() == id => {
                Ok(record.check_name(name, roots, now)?)
            }
            (Self::Name(..), _) => wrong("the server has no record that binds its name to its id"),
        }
    }
}
