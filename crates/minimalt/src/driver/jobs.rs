//! Decides where key exchanges and puzzles run.
//!
//! Waking another thread takes longer than an exchange, so the packet loop does a lone one itself.
//! Any more go to tokio's blocking threads, on up to all cores.

use std::{
    collections::VecDeque,
    iter,
    num::NonZero,
    sync::{Arc, LazyLock},
    thread,
};

use super::Shared;
use crate::proto::{Endpoint, Job};

/// The jobs that a worker takes at a time. Another worker starts when more than that wait for each.
const BATCH: usize = 8;
static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

#[derive(Debug, Default)]
pub(super) struct Queue {
    waiting: VecDeque<Job>,
    workers: usize,
}

impl Queue {
    /// A job for the packet loop, if it is brief and the only one.
    pub(super) fn take_lone(&mut self, endpoint: &mut Endpoint) -> Option<Job> {
        self.waiting.extend(iter::from_fn(|| endpoint.poll_job()));
        let is_lone = self.workers == 0 && self.waiting.len() == 1 && self.waiting[0].is_brief();
        is_lone.then(|| self.waiting.pop_front())?
    }

    /// Queues the endpoint's jobs, and returns how many more workers must start.
    pub(super) fn take_on(&mut self, endpoint: &mut Endpoint) -> usize {
        self.waiting.extend(iter::from_fn(|| endpoint.poll_job()));
        if self.waiting.is_empty() {
            return 0;
        }
        let wanted = self.waiting.len().div_ceil(BATCH).min(*CORES);
        let hires = wanted.saturating_sub(self.workers);
        self.workers += hires;
        hires
    }
}

impl Shared {
    /// Runs jobs until none is left.
    pub(super) fn work(self: Arc<Self>) {
        let (mut jobs, mut done) = (Vec::new(), Vec::new());
        loop {
            self.update(|state, now| {
                for done in done.drain(..) {
                    state.endpoint.finish_job(now, done);
                }
                let Queue { waiting, workers } = &mut state.jobs;
                *workers -= usize::from(waiting.is_empty());
                jobs.extend(waiting.drain(..waiting.len().min(BATCH)));
            });
            if jobs.is_empty() {
                return;
            }
            done.extend(jobs.drain(..).map(Job::run));
        }
    }
}
