//! Runs the plug-in over a byte stream: tokio-rustls, with a scope around each poll of the
//! handshake. The stream that results needs no scope.

use std::future::poll_fn;
use std::io;
use std::pin::pin;

use super::Authentication;
use super::scope::Scope;

pub(super) async fn handshake<S>(
    handshake: impl Future<Output = io::Result<S>>,
) -> io::Result<(S, Authentication)> {
    let mut handshake = pin!(handshake);
    let mut scope = Scope::default();
    let result = poll_fn(|cx| scope.enter(|| handshake.as_mut().poll(cx))).await;
    match (result, scope.failure) {
        (Ok(stream), _) => Ok((stream, scope.authentication)),
        (Err(_), Some(cause)) => Err(io::Error::new(io::ErrorKind::InvalidData, cause)),
        (Err(error), None) => Err(error),
    }
}
