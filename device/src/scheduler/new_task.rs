//! A task on its way in: it is built outside any lock, committed under one, and released after it.

use super::edges::Edges;
use super::handle::Scheduler;
use super::job::Job;
use super::lease::Lease;
use super::ready::Queued;
use super::shard::Shard;
use super::task::{Holds, ReadyTasks, RemoteTask, Task};
use super::trace::{TraceContext, WaitTimes};
use crate::sync::Arc;
use crate::tensor::Access;

/// A task that has not been admitted, and whose new operands have no memory yet.
pub struct NewTask<'a> {
    scheduler: &'a Scheduler,
    /// This is the task's only handle, until committing takes it.
    task: Option<Task>,
    holds: Holds,
    pub(super) waited: WaitTimes,
}

impl Scheduler {
    /// Builds the task for `job`. `holds` are on the blocks of its operands that have memory, whose leases
    /// must outlive the result.
    #[inline]
    pub fn new_task(&self, job: Job, holds: Holds) -> NewTask<'_> {
        let (waited, shares_launches) = (job.waited, self.config().shares_launches);
        NewTask { scheduler: self, task: Some(Task::new(job, shares_launches)), holds, waited }
    }
}

impl<'a> NewTask<'a> {
    /// Adds the task to `shard`, which must be one of `scheduler`'s. Its fresh operands get the blocks of
    /// `leases`. Returns the task, and the lease on its scratch memory for the caller to end.
    #[inline]
    pub(super) fn commit<'l>(
        &mut self,
        scheduler: &Scheduler,
        shard: &mut Shard,
        edges: &mut Edges,
        leases: &'l mut [Lease],
        trace: Option<Box<TraceContext>>,
    ) -> (Committed<'a>, Option<&'l mut Lease>) {
        assert!(scheduler.is(self.scheduler));
        let (ready, mut task) = (&self.scheduler.0.ready, self.task.take().expect("it is new"));
        let id = shard.next_id(scheduler.0.core.admission.take_sequence());
        let (node, mut scratch) = (task.node_mut(), None);
        let fresh = node.operands.iter_mut().rev().filter(|operand| operand.fresh);
        for (lease, operand) in leases.iter_mut().rev().zip(fresh) {
            operand.view.address = lease.address();
            self.holds.push(lease.hold());
            if operand.access == Access::Scratch {
                scratch = Some(lease);
            }
        }
        self.holds.iter().for_each(|hold| hold.assign(id.sequence, |last| edges.follows(last)));
        (node.id, node.chain, node.trace) = (id, id.sequence, trace);

        let needs_predecessors = task.is_urgent() || edges.has_remote();
        let has_parent = edges.link(&mut task, scheduler.config(), ready);
        shard.add(task.clone(), std::mem::take(&mut self.holds));
        (Committed { ready, task: Some(task), needs_predecessors, has_parent }, scratch)
    }
}

/// A task that is admitted and may start once this is dropped. Until then no worker competes for
/// the task's cache lines. Drop it after the admission, so that no worker is woken under a lock.
pub struct Committed<'a> {
    ready: &'a Arc<ReadyTasks>,
    task: Option<Task>,
    /// Whether the task is urgent or has predecessors on other devices. In both cases its
    /// predecessors are visited before it is released.
    needs_predecessors: bool,
    has_parent: bool,
}

impl Committed<'_> {
    /// The task.
    #[inline]
    pub fn task(&self) -> &Task {
        self.task.as_ref().expect("only dropping takes it")
    }

    /// The task, wrapped so that a task on any device can wait for it.
    pub fn remote(&self) -> RemoteTask {
        RemoteTask { ready: self.ready.clone(), task: self.task().clone() }
    }

    #[cold]
    fn visit_predecessors(&self) {
        let this = self.remote();
        this.task.predecessors().1.iter().for_each(|earlier| this.wait_for(earlier));
        if this.task.is_urgent() {
            this.propagate_urgency();
        }
    }
}

impl Drop for Committed<'_> {
    fn drop(&mut self) {
        if self.needs_predecessors {
            self.visit_predecessors();
        }
        match self.task.take() {
            Some(task) if self.has_parent => task.release(self.ready),
            Some(task) if task.unblock() => self.ready.enqueue(task),
            _ => {}
        }
    }
}
