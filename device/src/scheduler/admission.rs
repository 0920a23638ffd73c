//! Admission under the admission lock, where a submitter sees the whole device (rule 1).
#![allow(unsafe_code, reason = "implements a trait's unsafe method")]

use super::admit::{Admit, Requester};
use super::allocation::Admission;
use super::edges::Edges;
use super::error::{Need, SubmitError};
use super::handle::Scheduler;
use super::lease::{Lease, Leases};
use super::new_task::{Committed, NewTask};
use super::shard_id::ShardId;
use super::task::TaskId;
use super::trace::TraceContext;
use crate::cuda;

impl Scheduler {
    /// Takes the admission lock.
    pub fn admission(&self) -> Result<Admission<'_>, SubmitError> {
        if self.is_gpu() {
            cuda::install_exit_guard();
        }
        let (mut state, shard) = (self.0.core.admission.lock(), ShardId::current());
        if state.closed {
            return Err(SubmitError::Closed);
        }
        self.check_alive()?;
        // Only the shards that exist collect the blocks of their dropped leases.
        state.shard(shard);
        Ok(Admission { scheduler: self, state, shard })
    }
}

impl Admit for Admission<'_> {
    fn scheduler(&self) -> &Scheduler {
        self.scheduler
    }

    fn shard(&self) -> ShardId {
        self.shard
    }

    /// If the queue has a slot, it also has slots for [`Config::MAX_TRANSFERS`](super::Config::MAX_TRANSFERS)
    /// transfers.
    fn check_capacity(&self, requester: Requester, use_reserve: bool) -> Result<(), SubmitError> {
        let capacity = self.scheduler.config().capacity(requester.priority, use_reserve);
        let (free, waiters) = (capacity.saturating_sub(self.state.pending()), self.waiters());
        (free > 0 && (!waiters.any() || waiters.leave_a_slot(requester.ticket, capacity, free)))
            .then_some(())
            .ok_or(SubmitError::Lacks(Need::Slot { capacity }))
    }

    fn start_edges(&self, edges: &mut Edges) {
        if self.state.trace.is_some() {
            edges.finished = Some(Vec::new());
        }
    }

    fn add_edge_after(&self, edges: &mut Edges, task: TaskId) -> Result<(), SubmitError> {
        edges.after_id(task, self.state.shards.entry(task).map(|entry| &entry.task));
        Ok(())
    }

    #[inline]
    fn is_pending(&self, task: TaskId) -> bool {
        self.state.shards.entry(task).is_some()
    }

    fn allocate_after(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
        requester: Requester,
    ) -> Result<Leases, SubmitError> {
        self.allocate_in_turn(sizes, edges, requester)
    }

    unsafe fn commit<'t>(
        &mut self,
        new: &mut NewTask<'t>,
        edges: &mut Edges,
        leases: &mut [Lease],
    ) -> Committed<'t> {
        let state = &mut **self.state;
        if let Some(latest) = state.latest.filter(|_| self.scheduler.config().serial) {
            edges.after_id(latest, state.shards.entry(latest).map(|entry| &entry.task));
        }
        let trace = state.trace.as_ref().and_then(|log| {
            let after = edges.after.iter().chain(edges.finished.iter().flatten());
            TraceContext::new(log, &state.pool, after.map(|it| it.sequence).collect(), new.waited)
        });
        let (committed, scratch) =
            new.commit(self.scheduler, state.shard(self.shard), edges, leases, trace);
        state.latest = Some(committed.task().id());
        // If this lease were dropped after the lock is released, another submitter could meanwhile count its
        // block as live, and fail where it should wait.
        scratch.into_iter().for_each(|lease| state.release(lease.take_block(), lease.account));
        committed
    }
}
