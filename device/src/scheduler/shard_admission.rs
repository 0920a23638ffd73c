//! Admission under the lock of one shard, where submitters on different threads do not meet (rule 14).
#![allow(unsafe_code, reason = "implements a trait's unsafe method")]

use super::admit::{Admit, Requester};
use super::edges::Edges;
use super::error::{SubmitError, WaitReason};
use super::handle::Scheduler;
use super::lease::{Lease, Leases};
use super::lock::{AdmissionLock, ShardGuard};
use super::new_task::{Committed, NewTask};
use super::shard::{Garbage, Shard};
use super::shard_id::ShardId;
use super::state::{Account, AdmissionState};
use super::task::{Task, TaskId};
use crate::cuda;

/// With fewer tasks than this pending in a shard, every submit removes the complete ones.
const MIN_PENDING_TO_LAG: usize = 4;
/// With more tasks pending, only one submit in this many removes them. Workers wrote their queue, and
/// fetching many items takes hardly longer than fetching one.
const CATCH_UP_EVERY: usize = 16;

const NEEDS_ADMISSION_LOCK: SubmitError = SubmitError::WouldBlock(WaitReason::Queue);

/// Holds the lock of the calling thread's shard.
pub struct ShardAdmission<'a> {
    scheduler: &'a Scheduler,
    shard: ShardGuard<'a>,
    /// Whether a step has failed only because the shard's cache lacks a block.
    needs_refill: bool,
}

impl Scheduler {
    /// Calls `admit` under the lock of the calling thread's shard, up to twice, to admit one task that needs
    /// new blocks of these `sizes`. It returns whether it has admitted the task. If it never has, the caller
    /// must use [`Scheduler::admission`].
    ///
    /// The caller should drop `garbage` once it has nothing else to do.
    #[inline]
    pub fn admit_in_shard(
        &self,
        sizes: &[usize],
        garbage: &mut Garbage,
        mut admit: impl FnMut(&mut ShardAdmission<'_>) -> bool,
    ) {
        if self.is_gpu() {
            cuda::install_exit_guard();
        }
        let (lock, status, id) = (&self.0.core.admission, &self.0.core.status, ShardId::current());
        if status.waiters.any() || status.lost().is_some() || self.config().serial {
            return;
        }
        let may_lend = |state: &AdmissionState| {
            !state.closed
                && state.trace.is_none()
                && state.reservations.is_empty()
                && !status.waiters.any()
        };
        let lent = lock.lock_shard(id).filter(|shard| !shard.blocks.is_full());
        let mut next = lent.or_else(|| lock.lend(id, &[], may_lend));
        for may_refill in [true, false] {
            let Some(mut shard) = next.take() else { return };
            lock.collect_blocks(&mut shard);
            if shard.pending() < MIN_PENDING_TO_LAG || shard.submits_behind >= CATCH_UP_EVERY {
                lock.remove_finished(&mut shard);
            }
            let mut admission = ShardAdmission { scheduler: self, shard, needs_refill: false };
            if admit(&mut admission) {
                return admission.shard.take_garbage(garbage);
            }
            if may_refill && admission.needs_refill {
                drop(admission);
                next = lock.lend(id, sizes, may_lend);
            }
        }
    }
}

impl ShardAdmission<'_> {
    /// Calls `body` at a moment when no task is being admitted in the `other` shard. Returns `None` if there
    /// is no such moment soon.
    pub fn while_idle<T>(&self, other: ShardId, body: impl FnOnce() -> T) -> Option<T> {
        self.lock().while_idle(other, body)
    }

    fn lock(&self) -> &AdmissionLock {
        &self.scheduler.0.core.admission
    }

    /// Calls `body` with the task `id` if that is pending. Returns `None` if its shard is out of reach.
    #[inline]
    fn find<T>(&self, id: TaskId, body: impl FnOnce(Option<&Task>) -> T) -> Option<T> {
        let find_in = |shard: &Shard| body(shard.entry(id).map(|entry| &entry.task));
        match id.shard == self.shard.id {
            true => Some(find_in(&self.shard)),
            false => self.lock().inspect(id.shard, find_in),
        }
    }
}

impl Admit for ShardAdmission<'_> {
    #[inline]
    fn scheduler(&self) -> &Scheduler {
        self.scheduler
    }

    #[inline]
    fn shard(&self) -> ShardId {
        self.shard.id
    }

    #[inline]
    fn check_capacity(&self, requester: Requester, use_reserve: bool) -> Result<(), SubmitError> {
        let capacity = self.scheduler.config().capacity(requester.priority, use_reserve);
        if self.lock().has_slot_for_each_shard(capacity) {
            Ok(())
        } else {
            Err(NEEDS_ADMISSION_LOCK)
        }
    }

    #[inline]
    fn add_edge_after(&self, edges: &mut Edges, task: TaskId) -> Result<(), SubmitError> {
        self.find(task, |pending| edges.after_id(task, pending)).ok_or(NEEDS_ADMISSION_LOCK)
    }

    #[inline]
    fn is_pending(&self, task: TaskId) -> bool {
        self.find(task, |pending| pending.is_some()).unwrap_or(true)
    }

    /// A shard is lent only while there is no reservation, so the requester's has ended if it has one.
    #[inline]
    fn allocate_after(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
        _: Requester,
    ) -> Result<Leases, SubmitError> {
        let (scheduler, shard) = (self.scheduler, &mut *self.shard);
        let follows = |task| edges.follows(task);
        let Some(blocks) = shard.blocks.allocate_all(sizes, follows).or_else(|| {
            scheduler.0.core.admission.remove_finished(shard);
            shard.blocks.allocate_all(sizes, follows)
        }) else {
            self.needs_refill = true;
            return Err(NEEDS_ADMISSION_LOCK);
        };
        let mut leases = Leases::new();
        for block in blocks {
            leases.push(Lease::new(scheduler, block, Account::Plain, shard.id));
        }
        Ok(leases)
    }

    #[inline]
    unsafe fn commit<'t>(
        &mut self,
        new: &mut NewTask<'t>,
        edges: &mut Edges,
        leases: &mut [Lease],
    ) -> Committed<'t> {
        let (committed, scratch) = new.commit(self.scheduler, &mut self.shard, edges, leases, None);
        scratch.into_iter().for_each(|lease| self.shard.blocks.release(lease.take_block()));
        committed
    }
}
