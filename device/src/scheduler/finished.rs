//! The queue on which workers hand complete tasks back, so that they never take the admission lock.

use crate::backend::Op;
use crate::sync::Arc;
use crate::sync::handshake::ArrayQueue;

/// A complete task's op, if dropping it has no side effects and is therefore left to a submitter.
/// See [`Op::allows_deferred_drop`].
pub(super) type InertOp = Option<Arc<dyn Op>>;

/// Each item is a complete task's slot in the admission state, with its op. The task's memory is
/// freed when the holder of the admission lock takes the item.
pub(super) struct FinishedQueue(ArrayQueue<(usize, InertOp)>);

impl FinishedQueue {
    /// A queue for a device on which at most `max_tasks` tasks are pending.
    pub(super) fn new(max_tasks: usize) -> Self {
        Self(ArrayQueue::new(max_tasks))
    }

    pub(super) fn push(&self, slot: usize, op: InertOp) {
        let pushed = self.0.push((slot, op)).is_ok();
        assert!(pushed, "the queue has a slot for every task that is admitted");
    }

    pub(super) fn pop(&self) -> Option<(usize, InertOp)> {
        if self.0.is_empty() { None } else { self.0.pop() }
    }
}
