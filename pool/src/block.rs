//! The handles on a block: one for its owner, and one for each task that uses it (rules 1 and 2).
//!
//! The handles share a reference count, so a task takes and ends its hold without the pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// The value of [`Shared::last_holder`] before any task holds the block.
const NO_HOLDER: u64 = u64::MAX;
/// The value of [`Shared::last_holder`] once two holders may run at the same time. It stays until the
/// block gets another owner.
const CONCURRENT: u64 = u64::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArenaKind {
    Small,
    Large,
}

/// Names a block's segment in the pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockId {
    pub(crate) size: ArenaKind,
    pub(crate) key: u32,
}

#[derive(Debug)]
struct Shared {
    id: BlockId,
    offset: usize,
    len: usize,
    /// The number of a holder that runs after all the others, or one of the two constants.
    last_holder: AtomicU64,
}

/// A block without handles, which is yet to be freed.
pub(crate) struct Unheld {
    pub(crate) id: BlockId,
    pub(crate) was_held: bool,
}

impl Shared {
    /// Drops one handle, and returns the block if that was its last.
    fn end(self: Arc<Self>) -> Option<Unheld> {
        let Self { id, last_holder, .. } = Arc::into_inner(self)?;
        Some(Unheld { id, was_held: last_holder.into_inner() != NO_HOLDER })
    }

    /// Whether a task that runs after the tasks that `follows` names also runs after every holder.
    fn is_held_only_before(&self, follows: impl FnOnce(u64) -> bool) -> bool {
        let last = self.last_holder.load(Ordering::Acquire);
        last < CONCURRENT && follows(last)
    }
}

/// Owns an allocation. It must go back to [`Pool::release`](crate::Pool::release) or to a
/// [`BlockCache`](crate::BlockCache) of the same pool.
#[derive(Debug)]
pub struct Block(Arc<Shared>);

impl Block {
    pub(crate) fn new(id: BlockId, offset: usize, len: usize) -> Self {
        Self(Arc::new(Shared { id, offset, len, last_holder: AtomicU64::new(NO_HOLDER) }))
    }

    /// Where the block starts in the address range.
    #[inline]
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// The rounded length of the block.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len
    }

    /// Keeps the block from being freed until the hold is ended.
    #[inline]
    pub fn hold(&self) -> Hold {
        Hold(self.0.clone())
    }

    pub(crate) fn id(&self) -> BlockId {
        self.0.id
    }

    pub(crate) fn end(self) -> Option<Unheld> {
        self.0.end()
    }

    /// Prepares the block for another owner, if no task holds it.
    #[inline]
    pub(crate) fn reset(&mut self) -> bool {
        Arc::get_mut(&mut self.0).map(|shared| *shared.last_holder.get_mut() = NO_HOLDER).is_some()
    }

    #[inline]
    pub(crate) fn is_held_only_before(&self, follows: impl FnOnce(u64) -> bool) -> bool {
        self.0.is_held_only_before(follows)
    }
}

/// Keeps a block from being freed. It may simply be dropped while the block has its owner. Otherwise it must
/// go to [`Pool::end_hold`](crate::Pool::end_hold) or [`BlockCache::end_hold`](crate::BlockCache::end_hold).
#[derive(Debug)]
pub struct Hold(Arc<Shared>);

impl Hold {
    /// Says that the task with the number `holder` has this hold. `follows` says whether that task runs after
    /// the task that it is given. The block must still have its owner.
    #[inline]
    pub fn assign(&self, holder: u64, follows: impl Fn(u64) -> bool) {
        // Another holder takes its handle before it changes the value, so either this sees that handle or
        // the exchange fails.
        let is_alone = || {
            let handles = Arc::strong_count(&self.0);
            fence(Ordering::Acquire);
            handles == 2
        };
        let update = |last| match last {
            CONCURRENT => None,
            _ if last == NO_HOLDER || last == holder || follows(last) || is_alone() => Some(holder),
            _ => Some(CONCURRENT),
        };
        _ = self.0.last_holder.fetch_update(Ordering::AcqRel, Ordering::Acquire, update);
    }

    pub(crate) fn id(&self) -> BlockId {
        self.0.id
    }

    #[inline]
    pub(crate) fn end(self) -> Option<Unheld> {
        self.0.end()
    }

    /// An owner's handle on the block, if it has `len` bytes and `holder` runs after all its other holders.
    pub(crate) fn reuse(&self, len: usize, holder: u64) -> Option<Block> {
        let fits = self.0.len == len && self.0.is_held_only_before(|last| last == holder);
        fits.then(|| Block(self.0.clone()))
    }
}
