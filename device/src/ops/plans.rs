//! The plans that all lanes share.
//!
//! Choosing an engine takes milliseconds, so it happens on the planner's thread before the task has
//! its place. A submitter hears [`SubmitError::WouldBlock`] meanwhile.

use std::fmt;
use std::num::NonZeroUsize;

use lru::LruCache;

use super::{PlanKey, Planned};
use crate::error::{DeviceError, guarded};
use crate::planner::{Planner, Planning};
use crate::scheduler::{SubmitError, WaitReason};
use crate::sync::{Arc, CachePadded, Mutex, OnceLock};

/// How many shapes may wait for the planner.
const BACKLOG: usize = 64;

/// How well a cache serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// What it holds now.
    pub entries: usize,
    /// How often it had what was asked for.
    pub hits: u64,
    /// How often it did not.
    pub misses: u64,
}

struct Request {
    key: PlanKey,
    outcome: OnceLock<Result<Planned, DeviceError>>,
}

impl Request {
    fn fulfil(&self, plans: &Plans, Planning { scheduler, backend, tuner }: &mut Planning<'_>) {
        let outcome = guarded(|| match tuner.as_mut().zip(backend.as_gpu()) {
            Some((tuner, gpu)) => tuner.plan(&self.key, scheduler, gpu),
            None => self.key.plan(*backend, scheduler.memory_limit()),
        });
        if outcome.is_err() {
            // The cause may pass, so only those who already wait hear of it.
            plans.0.lock().requests.pop(&self.key);
        }
        self.outcome.get_or_init(|| outcome);
    }

    fn answer(&self, planner: &Planner) -> Result<Planned, SubmitError> {
        match self.outcome.get() {
            Some(outcome) => outcome.clone().map_err(SubmitError::PlanFailed),
            None if planner.backlog().is_none() => Err(SubmitError::Closed),
            None => Err(SubmitError::WouldBlock(WaitReason::Plan)),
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

#[derive(Clone)]
pub(crate) struct Plans(Arc<CachePadded<Mutex<Cache>>>);

impl Plans {
    pub(crate) fn new(limit: usize) -> Self {
        let requests = LruCache::sparse(NonZeroUsize::new(limit).unwrap_or(NonZeroUsize::MIN));
        Self(Arc::new(Mutex::new(Cache { requests, stats: CacheStats::default() }).into()))
    }

    pub(crate) fn get(
        &self,
        key: &PlanKey,
        slot: &mut PlanSlot,
        planner: &Planner,
    ) -> Result<Planned, SubmitError> {
        if let Some(request) = slot.0.as_ref().filter(|request| request.key == *key) {
            return request.answer(planner);
        }
        let Cache { requests, stats } = &mut *self.0.lock();
        if let Some(request) = requests.get(key) {
            stats.hits += 1;
            return request.answer(planner).inspect_err(|_| slot.0 = Some(request.clone()));
        }
        if planner.backlog().ok_or(SubmitError::Closed)? < BACKLOG {
            let request = Arc::new(Request { key: key.clone(), outcome: OnceLock::new() });
            stats.misses += 1;
            requests.put(key.clone(), request.clone());
            slot.0 = Some(request.clone());
            let plans = self.clone();
            planner.delegate(move |planning| request.fulfil(&plans, planning));
        }
        Err(SubmitError::WouldBlock(WaitReason::Plan))
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let cache = self.0.lock();
        CacheStats { entries: cache.requests.len(), ..cache.stats }
    }

    pub(crate) fn clear(&self) {
        self.0.lock().requests.clear();
    }
}
