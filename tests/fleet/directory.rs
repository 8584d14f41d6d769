//! A MinimaLT directory that answers from DNS.

use firstflight::{
    Identity,
    dns::{DnsUpstream, Publisher, mock::MockServer},
    minimalt::{
        Client, Destination, Policy, Server, Settings,
        directory::{Directory, Names, Resolver},
    },
};

#[tokio::test]
async fn a_server_that_only_publishes_in_dns_is_found_under_its_own_id_alone() {
    let anywhere = "127.0.0.1:0".parse().unwrap();
    let server = Server::bind(Identity::generate(), anywhere, Settings::default()).unwrap();
    let echo = server.listen("echo", Policy::anonymous()).unwrap();
    tokio::spawn(echo.serve(|request| async { Ok(request.body) }));
    let dns = MockServer::start("example.test").await.unwrap();
    for name in ["echo.example.test", "other.example.test"] {
        let mut zone = dns.publisher(name).unwrap();
        zone.publish(&server.record()).await.unwrap();
    }

    let (id, other) = (server.id(), Identity::generate().id());
    let names =
        format!("echo.example.test {id}\nother.example.test {other}\nabsent.example.test {id}");
    let directory = Directory::bind(
        Identity::generate(),
        anywhere,
        Names::parse(&names).unwrap(),
    );
    let directory = directory
        .unwrap()
        .with_upstream(DnsUpstream::new(dns.resolver()));
    let place = Destination::new(directory.id(), directory.local_addr());
    let resolver = Resolver::new(&Client::new().unwrap(), place);

    let tunnel = resolver.tunnel("echo.example.test").await.unwrap();
    assert_eq!(tunnel.call("echo", "hello").await.unwrap(), "hello");
    assert!(resolver.resolve("other.example.test").await.is_err());
    assert!(resolver.resolve("absent.example.test").await.is_err());
}
