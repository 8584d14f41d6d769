//! An ordinary axum router over HTTP/3, and a client whose request is in its first packet.
//!
//! Run it with `cargo run --example axum`.

use axum::{
    Extension, Router,
    body::Body,
    extract::Path,
    http::{Request, StatusCode},
    routing::{get, post},
};
use firstflight::{Client, Connection, Identity, Server};
use http_body_util::BodyExt;

async fn whoami(Extension(connection): Extension<Connection>) -> Result<String, StatusCode> {
    let peer = connection.peer().ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(format!("you are {peer}"))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let app = Router::new()
        .route(
            "/hello/{name}",
            get(async |Path(name): Path<String>| format!("hello, {name}")),
        )
        .route("/shout", post(async |text: String| text.to_uppercase()))
        .route("/whoami", get(whoami));

    let server = Server::builder(Identity::generate())
        .http3()
        .bind("127.0.0.1:0")
        .await?;
    let serving = tokio::spawn({
        let server = server.clone();
        async move { server.serve_http(app).await }
    });

    // A real client gets the target from its configuration, and the record from DNS or a file.
    let client = Client::builder()
        .http3()
        .identity(Identity::generate())
        .record(server.record().await);
    let client = client.build()?.http(server.target());
    for request in [
        Request::post("/shout").body(Body::from("in the first packet"))?,
        Request::get("/hello/world").body(Body::empty())?,
        Request::get("/whoami").body(Body::empty())?,
    ] {
        print!("{} {}: ", request.method(), request.uri());
        let (head, body) = client.send(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        println!("{}, {}", head.status, String::from_utf8_lossy(&body));
        anyhow::ensure!(head.status.is_success(), "the request failed");
    }

    server.shutdown().await;
    Ok(serving.await?)
}
