//! The memory of graph instances, and a count of the evicted arenas that the pool has yet to get
//! back.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use gpulanes_pool::Hold;
use parking_lot::Mutex;

use crate::cuda::GpuMutex;
use crate::error::DeviceError;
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

/// Lets one replay at a time use an arena (graph rule 2). Unlike [`Arena`], it keeps no memory.
pub(super) struct ArenaLock {
    pub(super) address: usize,
    /// The lane of the latest replay. This is locked while a replay is issued, which on the CPU means for
    /// as long as it runs.
    pub(super) last_lane: Mutex<Option<usize>>,
    /// The instances own it, so that it is freed with their graphs.
    gpu_mutex: Mutex<Weak<GpuMutex>>,
}

impl ArenaLock {
    /// Returns the mutex of the arena's instances on a GPU, or makes it for the first.
    pub(super) fn gpu_mutex(
        &self,
        make: impl FnOnce() -> Result<GpuMutex, DeviceError>,
    ) -> Result<Arc<GpuMutex>, DeviceError> {
        let mut known = self.gpu_mutex.lock();
        let mutex = known.upgrade().map_or_else(|| make().map(Arc::new), Ok)?;
        *known = Arc::downgrade(&mutex);
        Ok(mutex)
    }

    /// Whether every replay that was issued on a GPU is known to have finished.
    pub(super) fn is_idle(&self) -> bool {
        self.gpu_mutex.lock().upgrade().is_none_or(|mutex| mutex.is_idle())
    }
}

/// A block of pool memory for the instances of one or more replayers, which are its *users*.
pub struct Arena {
    pub(super) lock: Arc<ArenaLock>,
    pub(super) bytes: usize,
    /// Whether it takes no new users, because it is outgrown (graph rule 6) or is being evicted.
    is_closed: AtomicBool,
    lease: Lease,
    /// This field is declared after the lease, so that submitters are woken only once the memory is
    /// released.
    release_guard: ReleaseGuard,
}

struct ReleaseGuard {
    scheduler: SchedulerHandle,
    pending_releases: Arc<PendingReleases>,
    /// The arena is evicted once this is zero, and gets no more users then.
    users: AtomicUsize,
}

impl Arena {
    /// Makes an arena of `bytes` with one user.
    pub(super) fn new(
        scheduler: SchedulerHandle,
        pending_releases: Arc<PendingReleases>,
        lease: Lease,
        bytes: usize,
    ) -> Arc<Self> {
        let (last_lane, gpu_mutex) = Default::default();
        Arc::new(Self {
            lock: Arc::new(ArenaLock { address: lease.address(), last_lane, gpu_mutex }),
            bytes,
            is_closed: AtomicBool::new(false),
            lease,
            release_guard: ReleaseGuard { scheduler, pending_releases, users: 1.into() },
        })
    }

    /// A hold on the block, which each replay needs.
    pub fn hold(&self) -> Hold {
        self.lease.hold()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub(super) fn users(&self) -> usize {
        self.release_guard.users.load(Ordering::SeqCst)
    }

    /// Adds a user, unless the arena has been evicted.
    pub(super) fn join(&self) -> bool {
        let one_more = |users| (users > 0).then_some(users + 1);
        self.release_guard.users.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).is_ok()
    }

    /// Removes a user. Returns whether that was the last, in which case the arena counts as a pending release.
    pub(super) fn leave(&self) -> bool {
        let was_last = self.release_guard.users.fetch_sub(1, Ordering::SeqCst) == 1;
        self.release_guard.pending_releases.evicted.fetch_add(was_last.into(), Ordering::SeqCst);
        was_last
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        if *self.users.get_mut() == 0 {
            self.pending_releases.released.fetch_add(1, Ordering::SeqCst);
            self.scheduler.wake_submitters();
        }
    }
}
