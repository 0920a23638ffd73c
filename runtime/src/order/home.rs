//! Which shard may admit the tasks that use a buffer.
//!
//! Threads admit tasks at the same time, each under the lock of its own shard. Two tasks that conflict must not
//! be admitted at once, or neither would find the other in the buffer's history. These rules see to that.
//!
//! 1. A buffer has a *home* shard. A task that uses it is admitted in that shard or under the admission lock,
//!    which keeps all shards out.
//! 2. Another shard takes the buffer over at a moment when it holds the locks of both.
//! 3. A buffer that keeps being taken over only to be read, as weights are, becomes *shared* instead. Any
//!    shard then admits its readers, and a writer needs the admission lock. That write gives it a home again.

use std::sync::atomic::{AtomicU8, Ordering};

use gpulanes_device::{Access, Admit, ShardAdmission, ShardId};

/// No shard has this number.
const SHARED: u8 = u8::MAX;
/// A buffer becomes shared when it would be taken over this many times between two writes.
const MOVES_TO_SHARE: u8 = 4;

pub(super) struct Home {
    /// The number of the home shard, or [`SHARED`].
    shard: AtomicU8,
    /// How often the buffer has been taken over since it was last written. The home's lock guards this.
    moves: AtomicU8,
}

impl Home {
    #[inline]
    pub(super) fn new() -> Self {
        Self { shard: AtomicU8::new(ShardId::current().number()), moves: AtomicU8::new(0) }
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.shard.load(Ordering::Acquire) == SHARED
    }

    /// Returns whether a task with this access may be admitted here, for as long as the lock is held.
    #[inline]
    pub(super) fn claim(&self, access: Access, admission: &ShardAdmission<'_>) -> bool {
        loop {
            match self.shard.load(Ordering::Acquire) {
                SHARED => return access == Access::Read,
                home if home == admission.shard().number() => return true,
                home => {
                    let take_over = || self.take_over(home, access, admission.shard());
                    if admission.while_idle(ShardId::new(home), take_over).is_none() {
                        return false;
                    }
                }
            }
        }
    }

    /// The caller holds the locks of both shards (rule 2). A third may have been quicker.
    #[cold]
    fn take_over(&self, from: u8, access: Access, to: ShardId) {
        if self.shard.load(Ordering::Acquire) == from {
            let moves = self.moves.load(Ordering::Relaxed).saturating_add(1);
            let is_shared = access == Access::Read && moves >= MOVES_TO_SHARE;
            self.moves.store(moves, Ordering::Relaxed);
            self.shard.store(if is_shared { SHARED } else { to.number() }, Ordering::Release);
        }
    }

    /// Notes a write that is being admitted in `shard`, which either is the home or has the admission lock.
    #[inline]
    pub(super) fn note_write(&self, shard: ShardId) {
        self.moves.store(0, Ordering::Relaxed);
        self.shard.store(shard.number(), Ordering::Release);
    }
}
