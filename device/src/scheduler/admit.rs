//! What a submitter does to give a task its memory, its edges and its sequence number, whichever lock it
//! holds (rules 1 and 14).
#![allow(unsafe_code, reason = "declares the contract of committing a task")]

use super::config::Priority;
use super::edges::Edges;
use super::error::SubmitError;
use super::handle::Scheduler;
use super::lease::{Lease, Leases};
use super::new_task::{Committed, NewTask};
use super::reservations::ReservationId;
use super::shard_id::ShardId;
use super::task::{RemoteTask, TaskId};
use super::waiters::Ticket;

/// Who asks for a slot or for memory.
#[derive(Clone, Copy)]
pub struct Requester {
    /// The priority of the task.
    pub priority: Priority,
    /// The submitter's place among the waiters of the device.
    pub ticket: Ticket,
    /// The reservation that new blocks count against.
    pub reservation: Option<ReservationId>,
}

impl Requester {
    /// A submitter that has not waited and has no reservation.
    pub fn new(priority: Priority) -> Self {
        Self { priority, ticket: Ticket::last(priority), reservation: None }
    }

    /// A submitter that goes ahead of all waiters, because it would not be told when they have left.
    pub fn first(priority: Priority) -> Self {
        Self { ticket: Ticket::FIRST, ..Self::new(priority) }
    }
}

/// A held lock under which a task can be admitted: the admission lock, or a shard's. No [`Lease`] and no op may
/// be dropped meanwhile, because either can run a user's code.
///
/// Under a shard's lock, a step fails whenever it would need the admission lock, and its error means no more
/// than that.
pub trait Admit {
    /// The scheduler whose lock this is.
    fn scheduler(&self) -> &Scheduler;

    /// The shard that new tasks go to.
    fn shard(&self) -> ShardId;

    /// Checks that the queue has a slot for a task, with or without its reserve.
    fn check_capacity(&self, requester: Requester, use_reserve: bool) -> Result<(), SubmitError>;

    /// Prepares empty `edges` for a new task of this device.
    fn start_edges(&self, _edges: &mut Edges) {}

    /// Makes the new task run after `task`, whether or not that succeeds.
    fn add_edge_after(&self, edges: &mut Edges, task: TaskId) -> Result<(), SubmitError>;

    /// Makes the new task run after `other`, which may be on any device. If the new task `reads`
    /// the output of `other`, it is skipped if `other` fails.
    fn add_edge(&self, edges: &mut Edges, other: &RemoteTask, reads: bool) {
        edges.add_remote(&self.scheduler().0.ready, other, reads);
    }

    /// Whether `task` may still be running.
    fn is_pending(&self, task: TaskId) -> bool;

    /// Allocates a block for each of `sizes`, or none at all. The tasks in `edges` may still be using the
    /// blocks, so the first task to touch them must be committed with these edges.
    fn allocate_after(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
        requester: Requester,
    ) -> Result<Leases, SubmitError>;

    /// Admits the `new` task, which this scheduler has made. Its fresh operands get the blocks of
    /// `leases`, in order, and the lease on its scratch memory ends. It holds all its blocks until it
    /// completes. [`Admit::check_capacity`] must have passed.
    ///
    /// # Safety
    /// The operands are those that the op asks for, and each lies inside one of the blocks, whose leases
    /// are alive, or in memory that the op keeps alive. `edges` reach, directly or not, every pending
    /// task that writes what this one touches or touches what this one writes, and include those that its
    /// blocks were allocated with. No such task is being admitted under another lock.
    unsafe fn commit<'t>(
        &mut self,
        new: &mut NewTask<'t>,
        edges: &mut Edges,
        leases: &mut [Lease],
    ) -> Committed<'t>;
}
