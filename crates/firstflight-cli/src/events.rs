//! What a long-running command tells scripts, on standard output.
//!
//! An event has been written when its method returns, so none is lost or late. A reader that falls
//! behind therefore holds up requests. One that has left does not.

use std::{fmt, sync::Arc};

use firstflight::Connection;
use serde_json::Value;
use tokio::{
    io::{AsyncWriteExt, Stdout, stdout},
    sync::Mutex,
};

use crate::output;

#[derive(Clone, Debug)]
pub(crate) struct Events {
    is_json: bool,
    /// `None` once a write has failed.
    stdout: Arc<Mutex<Option<Stdout>>>,
}

impl Events {
    pub(crate) fn new(is_json: bool) -> Self {
        Self {
            is_json,
            stdout: Arc::new(Mutex::new(Some(stdout()))),
        }
    }

    /// Says where connections are now accepted. Without JSON, that is all that is printed.
    pub(crate) async fn listening(&self, field: &str, place: impl fmt::Display) {
        match self.is_json {
            true => {
                self.emit("listening", &[(field, place.to_string().into())])
                    .await
            }
            false => self.write(place.to_string()).await,
        }
    }

    /// Says that `bytes` from `connection` are about to be handed to the service.
    pub(crate) async fn request(&self, connection: &Connection, bytes: usize, early: bool) {
        let (peer, handshake) = (connection.peer(), connection.handshake().name());
        let peer = peer.map(|id| id.to_string());
        tracing::debug!(bytes, early, peer, handshake, "request");
        let fields = [
            ("bytes", bytes.into()),
            ("early", early.into()),
            ("peer", peer.into()),
            ("handshake", handshake.into()),
        ];
        self.emit("request", &fields).await;
    }

    /// Prints an event, if JSON was asked for.
    pub(crate) async fn emit(&self, event: &str, fields: &[(&str, Value)]) {
        if self.is_json {
            let fields = [&[("event", event.into())], fields].concat();
            self.write(output::object(&fields)).await;
        }
    }

    async fn write(&self, line: String) {
        let mut open = self.stdout.lock().await;
        let Some(stdout) = open.as_mut() else { return };
        let write = async {
            stdout.write_all((line + "\n").as_bytes()).await?;
            stdout.flush().await
        };
        if let Err(error) = write.await {
            *open = None;
            tracing::warn!(%error, "cannot write to standard output, so events are no longer printed");
        }
    }
}
