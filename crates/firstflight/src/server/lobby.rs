//! A queue in which hosts take turns, so that one with a long backlog delays the others little.

use std::collections::{HashMap, VecDeque};

use super::hosts::Host;

/// The caller limits its length.
pub(super) struct Lobby<T> {
    /// None is empty.
    queues: HashMap<Host, VecDeque<T>>,
    /// The keys of `queues`, with the next to be served first.
    order: VecDeque<Host>,
    len: usize,
}

impl<T> Lobby<T> {
    pub(super) fn new() -> Self {
        Self {
            queues: HashMap::new(),
            order: VecDeque::new(),
            len: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, host: Host, item: T) {
        let queue = self.queues.entry(host).or_default();
        if queue.is_empty() {
            self.order.push_back(host);
        }
        queue.push_back(item);
        self.len += 1;
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let host = self.order.pop_front()?;
        let mut queue = self.queues.remove(&host)?;
        let item = queue.pop_front();
        if !queue.is_empty() {
            self.queues.insert(host, queue);
            self.order.push_back(host);
        }
        self.len -= 1;
        item
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn hosts_take_turns_and_each_keeps_its_order() {
        let mut lobby = Lobby::new();
        for item @ (host, _) in [(1, 'a'), (1, 'b'), (1, 'c'), (2, 'd'), (3, 'e'), (2, 'f')] {
            lobby.push(IpAddr::from([10, 0, 0, host]).into(), item.1);
        }
        assert_eq!(
            String::from_iter(std::iter::from_fn(|| lobby.pop())),
            "adebfc"
        );
        assert_eq!((lobby.len(), lobby.queues.len()), (0, 0));
    }
}
