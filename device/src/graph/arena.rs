//! The memory of a graph instance, and a count of the evicted arenas that the pool has yet to get
//! back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use gpulanes_pool::Hold;

use crate::scheduler::{Lease, SchedulerHandle};

/// The number of arenas that have been evicted while a submitter or a capture still holds them. A
/// request for memory that does not fit waits until they are released.
#[derive(Default)]
pub(super) struct PendingReleases {
    evicted: AtomicUsize,
    released: AtomicUsize,
}

impl PendingReleases {
    pub(super) fn any(&self) -> bool {
        self.released() < self.evicted.load(Ordering::SeqCst)
    }

    pub(super) fn released(&self) -> usize {
        self.released.load(Ordering::SeqCst)
    }
}

/// The block of pool memory that belongs to one graph instance.
pub struct Arena {
    lease: Lease,
    /// This field is declared after the lease, so that submitters are woken only once the memory is
    /// released.
    release_guard: ReleaseGuard,
}

struct ReleaseGuard {
    scheduler: SchedulerHandle,
    pending_releases: Arc<PendingReleases>,
    is_counted: AtomicBool,
}

impl Arena {
    pub(super) fn new(
        scheduler: SchedulerHandle,
        pending_releases: Arc<PendingReleases>,
        lease: Lease,
    ) -> Self {
        Self {
            lease,
            release_guard: ReleaseGuard {
                scheduler,
                pending_releases,
                is_counted: AtomicBool::new(false),
            },
        }
    }

    /// A hold on the block, which each replay needs.
    pub fn hold(&self) -> Hold {
        self.lease.hold()
    }

    pub(super) fn address(&self) -> usize {
        self.lease.address()
    }

    /// Counts the arena as a pending release, because its replayer has evicted it.
    pub(super) fn mark_evicted(&self) {
        if !self.release_guard.is_counted.swap(true, Ordering::SeqCst) {
            self.release_guard.pending_releases.evicted.fetch_add(1, Ordering::SeqCst);
        }
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        if *self.is_counted.get_mut() {
            self.pending_releases.released.fetch_add(1, Ordering::SeqCst);
            self.scheduler.wake_submitters();
        }
    }
}
