//! A client's lookups in DNS: cached for their TTL, with a different node first each time.
//!
//! Lookups of one target share one answer. While the resolver is failing, the last answer stays in
//! use, as in RFC 8767.

use std::{
    io,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use firstflight_dns::{Found, LookupError, Resolver};
use firstflight_record::{Roots, Target};
use firstflight_session::{Env, Table};
use tokio::time::timeout;

use crate::{Candidate, Resolve, Resolving, SystemResolver, task::lock};

/// The most targets whose answers are kept.
const MAX_TARGETS: usize = 256;
/// How long a lookup may take when there is an old answer to fall back on.
const STALE_PATIENCE: Duration = Duration::from_millis(1800);
/// How long an old answer is then used before the resolver is asked again.
const STALE_RECHECK: Duration = Duration::from_secs(30);
/// How long past its TTL an answer may be used.
const MAX_STALE: Duration = Duration::from_secs(3600);

/// Whom a client asks.
pub(crate) enum Source {
    System,
    Chosen(Box<Resolver>),
}

pub(crate) struct Finder {
    source: Source,
    roots: Option<Roots>,
    env: Env,
    /// Made at the first lookup, since most of its cost is reading the system's settings.
    resolver: OnceLock<Resolver>,
    answers: Mutex<Table<Target, Arc<Place>>>,
}

/// Its lock is held during a lookup.
type Place = tokio::sync::Mutex<Option<Answer>>;

/// Its times are on the monotonic clock, which counts sleep.
struct Answer {
    found: Found,
    expiry: Duration,
    next_lookup: Duration,
}

impl Finder {
    pub(crate) fn new(source: Source, roots: Option<Roots>, env: Env) -> Self {
        Self {
            source,
            roots,
            env,
            resolver: OnceLock::new(),
            answers: Mutex::new(Table::new(MAX_TARGETS)),
        }
    }

    async fn candidates(&self, target: &Target) -> Result<Vec<Candidate>, LookupError> {
        let place = self.place(target);
        let mut place = place.lock().await;
        let now = self.env.clock.monotonic();
        place.take_if(|answer| now >= answer.expiry + MAX_STALE);
        let answer = match &mut *place {
            None => place.insert(self.look_up(target).await?),
            Some(answer) if now < answer.next_lookup => answer,
            Some(answer) => {
                match timeout(STALE_PATIENCE, self.look_up(target)).await {
                    Ok(Ok(fresh)) => *answer = fresh,
                    Ok(Err(error)) if is_gone(&error) => {
                        *place = None;
                        return Err(error);
                    }
                    _ => answer.next_lookup = now + STALE_RECHECK,
                }
                answer
            }
        };
        let candidates = answer.found.candidates().into_iter();
        answer.found.rotate();
        Ok(candidates
            .map(|found| Candidate::new(found.address, found.record))
            .collect())
    }

    async fn look_up(&self, target: &Target) -> Result<Answer, LookupError> {
        let found = self.resolver()?.lookup(target).await?;
        for problem in found.problems() {
            tracing::debug!(%problem, "a lookup worked around a fault in DNS");
        }
        let expiry = self.env.clock.monotonic() + found.valid_for();
        Ok(Answer {
            found,
            expiry,
            next_lookup: expiry,
        })
    }

    fn resolver(&self) -> Result<&Resolver, LookupError> {
        if let Some(resolver) = self.resolver.get() {
            return Ok(resolver);
        }
        let mut resolver = match &self.source {
            Source::System => Resolver::system()?,
            Source::Chosen(resolver) => Resolver::clone(resolver),
        };
        if let Some(roots) = &self.roots {
            resolver = resolver.with_roots(roots.clone());
        }
        Ok(self
            .resolver
            .get_or_init(|| resolver.with_env(self.env.clone())))
    }

    fn place(&self, target: &Target) -> Arc<Place> {
        let mut places = lock(&self.answers);
        places.get(target).cloned().unwrap_or_else(|| {
            let place = Arc::<Place>::default();
            places.insert(target.clone(), place.clone());
            place
        })
    }
}

/// Whether the resolver answered every question, and the name has nothing.
fn is_gone(error: &LookupError) -> bool {
    matches!(error, LookupError::NoAddress { problems, .. } if problems.is_empty())
}

impl Resolve for Finder {
    fn resolve<'a>(&'a self, target: &'a Target) -> Resolving<'a> {
        let is_system = matches!(self.source, Source::System);
        if is_system && !target.uses_dns_records() {
            return SystemResolver.resolve(target);
        }
        Box::pin(async move {
            match self.candidates(target).await {
                Ok(candidates) => Ok(candidates),
                // The system may know the name from elsewhere, such as multicast DNS.
                Err(error) if is_system => {
                    (SystemResolver.resolve(target).await).map_err(|_| io::Error::other(error))
                }
                Err(error) => Err(io::Error::other(error)),
            }
        })
    }
}
