//! The directory and name service: servers register their records under names, and clients look them up.
//!
//! A client that knows only the directory's id and address reaches a server in three round trips:
//! T1 fetches the directory's own record, T2 fetches the server's, and T3 carries the request. T2
//! stays open, so later names take two.
//!
//! A client trusts the directory to bind a name to an id, and nothing more. Records are signed.
//!
//! ```
//! use firstflight_record::Identity;
//! use minimalt::{Client, Destination, Policy, Server, Settings, directory::{Directory, Names, Resolver}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let anywhere = "127.0.0.1:0".parse()?;
//! let server = Server::bind(Identity::generate(), anywhere, Settings::default())?;
//! tokio::spawn(server.listen("echo", Policy::anonymous())?.serve(|request| async { Ok(request.body) }));
//!
//! let names = Names::parse(&format!("echo.example {}", server.id()))?;
//! let directory = Directory::bind(Identity::generate(), anywhere, names)?;
//!
//! let resolver = Resolver::new(&Client::new()?, Destination::new(directory.id(), directory.local_addr()));
//! let _registration = resolver.keep_registered("echo.example", &server).await?;
//!
//! let tunnel = resolver.tunnel("echo.example").await?;
//! assert_eq!(tunnel.call("echo", "hello").await?, "hello");
//! # Ok(()) }
//! ```

mod names;
mod registration;
mod registry;
mod resolver;
mod service;
mod upstream;

pub(crate) use self::registry::Registry;
pub use self::{
    names::Names,
    registration::Registration,
    resolver::{DirectoryError, Resolver},
    service::Directory,
    upstream::{Lookup, Upstream},
};
