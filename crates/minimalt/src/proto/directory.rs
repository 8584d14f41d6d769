//! The side of an endpoint that faces the directory and its clients.

use std::{task::Poll, time::Instant};

use firstflight_record::Record;

use super::{Endpoint, TunnelId, table::Tunnel};
use crate::{Cause, Error, Refusal, directory::Registry, tunnel::Answer};

impl Endpoint {
    /// Asks for the record of `name`, or registers `record` under it.
    pub(crate) fn request(
        &mut self,
        now: Instant,
        id: TunnelId,
        name: &str,
        record: Option<&Record>,
    ) -> Result<u32, Error> {
        self.with_client(now, id, |tunnel, _| tunnel.request(name, record))
    }

    pub(crate) fn poll_answer(&self, id: TunnelId, request: u32) -> Poll<Result<Answer, Cause>> {
        let Some(Tunnel::Client(tunnel)) = self.table.get(id).map(|entry| &entry.tunnel) else {
            return Poll::Ready(Err(Cause::Shutdown));
        };
        match (tunnel.answers.get(&request), tunnel.channel().cause()) {
            (Some(Some(answer)), _) => Poll::Ready(Ok(answer.clone())),
            (_, Some(cause)) => Poll::Ready(Err(cause.clone())),
            _ => Poll::Pending,
        }
    }

    pub(crate) fn forget_request(&mut self, id: TunnelId, request: u32) {
        if let Some(Tunnel::Client(tunnel)) = self.table.get_mut(id).map(|entry| &mut entry.tunnel)
        {
            tunnel.answers.remove(&request);
        }
    }

    /// The server's registry. Asking for it makes the server a directory.
    pub(crate) fn registry(&mut self) -> &mut Registry {
        self.responder
            .as_mut()
            .expect("a directory runs on a server")
            .registry
            .get_or_insert_default()
    }

    /// Whether the registry has a name to look up upstream.
    pub(crate) fn has_fetch(&self) -> bool {
        let registry = self
            .responder
            .as_ref()
            .and_then(|responder| responder.registry.as_ref());
        registry.is_some_and(Registry::has_fetch)
    }

    /// Answers a lookup that had to wait.
    pub(crate) fn answer(&mut self, id: TunnelId, request: u32, answer: &Result<Record, Refusal>) {
        if let Some(Tunnel::Server(tunnel)) = self.table.touch(id).map(|entry| &mut entry.tunnel) {
            tunnel.answer(request, answer);
        }
    }
}
