//! The ownership of one block of the pool.

use gpulanes_pool::{Block, BlockId};

use super::handle::Scheduler;

/// Owns a block, and keeps its device open. Dropping it never blocks, and the block stays allocated
/// until the tasks that use it have completed.
pub struct Lease {
    pub(super) scheduler: Scheduler,
    pub(super) block: Block,
    /// Whether the block has already been released under the admission lock.
    pub(super) retired: bool,
    /// Whether the block holds a cached copy of a tensor.
    pub(super) is_cached: bool,
}

impl Lease {
    /// The block's id in the pool.
    pub fn block(&self) -> BlockId {
        self.block.id
    }

    /// The address of the block's first byte.
    pub fn address(&self) -> usize {
        self.scheduler.0.core.base + self.block.offset
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.retired {
            let core = &self.scheduler.0.core;
            core.admission.release_later(self.block.id, self.is_cached);
            core.wake_submitters();
        }
    }
}
