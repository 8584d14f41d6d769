//! A server's named services, and the connections that wait for each.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use firstflight_record::Id;

use super::{ConnectionId, Event};
use crate::{
    Policy, Refusal, SetupError,
    tunnel::{MAX_NAME_LEN, Shared},
};

/// The most connections that wait for one service.
const BACKLOG: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Services {
    by_name: HashMap<Arc<str>, Service>,
    is_stopped: bool,
}

#[derive(Debug)]
struct Service {
    name: Arc<str>,
    policy: Policy,
    waiting: VecDeque<ConnectionId>,
}

impl Services {
    pub(super) fn add(&mut self, name: &str, policy: Policy) -> Result<(), SetupError> {
        if name.len() > MAX_NAME_LEN {
            let why = format!("a service's name has at most {MAX_NAME_LEN} bytes");
            return Err(SetupError::Invalid(why));
        }
        if self.by_name.contains_key(name) {
            return Err(SetupError::ServiceInUse(name.into()));
        }
        let (name, waiting) = (Arc::<str>::from(name), VecDeque::new());
        self.by_name.insert(
            name.clone(),
            Service {
                name,
                policy,
                waiting,
            },
        );
        Ok(())
    }

    /// Takes no more connections, and gives back those that wait.
    pub(super) fn stop(&mut self) -> Vec<ConnectionId> {
        self.is_stopped = true;
        let services = self.by_name.values_mut();
        services
            .flat_map(|service| service.waiting.drain(..))
            .collect()
    }

    pub(super) fn remove(&mut self, name: &str) -> VecDeque<ConnectionId> {
        self.by_name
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
        if self.is_stopped {
            return Err(Refusal::ShuttingDown);
        }
        let service = self.by_name.get_mut(name).ok_or(Refusal::UnknownService)?;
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
        self.by_name.get_mut(name)?.waiting.pop_front()
    }
}
