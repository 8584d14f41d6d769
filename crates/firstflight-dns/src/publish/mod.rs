//! Puts a node's records where its clients look, and takes them away again.

mod store;
mod task;
mod zone;

use std::fmt;
use std::pin::Pin;

use firstflight_record::Record;
use firstflight_session::delivery::NodeId;

pub use self::store::{Change, TxtSet, TxtStore};
pub use self::task::{Publication, Status};
pub use self::zone::ZonePublisher;
use crate::{MAX_NODES, MAX_RECORD_LEN};

/// What the methods of a [`Publisher`] return.
pub type PublishFuture<'a, T = ()> =
    Pin<Box<dyn Future<Output = Result<T, PublishError>> + Send + 'a>>;

/// Publishes records under one service name, which other nodes may share.
///
/// Each method may be repeated, or dropped half-way, without harm. To support another DNS API,
/// implement [`TxtStore`], and [`ZonePublisher`] does the rest.
pub trait Publisher: fmt::Debug + Send + 'static {
    /// Makes `record` its node's only published record. It leaves other live nodes' records alone.
    fn publish<'a>(&'a mut self, record: &'a Record) -> PublishFuture<'a>;

    /// Removes the record of `node`, if there is one.
    fn withdraw(&mut self, node: NodeId) -> PublishFuture<'_>;

    /// Removes expired records, whoever published them, and returns how many.
    ///
    /// In a large fleet, one call may look at only some of the nodes.
    fn clear_expired(&mut self) -> PublishFuture<'_, usize>;
}

impl Publisher for Box<dyn Publisher> {
    fn publish<'a>(&'a mut self, record: &'a Record) -> PublishFuture<'a> {
        (**self).publish(record)
    }

    fn withdraw(&mut self, node: NodeId) -> PublishFuture<'_> {
        (**self).withdraw(node)
    }

    fn clear_expired(&mut self) -> PublishFuture<'_, usize> {
        (**self).clear_expired()
    }
}

/// Why a record was not published or withdrawn.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The service's name cannot be used.
    #[error("cannot publish under that name: {0}")]
    Name(String),
    /// The record has this many bytes, which is more than [`MAX_RECORD_LEN`].
    #[error("the record has {0} bytes, and DNS carries at most {MAX_RECORD_LEN}")]
    TooLarge(usize),
    /// The record has expired.
    #[error("the record has expired")]
    Expired,
    /// [`MAX_NODES`] nodes are published already.
    #[error("{MAX_NODES} nodes are published under that name already")]
    Full,
    /// Something changed between reading and writing, and nothing was written.
    #[error("other nodes were changing the same names")]
    Conflict,
    /// A value that was added at this name is not there.
    #[error(
        "{0} does not keep a TXT value; if it is a CNAME, remove that or publish where it leads"
    )]
    Alias(String),
    /// The server did not answer, for this reason.
    #[error("cannot reach the DNS server: {0}")]
    Unreachable(String),
    /// The server does not hold the zone of this name.
    #[error("the DNS server is not the authority for {0}; name the zone's primary server")]
    NotAuthority(String),
    /// The server has no key of this name and algorithm, or grants it nothing here.
    #[error(
        "the DNS server does not accept the TSIG key {0}: check its name, its algorithm and the zone's access rules"
    )]
    UnknownKey(String),
    /// The server has another secret for the key of this name.
    #[error("the DNS server has a different secret for the TSIG key {0}")]
    WrongSecret(String),
    /// The clocks are too far apart for TSIG.
    #[error("this machine's clock and the DNS server's differ by more than five minutes")]
    Clock,
    /// The server's policy forbids the request.
    #[error("the DNS server refused the update: let the key change TXT records at {0} and below")]
    Refused(String),
    /// The answer is not signed with the key.
    #[error("the DNS server's answer is not signed with the TSIG key")]
    Unauthenticated,
    /// The server or the store failed in some other way.
    #[error("the DNS server failed: {0}")]
    Other(String),
}
