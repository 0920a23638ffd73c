//! Why a task was not admitted.

use super::failure::DeviceLoss;
use crate::error::DeviceError;
use crate::sync::Arc;

/// What a submitter has to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// A free slot in the queue.
    Queue,
    /// Pages that are being mapped, or blocks that tasks still hold.
    Memory,
    /// A plan, a kernel or an instance of a graph that is being made in the background.
    Plan,
}

/// Why a task was not admitted.
#[derive(Debug)]
pub enum SubmitError {
    /// The submitter has to wait. [`Scheduler::retry_until`](super::Scheduler::retry_until) knows
    /// when to try again.
    WouldBlock(WaitReason),
    /// The task's memory would fit if the cached copies of tensors were gone. The submitter should
    /// evict those and then wait.
    NeedsEviction,
    /// The task's memory cannot fit beside the live blocks.
    OutOfMemory {
        /// The bytes that the task needs.
        requested: usize,
        /// The bytes in use by tensors.
        live: usize,
        /// The pool's limit.
        limit: usize,
    },
    /// No plan could be made for the task.
    PlanFailed(DeviceError),
    /// The device belongs to the process that this one was forked from.
    Forked,
    /// The device is lost.
    Lost(Arc<DeviceLoss>),
    /// The device has been shut down.
    Closed,
}

impl SubmitError {
    /// The error for a task whose plan, kernel or graph could not be made.
    pub(crate) fn of_background_work(error: DeviceError) -> Self {
        match error {
            DeviceError::Closed => Self::Closed,
            _ => Self::PlanFailed(error),
        }
    }
}
