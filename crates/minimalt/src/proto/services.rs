//! A server's named services, and the connections that wait for each.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use firstflight_record::Id;

use super::{ConnectionId, Event};
use crate::{Policy, Refusal, tunnel::Shared};

/// The most connections that wait for one service.
const BACKLOG: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Services(HashMap<Arc<str>, Service>);

#[derive(Debug)]
struct Service {
    name: Arc<str>,
    policy: Policy,
    waiting: VecDeque<ConnectionId>,
}

impl Services {
    pub(super) fn add(&mut self, name: &str, policy: Policy) -> bool {
        let (free, name) = (!self.0.contains_key(name), Arc::<str>::from(name));
        let waiting = VecDeque::new();
        self.0.entry(name.clone()).or_insert(Service {
            name,
            policy,
            waiting,
        });
        free
    }

    pub(super) fn remove(&mut self, name: &str) -> VecDeque<ConnectionId> {
        self.0
            .remove(name)
            .map(|service| service.waiting)
            .unwrap_or_default()
    }

    /// Queues a connection from an authenticated user, if the service's policy admits it.
    pub(crate) fn offer(
        &mut self,
        shared: &mut Shared,
        name: &str,
        user: Option<&Id>,
        connection: ConnectionId,
    ) -> Result<(), Refusal> {
        let service = self.0.get_mut(name).ok_or(Refusal::UnknownService)?;
        if !service.policy.admits(user) {
            return Err(Refusal::User);
        }
        match service.waiting.len() {
            0 => shared
                .events
                .push_back(Event::Incoming(service.name.clone())),
            BACKLOG => return Err(Refusal::Busy),
            _ => {}
        }
        service.waiting.push_back(connection);
        Ok(())
    }

    pub(super) fn accept(&mut self, name: &str) -> Option<ConnectionId> {
        self.0.get_mut(name)?.waiting.pop_front()
    }
}
