//! Where a task gets its memory and its place in the order (rule 1).
#![allow(unsafe_code, reason = "declares the contract of committing a task")]

use gpulanes_pool::{Block, BlockId, Shortage};
use smallvec::SmallVec;

use super::board::Board;
use super::handle::Scheduler;
use super::keeper::Chore;
use super::ledger::{LedgerGuard, Remains};
use super::loss::DeviceLoss;
use super::remote::RemoteTask;
use super::task::{Blocks, Job, Predecessors, Priority, Task, TaskId, Tasks};
use super::trace::Ticket;
use crate::error::DeviceError;
use crate::sync::Arc;

/// With fewer tasks pending, every submit takes in the completions.
const MIN_PENDING_TO_LAG: usize = 4;
/// Otherwise they are taken in only once for this many submits. Other cores wrote them, and fetching a
/// batch takes hardly longer than fetching one.
const CATCH_UP_EVERY: usize = 16;

/// What a submitter has to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// Room in the queue.
    Queue,
    /// Pages, or blocks that tasks still hold.
    Memory,
    /// A plan, or an instance of a graph.
    Plan,
}

/// Why a task did not get its place.
#[derive(Debug)]
pub enum SubmitError {
    /// It has to wait. [`Scheduler::retry_until`] knows when to try again.
    WouldBlock(WaitReason),
    /// Its memory would fit but for cached copies. Evict those, and wait.
    NeedsEviction,
    /// Its memory cannot fit beside what is live.
    OutOfMemory {
        /// The bytes that the task needs.
        requested: usize,
        /// The bytes in use by tensors.
        live: usize,
        /// The pool's limit.
        limit: usize,
    },
    /// No plan could be made for it.
    PlanFailed(DeviceError),
    /// The device is lost.
    Lost(Arc<DeviceLoss>),
    /// The device has been shut down.
    Closed,
}

/// What a new task must wait for.
#[derive(Default)]
pub struct Edges {
    after: SmallVec<[TaskId; 4]>,
    sources: Tasks,
    remote: Vec<RemoteTask>,
    /// While tracing: sources that need no edge, since they have succeeded.
    finished: Option<Vec<TaskId>>,
}

impl Edges {
    /// The new task runs after `task`, whatever becomes of that.
    pub fn after(&mut self, task: TaskId) {
        self.after.push(task);
    }

    /// The new task reads what `task` writes, and is skipped if that fails.
    pub fn reads_from(&mut self, task: &Task) {
        if !task.succeeded() {
            self.after.push(task.id());
            self.sources.push(task.clone());
        } else if let Some(finished) = &mut self.finished {
            finished.push(task.id());
        }
    }
}

/// Ownership of a block. Dropping it never blocks, and tasks that use the block keep it.
pub struct Lease {
    device: Scheduler,
    block: Block,
    retired: bool,
    is_cached: bool,
}

impl Lease {
    /// The block's name.
    pub fn block(&self) -> BlockId {
        self.block.id
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.device.shared().base + self.block.offset
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.retired {
            let shared = self.device.shared();
            shared.dropped.push((self.block.id, self.is_cached));
            shared.board.retry.notify();
        }
    }
}

/// The admission lock, held. Drop no [`Lease`] and no op while it is: either can run a user's code.
/// Those of several devices are taken in the order of their indices.
pub struct Admission<'a> {
    device: &'a Scheduler,
    ledger: LedgerGuard<'a>,
    /// Dropped after the lock.
    remains: Remains,
}

impl<'a> Admission<'a> {
    pub(super) fn open(device: &'a Scheduler, sizes: &[usize]) -> Result<Self, SubmitError> {
        let shared = device.shared();
        let (mut ledger, mut remains) = (shared.lagging_ledger(), Remains::default());
        let is_streaming =
            (MIN_PENDING_TO_LAG..shared.config.queue_capacity).contains(&ledger.pending());
        // Lagging must never be why a task waits or the pool grows.
        let may_lag = is_streaming
            && ledger.submits_behind < CATCH_UP_EVERY
            && match *sizes {
                [] => true,
                [bytes] => ledger.pool.has_free(bytes),
                _ => false,
            };
        if !may_lag {
            ledger.catch_up(shared, &mut remains);
        }
        shared.check_open(&ledger)?;
        Ok(Self { device, ledger, remains })
    }

    pub(super) fn caught_up(mut self) -> Self {
        self.ledger.catch_up(self.device.shared(), &mut self.remains);
        self
    }

    /// Checks that the queue has room for a task, counting its reserve or not. That leaves room for
    /// [`Config::MAX_TRANSFERS`](super::Config::MAX_TRANSFERS) more.
    pub fn check_capacity(&self, priority: Priority, use_reserve: bool) -> Result<(), SubmitError> {
        let capacity = self.device.config().capacity(priority, use_reserve);
        (self.ledger.pending() < capacity)
            .then_some(())
            .ok_or(SubmitError::WouldBlock(WaitReason::Queue))
    }

    /// The new task runs after `other`, on whichever device that is. If it `reads` what that writes,
    /// it is skipped if that fails.
    pub fn add_edge(&self, edges: &mut Edges, other: &RemoteTask, reads: bool) {
        match (Arc::ptr_eq(&other.board, &self.device.shared().board), reads) {
            (true, true) => edges.reads_from(&other.task),
            (true, false) => edges.after(other.task.id()),
            (false, _) if other.task.succeeded() => {}
            (false, _) => {
                edges.remote.push(other.clone());
                edges.sources.extend(reads.then(|| other.task.clone()));
            }
        }
    }

    /// The edges of a new task, none as yet.
    pub fn edges(&self) -> Edges {
        Edges { finished: self.ledger.trace.as_ref().map(|_| Vec::new()), ..Edges::default() }
    }

    /// Whether `task` may still be running.
    pub fn is_pending(&self, task: TaskId) -> bool {
        self.ledger.entry(task).is_some()
    }

    /// A block for each of `sizes`, or none at all. They may still be in use by the tasks in
    /// `edges`, so the first task to touch them must be committed with these edges.
    pub fn allocate(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
    ) -> Result<SmallVec<[Lease; 2]>, SubmitError> {
        let blocks =
            self.ledger.allocate(sizes, &edges.after).map_err(|shortage| match shortage {
                Shortage::Remap(remap) => {
                    self.device.shared().assign(Chore::Remap(remap));
                    SubmitError::WouldBlock(WaitReason::Memory)
                }
                Shortage::Wait => SubmitError::WouldBlock(WaitReason::Memory),
                Shortage::Exhausted => {
                    let requested = sizes.iter().fold(0, |sum, bytes| bytes.saturating_add(sum));
                    let (stats, cached) = (self.ledger.pool.stats(), self.ledger.cached_bytes);
                    match cached > 0 && requested <= stats.limit - (stats.live - cached) {
                        true => SubmitError::NeedsEviction,
                        false => self.shortage(requested),
                    }
                }
            })?;
        let mut leases = SmallVec::new();
        blocks.iter().for_each(|&block| {
            leases.push(Lease {
                device: self.device.clone(),
                block,
                retired: false,
                is_cached: false,
            })
        });
        Ok(leases)
    }

    /// A block for a cache, if half of the limit stays free and no task has to finish first.
    pub(crate) fn allocate_spare(&mut self, bytes: usize) -> Result<Lease, SubmitError> {
        let stats = self.ledger.pool.stats();
        if bytes.saturating_add(stats.live + stats.retired) > stats.limit / 2 {
            return Err(self.shortage(bytes));
        }
        match self.allocate(&[bytes], &Edges::default()) {
            Err(SubmitError::WouldBlock(_)) if !self.ledger.pool.is_remapping() => {
                Err(self.shortage(bytes))
            }
            outcome => Ok(outcome?.remove(0)),
        }
    }

    /// The refusal of `requested` bytes.
    pub(crate) fn shortage(&self, requested: usize) -> SubmitError {
        let stats = self.ledger.pool.stats();
        SubmitError::OutOfMemory { requested, live: stats.live, limit: stats.limit }
    }

    /// Says that a block that was just allocated holds a cached copy, whose lease will be dropped
    /// when a submitter hears [`SubmitError::NeedsEviction`].
    pub fn count_as_cached(&mut self, lease: &mut Lease) {
        assert!(lease.device.is(self.device) && !lease.is_cached);
        self.ledger.cached_bytes += self.ledger.pool.len(lease.block.id);
        lease.is_cached = true;
    }

    /// Ends a lease at once. Were it dropped after the lock, another submitter could meanwhile count
    /// its block as live, and fail where it should wait.
    pub fn retire(&mut self, mut lease: Lease) {
        assert!(lease.device.is(self.device) && !lease.is_cached);
        self.ledger.pool.release(lease.block.id);
        lease.retired = true;
    }

    /// Gives the job its place, and holds `blocks` until it completes. [`Admission::check_capacity`] has passed.
    ///
    /// # Safety
    /// The operands are those that the op asks for, and each lies inside one of the blocks, whose leases
    /// are alive, or in memory that the op keeps alive. `edges` reach, directly or not, every pending
    /// task that writes what this one touches or touches what this one writes, and include those that its
    /// blocks were allocated with.
    pub unsafe fn commit(&mut self, job: Job, blocks: Blocks, mut edges: Edges) -> Committed<'a> {
        let shared = self.device.shared();
        let ledger = &mut **self.ledger;
        if shared.config.serial {
            edges.after.extend(ledger.latest);
        }
        let id = ledger.next_id();
        for &block in &blocks {
            let follows = |place| edges.after.iter().any(|task| task.place == place);
            ledger.pool.hold(block, id.place, follows);
        }

        let ticket = ledger.trace.as_ref().and_then(|log| {
            let after = edges.after.iter().chain(edges.finished.iter().flatten());
            Ticket::new(log, &ledger.pool, after.map(|task| task.place).collect(), job.waited)
        });
        let frontier = ledger.frontier(&edges.after);
        let is_urgent = job.priority == Priority::Urgent;
        let may_share_a_lane = |task: &Task| {
            task.0.kind == job.kind
                && (shared.config.lanes.reserved == 0 || task.is_urgent() == is_urgent)
        };
        let parent = (frontier.iter()).find(|entry| {
            !entry.has_heir && may_share_a_lane(&entry.task) && !shared.config.serial
        });
        let parent_id = parent.map(|entry| entry.id);
        let reaches_back = is_urgent || !edges.remote.is_empty();
        let predecessors = Predecessors {
            parent: parent.map(|entry| entry.task.clone()),
            waits: frontier.iter().map(|entry| entry.task.clone()).collect(),
            sources: edges.sources,
            remote: edges.remote,
        };
        let task = Task::new(id, job, predecessors, ticket);
        for predecessor in frontier.into_iter().map(|entry| &entry.task) {
            if Some(predecessor.id()) == parent_id {
                predecessor.add_heir(&task);
            } else {
                predecessor.add_follower(&shared.board, &task);
            }
        }
        ledger.add(task.clone(), parent_id, blocks);
        Committed { board: &shared.board, task: Some(task), reaches_back }
    }
}

/// A task that has its place, and may start once this is dropped. Until then no worker competes for
/// its cache lines, and dropping it outside the admission lock keeps a wake-up out of that lock.
pub struct Committed<'a> {
    board: &'a Arc<Board>,
    task: Option<Task>,
    /// It is urgent, or has predecessors on other devices.
    reaches_back: bool,
}

impl Committed<'_> {
    /// The task.
    pub fn task(&self) -> &Task {
        self.task.as_ref().expect("only dropping takes it")
    }

    /// The task, for edges from any device.
    pub fn remote(&self) -> RemoteTask {
        RemoteTask { board: self.board.clone(), task: self.task().clone() }
    }

    #[cold]
    fn reach_back(&self) {
        let this = self.remote();
        this.task.predecessors().1.iter().for_each(|earlier| this.follow(earlier));
        if this.task.is_urgent() {
            this.hasten_predecessors();
        }
    }
}

impl Drop for Committed<'_> {
    fn drop(&mut self) {
        if self.reaches_back {
            self.reach_back();
        }
        if let Some(task) = self.task.take() {
            self.board.release(task);
        }
    }
}
