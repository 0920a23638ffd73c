//! An instance's memory, and the count of those that are on their way back to the pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use gpulanes_pool::BlockId;

use crate::scheduler::{Lease, SchedulerHandle};

/// The arenas that have been given up while a submitter or the planner still has a handle on them.
/// A request that does not fit waits for those.
#[derive(Default)]
pub(super) struct Leaving(AtomicUsize);

impl Leaving {
    pub(super) fn any(&self) -> bool {
        self.0.load(Ordering::SeqCst) > 0
    }
}

/// The block of one instance.
pub struct Arena {
    lease: Lease,
    /// Dropped after the lease.
    departure: Departure,
}

struct Departure {
    scheduler: SchedulerHandle,
    leaving: Arc<Leaving>,
    is_counted: AtomicBool,
}

impl Arena {
    pub(super) fn new(scheduler: SchedulerHandle, leaving: Arc<Leaving>, lease: Lease) -> Self {
        Self {
            lease,
            departure: Departure { scheduler, leaving, is_counted: AtomicBool::new(false) },
        }
    }

    /// What a replay holds.
    pub fn block(&self) -> BlockId {
        self.lease.block()
    }

    pub(super) fn address(&self) -> usize {
        self.lease.address()
    }

    /// Its replayer has given it up.
    pub(super) fn leave(&self) {
        if !self.departure.is_counted.swap(true, Ordering::SeqCst) {
            self.departure.leaving.0.fetch_add(1, Ordering::SeqCst);
        }
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        if *self.is_counted.get_mut() {
            self.leaving.0.fetch_sub(1, Ordering::SeqCst);
            self.scheduler.wake_submitters();
        }
    }
}
