//! The ownership of one block of the pool, or of one reservation.

use gpulanes_pool::{Block, Hold};
use smallvec::SmallVec;

use super::handle::Scheduler;
use super::reservations::ReservationId;
use super::shard_id::ShardId;
use super::state::Account;

/// Owns a block, and keeps its device open. Dropping it never blocks, and the block stays allocated
/// until the tasks that use it have completed.
pub struct Lease {
    pub(super) scheduler: Scheduler,
    /// There is none once the lease has been ended under a lock.
    block: Option<Block>,
    pub(super) account: Account,
    /// The block goes back to the shard that allocated it, which is likely to need another of its length.
    shard: ShardId,
}

/// The leases on one task's new blocks.
pub type Leases = SmallVec<[Lease; 2]>;

impl Lease {
    #[inline]
    pub(super) fn new(
        scheduler: &Scheduler,
        block: Block,
        account: Account,
        shard: ShardId,
    ) -> Self {
        Self { scheduler: scheduler.clone(), block: Some(block), account, shard }
    }

    /// A hold on the block, for a task that uses it.
    #[inline]
    pub fn hold(&self) -> Hold {
        self.block().hold()
    }

    /// The address of the block's first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.scheduler.0.core.base + self.block().offset()
    }

    #[inline]
    pub(super) fn block(&self) -> &Block {
        self.block.as_ref().expect("the lease has not ended")
    }

    /// Ends the lease, and leaves it to the caller to release the block.
    pub(super) fn take_block(&mut self) -> Block {
        self.block.take().expect("the lease has not ended")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            let core = &self.scheduler.0.core;
            core.admission.release_later(block, self.account, self.shard);
            core.wake_submitters();
        }
    }
}

/// Owns a reservation. Dropping it never blocks.
pub struct Reserved {
    pub(super) scheduler: Scheduler,
    pub(super) id: ReservationId,
}

impl Reserved {
    /// The name by which requests refer to the reservation.
    pub fn id(&self) -> ReservationId {
        self.id
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        let core = &self.scheduler.0.core;
        core.admission.close_later(self.id);
        core.wake_submitters();
    }
}
