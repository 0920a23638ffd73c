//! The plans that all lanes share, and the thread that makes them.
//!
//! Choosing an engine takes milliseconds, so it happens on the planner's thread before the task has
//! its place. A submitter hears [`Refusal::NotYet`] meanwhile.

use std::fmt;
use std::num::NonZeroUsize;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use lru::LruCache;

use super::{conv, rnn};
use crate::backend::{Backend, Op};
use crate::dispatch::{self, Refusal};
use crate::error::{DeviceError, guarded};
use crate::sync::{Arc, Mutex, OnceLock};

/// How many shapes may wait for the planner.
const BACKLOG: usize = 64;

/// Everything that a plan depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "a warm submit builds one without allocating")]
pub enum PlanKey {
    /// A convolution.
    Conv(conv::Conv),
    /// A recurrent network.
    Rnn(rnn::Rnn),
}

impl PlanKey {
    /// Makes the plan, on the calling thread, for a pool of `memory_limit` bytes.
    pub fn plan(&self, backend: &dyn Backend, memory_limit: usize) -> Result<Planned, DeviceError> {
        match self {
            Self::Conv(conv) => conv.plan(backend.as_gpu(), memory_limit),
            Self::Rnn(rnn) => rnn.plan(backend.as_gpu()),
        }
    }
}

/// An op that is ready for any lane.
#[derive(Clone)]
pub struct Planned {
    /// The op.
    pub op: Arc<dyn Op>,
    /// The bytes of its last operand. If zero, it has no such operand.
    pub scratch: usize,
    /// See [`Job::cost`](crate::Job::cost).
    pub cost: Duration,
    /// See [`Job::exclusive`](crate::Job::exclusive).
    pub exclusive: bool,
}

struct Request {
    key: PlanKey,
    outcome: OnceLock<Result<Planned, DeviceError>>,
}

impl Request {
    fn answer(&self) -> Result<Planned, Refusal> {
        let outcome = self.outcome.get().ok_or(Refusal::NotYet)?;
        outcome.clone().map_err(Refusal::Unplannable)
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

struct State {
    cache: LruCache<PlanKey, Arc<Request>>,
    /// `None` once the device closes.
    planner: Option<Sender<Arc<Request>>>,
}

pub(crate) struct Plans(Arc<Mutex<State>>);

impl Plans {
    pub(crate) fn new(limit: usize) -> (Self, Planner) {
        let (sender, requests) = channel::bounded(BACKLOG);
        let state = Arc::new(Mutex::new(State {
            cache: LruCache::sparse(NonZeroUsize::new(limit).unwrap_or(NonZeroUsize::MIN)),
            planner: Some(sender),
        }));
        (Self(state.clone()), Planner { state, requests })
    }

    pub(crate) fn get(&self, key: &PlanKey, slot: &mut PlanSlot) -> Result<Planned, Refusal> {
        let mut state = self.0.lock();
        let State { cache, planner } = &mut *state;
        let planner = planner.as_ref().ok_or(Refusal::Closed)?;
        if let Some(request) = slot.0.as_ref().filter(|request| request.key == *key) {
            return request.answer();
        }
        if let Some(request) = cache.get(key) {
            return request.answer().inspect_err(|_| slot.0 = Some(request.clone()));
        }
        let request = Arc::new(Request { key: key.clone(), outcome: OnceLock::new() });
        if planner.try_send(request.clone()).is_ok() {
            cache.put(key.clone(), request.clone());
            slot.0 = Some(request);
        }
        Err(Refusal::NotYet)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().cache.len()
    }

    /// Ends the planner after the plan that it is on.
    pub(crate) fn close(&self) {
        let mut state = self.0.lock();
        state.planner = None;
        state.cache.clear();
    }
}

pub(crate) struct Planner {
    state: Arc<Mutex<State>>,
    requests: Receiver<Arc<Request>>,
}

impl Planner {
    /// `announce` is called whenever a refused submitter should ask again.
    pub(crate) fn start(
        self,
        backend: Arc<dyn Backend>,
        memory_limit: usize,
        announce: impl Fn() + Send + 'static,
    ) -> Result<JoinHandle<()>, DeviceError> {
        dispatch::spawn("gpulanes-plans".into(), move || {
            let is_open = |_: &_| self.state.lock().planner.is_some();
            for request in self.requests.iter().take_while(is_open) {
                let outcome = guarded(|| request.key.plan(&*backend, memory_limit));
                if outcome.is_err() {
                    // The cause may pass, so only those who already wait hear of it.
                    self.state.lock().cache.pop(&request.key);
                }
                request.outcome.get_or_init(|| outcome);
                announce();
            }
            announce();
        })
    }
}
