//! An ordinary tonic service and its generated client over HTTP/3, with a unary and a streaming call.
//!
//! Run it with `cargo run --example grpc`. `grpc/greeter.rs` is what the build script in
//! `docs/http.md` makes of `grpc/greeter.proto`, without `protoc`.

#[allow(unreachable_pub, reason = "it is generated")]
mod greeter {
    include!("grpc/greeter.rs");
}

use firstflight::{Client, Connection, Identity, Server};
use greeter::{
    Greeting, Name,
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};
use tokio_stream::StreamExt;
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

struct Host;

#[tonic::async_trait]
impl Greeter for Host {
    async fn greet(&self, request: Request<Name>) -> Result<Response<Greeting>, Status> {
        let peer = request
            .extensions()
            .get::<Connection>()
            .and_then(Connection::peer);
        let peer = peer.ok_or_else(|| Status::unauthenticated("connect with an identity"))?;
        let text = format!("hello, {} ({peer})", request.into_inner().name);
        Ok(Response::new(Greeting { text }))
    }

    type GreetEachStream = BoxStream<Greeting>;

    async fn greet_each(
        &self,
        request: Request<Streaming<Name>>,
    ) -> Result<Response<BoxStream<Greeting>>, Status> {
        let greetings = request.into_inner().map(|name| match name?.name.as_str() {
            "" => Err(Status::invalid_argument("the name is empty")),
            name => Ok(Greeting {
                text: format!("hello, {name}"),
            }),
        });
        Ok(Response::new(Box::pin(greetings)))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Server::builder(Identity::generate())
        .http3()
        .bind("127.0.0.1:0")
        .await?;
    let serving = tokio::spawn({
        let server = server.clone();
        async move { server.serve_http(GreeterServer::new(Host)).await }
    });

    // A real client gets the target from its configuration, and the record from DNS or a file.
    let client = Client::builder()
        .http3()
        .identity(Identity::generate())
        .record(server.record().await);
    let mut greeter = GreeterClient::new(client.build()?.http(server.target()));
    let name = |name: &str| Name { name: name.into() };

    println!(
        "unary: {}",
        greeter.greet(name("world")).await?.into_inner().text
    );

    let names = tokio_stream::iter(["north", "south", ""].map(name));
    let mut greetings = greeter.greet_each(names).await?.into_inner();
    let status = loop {
        match greetings.message().await {
            Ok(Some(greeting)) => println!("streaming: {}", greeting.text),
            Ok(None) => anyhow::bail!("the empty name was greeted"),
            Err(status) => break status,
        }
    };
    println!("trailers: {:?}, {}", status.code(), status.message());
    anyhow::ensure!(
        status.code() == tonic::Code::InvalidArgument,
        "the status was lost"
    );

    server.shutdown().await;
    Ok(serving.await?)
}
