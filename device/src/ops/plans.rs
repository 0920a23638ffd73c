//! The plans that all lanes share.
//!
//! Choosing an engine takes milliseconds, so it happens on the planner's thread before the task has
//! its place. A submitter hears [`Refusal::NotYet`] meanwhile.

use std::fmt;
use std::num::NonZeroUsize;

use lru::LruCache;

use super::{PlanKey, Planned};
use crate::error::{DeviceError, guarded};
use crate::scheduler::{CacheStats, Planner, Planning, Refusal, Want};
use crate::sync::{Arc, Mutex, OnceLock};

/// How many shapes may wait for the planner.
const BACKLOG: usize = 64;

struct Request {
    key: PlanKey,
    outcome: OnceLock<Result<Planned, DeviceError>>,
}

impl Request {
    fn fulfil(&self, Planning { shared, backend, tuner }: &mut Planning<'_>) {
        let outcome = guarded(|| match tuner.as_mut().zip(backend.as_gpu()) {
            Some((tuner, gpu)) => tuner.plan(&self.key, shared, gpu),
            None => self.key.plan(*backend, shared.memory_limit),
        });
        if outcome.is_err() {
            // The cause may pass, so only those who already wait hear of it.
            shared.plans.0.lock().requests.pop(&self.key);
        }
        self.outcome.get_or_init(|| outcome);
    }

    fn answer(&self, planner: &Planner) -> Result<Planned, Refusal> {
        match self.outcome.get() {
            Some(outcome) => outcome.clone().map_err(Refusal::Unplannable),
            None if planner.backlog().is_none() => Err(Refusal::Closed),
            None => Err(Refusal::NotYet(Want::Plan)),
        }
    }
}

/// A submitter's claim on the plan that it waits for.
#[derive(Clone, Default)]
pub struct PlanSlot(Option<Arc<Request>>);

impl fmt::Debug for PlanSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlanSlot").finish_non_exhaustive()
    }
}

struct Cache {
    requests: LruCache<PlanKey, Arc<Request>>,
    stats: CacheStats,
}

pub(crate) struct Plans(Mutex<Cache>);

impl Plans {
    pub(crate) fn new(limit: usize) -> Self {
        let requests = LruCache::sparse(NonZeroUsize::new(limit).unwrap_or(NonZeroUsize::MIN));
        Self(Mutex::new(Cache { requests, stats: CacheStats::default() }))
    }

    pub(crate) fn get(
        &self,
        key: &PlanKey,
        slot: &mut PlanSlot,
        planner: &Planner,
    ) -> Result<Planned, Refusal> {
        if let Some(request) = slot.0.as_ref().filter(|request| request.key == *key) {
            return request.answer(planner);
        }
        let Cache { requests, stats } = &mut *self.0.lock();
        if let Some(request) = requests.get(key) {
            stats.hits += 1;
            return request.answer(planner).inspect_err(|_| slot.0 = Some(request.clone()));
        }
        if planner.backlog().ok_or(Refusal::Closed)? < BACKLOG {
            let request = Arc::new(Request { key: key.clone(), outcome: OnceLock::new() });
            stats.misses += 1;
            requests.put(key.clone(), request.clone());
            slot.0 = Some(request.clone());
            planner.delegate(move |planning| request.fulfil(planning));
        }
        Err(Refusal::NotYet(Want::Plan))
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let cache = self.0.lock();
        CacheStats { entries: cache.requests.len(), ..cache.stats }
    }

    pub(crate) fn clear(&self) {
        self.0.lock().requests.clear();
    }
}
