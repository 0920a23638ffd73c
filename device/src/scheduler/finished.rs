//! The queues on which workers hand complete tasks back, so that they never take a submitter's lock.

use super::shard_id::{SHARDS, ShardId};
use crate::backend::Op;
use crate::sync::Arc;
use crate::sync::handshake::SegQueue;

/// A complete task's op, if dropping it has no side effects and is therefore left to a submitter.
/// See [`Op::allows_deferred_drop`].
pub(super) type InertOp = Option<Arc<dyn Op>>;

/// There is a queue for each shard. An item is a complete task's slot in that shard, with its op. The task's
/// memory is freed once the shard's holder has taken the item.
pub(super) struct FinishedQueues([SegQueue<(u32, InertOp)>; SHARDS]);

impl FinishedQueues {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| SegQueue::new()))
    }

    pub(super) fn push(&self, shard: ShardId, slot: u32, op: InertOp) {
        self.0[shard.index()].push((slot, op));
    }

    #[inline]
    pub(super) fn pop(&self, shard: ShardId) -> Option<(u32, InertOp)> {
        self.0[shard.index()].pop()
    }
}
