//! Lets a fuzz target stand in for the resolver and for the primary server, with no socket.
//!
//! The hooks switch off no check, and do nothing until they are set. This module exists only under
//! `--cfg fuzzing`.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;

use hickory_proto::rr::{Name, RecordType};
use hickory_resolver::TokioResolver;
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};

/// What the resolver will say.
pub type Answering = Pin<Box<dyn Future<Output = Result<Lookup, NetError>> + Send>>;

thread_local! {
    /// Takes each question that would go to the resolver.
    pub static LOOKUP: RefCell<Option<Box<dyn Fn(Name, RecordType) -> Answering>>> =
        const { RefCell::new(None) };

    /// Gives each connection that would go to the primary server.
    pub static CONNECT: RefCell<Option<Box<dyn Fn() -> DuplexStream>>> =
        const { RefCell::new(None) };
}

pub(crate) struct Resolver<'a>(pub(crate) &'a TokioResolver);

impl Resolver<'_> {
    pub(crate) async fn lookup(&self, name: Name, kind: RecordType) -> Result<Lookup, NetError> {
        match LOOKUP.with_borrow(|hook| Some(hook.as_ref()?(name.clone(), kind))) {
            Some(answering) => answering.await,
            None => self.0.lookup(name, kind).await,
        }
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub(crate) struct TcpStream;

impl TcpStream {
    pub(crate) async fn connect(server: SocketAddr) -> io::Result<Box<dyn Stream>> {
        Ok(match CONNECT.with_borrow(|hook| Some(hook.as_ref()?())) {
            Some(stream) => Box::new(stream),
            None => Box::new(tokio::net::TcpStream::connect(server).await?),
        })
    }
}
