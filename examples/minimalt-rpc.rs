//! A key-value service over MinimaLT that admits one known user, and a client that finds it by name.
//!
//! The directory, the server and the client run in one process, on loopback.
//!
//! ```text
//! cargo run --example minimalt-rpc
//! ```

use std::{collections::HashMap, net::SocketAddr, sync::Mutex};

use anyhow::{Result, bail, ensure};
use firstflight_record::Identity;
use minimalt::{
    BoxError, Client, Destination, Error, Policy, Server, Settings,
    directory::{Directory, Names, Resolver},
};

const NAME: &str = "kv.example";

#[derive(Default)]
struct Store(Mutex<HashMap<String, String>>);

impl Store {
    /// Runs `put KEY VALUE` or `get KEY`.
    fn run(&self, request: &[u8]) -> Result<String, BoxError> {
        let mut entries = self.0.lock().map_err(|_| "the store is poisoned")?;
        match str::from_utf8(request)?.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["put", key, value] => {
                entries.insert(key.into(), value.into());
                Ok("stored".into())
            }
            ["get", key] => Ok(entries.get(key).ok_or("no such key")?.clone()),
            _ => Err("unknown request".into()),
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let loopback: SocketAddr = "127.0.0.1:0".parse()?;
    let (service, alice, mallory) = (
        Identity::generate(),
        Identity::generate(),
        Identity::generate(),
    );

    // The directory's configuration binds the name to the service's id.
    let names = Names::parse(&format!("{NAME} {}", service.id()))?;
    let directory = Directory::bind(Identity::generate(), loopback, names)?;
    let known_directory = Destination::new(directory.id(), directory.local_addr());

    // The server admits Alice alone, and keeps its newest record in the directory.
    let server = Server::bind(service, loopback, Settings::default())?;
    let (listener, store) = (
        server.listen("kv", Policy::known([alice.id()]))?,
        Store::default(),
    );
    tokio::spawn(listener.serve(move |request| std::future::ready(store.run(&request.body))));
    let registrar = Resolver::new(&Client::new()?, known_directory.clone());
    let _registration = registrar.keep_registered(NAME, &server).await?;

    // The client knows only the directory. The lookup brings the server's record, so the first
    // packet to the server carries Alice's authenticator and her request.
    let client = Client::new()?;
    let tunnel = Resolver::new(&client, known_directory).tunnel(NAME).await?;
    let as_alice = tunnel.as_user(&alice);
    let reply = as_alice.call("kv", "put greeting hello, world").await?;
    println!("put, in the first packet: {}", str::from_utf8(&reply)?);

    // The same tunnel carries other users, and each is judged alone.
    match tunnel.as_user(&mallory).call("kv", "get greeting").await {
        Err(Error::NotDelivered(cause)) => println!("get, as a stranger: {cause}"),
        other => bail!("a stranger was not refused: {other:?}"),
    }

    // It follows the client to a new address, under a new key.
    client.rebind()?;
    let value = as_alice.call("kv", "get greeting").await?;
    ensure!(value == "hello, world", "the store returned {value:?}");
    println!("get, from a new address: {}", str::from_utf8(&value)?);

    client.close().await;
    Ok(())
}
