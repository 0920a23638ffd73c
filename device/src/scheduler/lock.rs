//! The admission lock, and the queues through which other threads reach its state without taking it.

use gpulanes_pool::{BlockId, Pool};

use super::finished::FinishedQueue;
use super::state::{AdmissionState, Garbage};
use crate::sync::{Arc, CachePadded, Mutex, MutexGuard, SegQueue};
use crate::threads;

/// How often a thread with a core of its own tries the lock before it sleeps.
const LOCK_TRIES: usize = 300;

/// The padding keeps threads that wait for the lock off the cache lines that its holder writes.
pub(super) type StateGuard<'a> = MutexGuard<'a, CachePadded<AdmissionState>>;

pub(super) struct AdmissionLock {
    state: Mutex<CachePadded<AdmissionState>>,
    finished: Arc<FinishedQueue>,
    /// The blocks whose lease was dropped since the lock was last taken, each with whether it held a
    /// cached copy.
    dropped: SegQueue<(BlockId, bool)>,
    /// How many workers compete with submitters for the cores.
    workers: usize,
}

impl AdmissionLock {
    pub(super) fn new(pool: Pool, finished: Arc<FinishedQueue>, workers: usize) -> Self {
        let state = Mutex::new(AdmissionState::new(pool).into());
        Self { state, finished, dropped: SegQueue::new(), workers }
    }

    /// Takes the lock, and brings the state up to date.
    pub(super) fn lock(&self) -> StateGuard<'_> {
        let mut state = self.lock_lagging();
        self.catch_up(&mut state, &mut Garbage::default());
        state
    }

    /// Takes the lock. The state may still count complete tasks as pending.
    pub(super) fn lock_lagging(&self) -> StateGuard<'_> {
        let mut state = self.state.try_lock().unwrap_or_else(|| self.lock_contended());
        while let Some((block, was_cached)) = self.dropped.pop() {
            state.release(block, was_cached);
        }
        state
    }

    /// Removes the tasks that have completed from `state`, and moves them to `garbage`.
    pub(super) fn catch_up(&self, state: &mut AdmissionState, garbage: &mut Garbage) {
        state.catch_up(&self.finished, garbage);
    }

    /// Leaves `block` for the next holder of the lock to release. This never blocks.
    pub(super) fn release_later(&self, block: BlockId, was_cached: bool) {
        self.dropped.push((block, was_cached));
    }

    /// Spins before it sleeps, because a submit holds the lock for only a microsecond or two.
    #[cold]
    fn lock_contended(&self) -> StateGuard<'_> {
        let tries = if threads::has_cores_for(self.workers) { LOCK_TRIES } else { 0 };
        let try_again = |_| {
            (0..8).for_each(|_| std::hint::spin_loop());
            self.state.try_lock()
        };
        (0..tries).find_map(try_again).unwrap_or_else(|| self.state.lock())
    }
}
