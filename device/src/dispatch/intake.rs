//! Where a task gets its memory and its place in the order (rule 1).
#![allow(unsafe_code, reason = "declares the contract of committing a task")]

use std::cmp::Reverse;

use gpulanes_pool::{Block, BlockId, Pool, Shortage};
use slab::Slab;
use smallvec::SmallVec;

use super::board::Board;
use super::device::{Device, Shared};
use super::failure::Group;
use super::keeper::Chore;
use super::loss::Loss;
use super::prefetch::prefetch;
use super::remote::RemoteTask;
use super::task::{Job, Predecessors, Priority, Task, TaskId, Tasks};
use super::trace::{SharedLog, Ticket};
use crate::error::DeviceError;
use crate::sync::{Arc, MutexGuard};

/// A new task looks among the blocks of this many of its predecessors for one to inherit.
const BEQUEATHERS: usize = 4;
/// With this many tasks pending, completions are taken in only once for as many submits. Other cores
/// wrote them, and fetching a batch takes hardly longer than fetching one.
const CATCH_UP_EVERY: usize = 16;

/// What a submitter has to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Room in the queue.
    Queue,
    /// Pages, or blocks that tasks still hold.
    Memory,
    /// A plan, or an instance of a graph.
    Plan,
}

/// Why a task did not get its place.
#[derive(Debug)]
pub enum Refusal {
    /// It has to wait. [`Device::until`] knows when to try again.
    NotYet(Want),
    /// Its memory would fit but for cached copies. Evict those, and wait.
    Crowded,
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
    Unplannable(DeviceError),
    /// The device is lost.
    Lost(Arc<Loss>),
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
    device: Device,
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
            shared.board.room.raise();
        }
    }
}

struct Entry {
    task: Task,
    /// The place of the first task of its chain.
    chain: u64,
    has_heir: bool,
}

/// Everything under the intake lock.
pub(super) struct Ledger {
    pub(super) pool: Pool,
    /// The tasks not yet known to be complete.
    tasks: Slab<Entry>,
    /// The slots that [`Ledger::catch_up`] is about to empty.
    finished: Vec<usize>,
    /// How many tasks have been committed since.
    submits_behind: usize,
    latest: Option<TaskId>,
    /// The live bytes that are in cached copies.
    cached_bytes: usize,
    pub(super) closed: bool,
    pub(super) trace: Option<SharedLog>,
}

impl Ledger {
    pub(super) fn new(pool: Pool) -> Self {
        Self {
            pool,
            tasks: Slab::new(),
            finished: Vec::new(),
            submits_behind: 0,
            latest: None,
            cached_bytes: 0,
            closed: false,
            trace: None,
        }
    }

    /// Takes in the leases that were dropped since the lock was last held.
    pub(super) fn release_dropped(&mut self, shared: &Shared) {
        while let Some((block, was_cached)) = shared.dropped.pop() {
            if was_cached {
                self.cached_bytes -= self.pool.len(block);
            }
            self.pool.release(block);
        }
    }

    /// Takes in the tasks that have completed.
    pub(super) fn catch_up(&mut self, shared: &Shared) {
        self.submits_behind = 0;
        while let Some((slot, _op)) = shared.board.take_finished() {
            prefetch(&*self.tasks[slot].task.0);
            self.finished.push(slot);
        }
        // Their lines come back now, rather than when the next task is written to them.
        for &slot in &self.finished {
            prefetch(&self.tasks[slot].task.0.operands[..]);
        }
        for slot in self.finished.drain(..) {
            self.tasks.remove(slot).task.0.blocks.iter().for_each(|&block| self.pool.let_go(block));
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.tasks.len()
    }

    /// The place that the next task will take.
    pub(super) fn next_place(&self) -> u64 {
        self.latest.map_or(0, |task| task.place + 1)
    }

    pub(super) fn pending_in(&self, group: &Group) -> Vec<Task> {
        let tasks = self.tasks.iter().map(|(_, entry)| &entry.task);
        (tasks.filter(|task| task.0.group.is_within(group)).cloned()).collect()
    }

    fn entry(&self, id: TaskId) -> Option<&Entry> {
        self.tasks.get(id.slot).filter(|entry| entry.task.id() == id)
    }

    fn allocate(
        &mut self,
        sizes: &[usize],
        edges: &Edges,
    ) -> Result<SmallVec<[Block; 2]>, Shortage> {
        self.pool.allocate_all(sizes, |pool, bytes| {
            edges.after.iter().take(BEQUEATHERS).find_map(|&id| {
                let task = &self.tasks.get(id.slot)?.task;
                let mut blocks = (task.id() == id).then(|| task.0.blocks.iter())?;
                blocks.find_map(|&block| pool.inherit(block, bytes, id.place))
            })
        })
    }

    /// Of several predecessors in one chain, the latest stands for all. Latest first.
    fn frontier(&self, after: &[TaskId]) -> SmallVec<[&Entry; 4]> {
        let mut entries = SmallVec::<[_; 4]>::new();
        after.iter().filter_map(|&id| self.entry(id)).for_each(|entry| entries.push(entry));
        if entries.len() > 1 {
            entries.sort_unstable_by_key(|entry| (entry.chain, Reverse(entry.task.id())));
            entries.dedup_by_key(|entry| entry.chain);
            entries.sort_unstable_by_key(|entry| Reverse(entry.task.id()));
        }
        entries
    }
}

/// The intake lock, held. Drop no [`Lease`] and no op while it is: either can run a user's code.
/// Those of several devices are taken in the order of their indices.
pub struct Intake<'a> {
    device: &'a Device,
    ledger: MutexGuard<'a, Ledger>,
}

impl<'a> Intake<'a> {
    pub(super) fn open(device: &'a Device, sizes: &[usize]) -> Result<Self, Refusal> {
        let shared = device.shared();
        let mut ledger = shared.lagging_ledger();
        let is_streaming =
            (CATCH_UP_EVERY..shared.config.queue_capacity).contains(&ledger.pending());
        // Lagging must never be why a task waits or the pool grows.
        let may_lag = is_streaming
            && ledger.submits_behind < CATCH_UP_EVERY
            && match *sizes {
                [] => true,
                [bytes] => ledger.pool.has_free(bytes),
                _ => false,
            };
        if !may_lag {
            ledger.catch_up(shared);
        }
        shared.check_open(&ledger)?;
        Ok(Self { device, ledger })
    }

    pub(super) fn caught_up(mut self) -> Self {
        self.ledger.catch_up(self.device.shared());
        self
    }

    /// Checks that the queue has room for a task, counting its reserve or not. That leaves room for
    /// [`Config::MOST_TRANSFERS`](super::Config::MOST_TRANSFERS) more.
    pub fn check_room(&self, priority: Priority, use_reserve: bool) -> Result<(), Refusal> {
        let room = self.device.config().room(priority, use_reserve);
        (self.ledger.pending() < room).then_some(()).ok_or(Refusal::NotYet(Want::Queue))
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
    ) -> Result<SmallVec<[Lease; 2]>, Refusal> {
        let blocks = self.ledger.allocate(sizes, edges).map_err(|shortage| match shortage {
            Shortage::Remap(remap) => {
                self.device.shared().assign(Chore::Remap(remap));
                Refusal::NotYet(Want::Memory)
            }
            Shortage::Wait => Refusal::NotYet(Want::Memory),
            Shortage::Exhausted => {
                let requested = sizes.iter().fold(0, |sum, bytes| bytes.saturating_add(sum));
                let (stats, cached) = (self.ledger.pool.stats(), self.ledger.cached_bytes);
                match cached > 0 && requested <= stats.limit - (stats.live - cached) {
                    true => Refusal::Crowded,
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
    pub(crate) fn allocate_spare(&mut self, bytes: usize) -> Result<Lease, Refusal> {
        let stats = self.ledger.pool.stats();
        if bytes.saturating_add(stats.live + stats.retired) > stats.limit / 2 {
            return Err(self.shortage(bytes));
        }
        match self.allocate(&[bytes], &Edges::default()) {
            Err(Refusal::NotYet(_)) if !self.ledger.pool.is_remapping() => {
                Err(self.shortage(bytes))
            }
            outcome => Ok(outcome?.remove(0)),
        }
    }

    /// The refusal of `requested` bytes.
    pub(crate) fn shortage(&self, requested: usize) -> Refusal {
        let stats = self.ledger.pool.stats();
        Refusal::OutOfMemory { requested, live: stats.live, limit: stats.limit }
    }

    /// Says that a block that was just allocated holds a cached copy, whose lease will be dropped
    /// when a submitter hears [`Refusal::Crowded`].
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

    /// Gives the job its place. [`Intake::check_room`] has passed.
    ///
    /// # Safety
    /// The operands are those that the op asks for, and each lies inside one of its blocks, whose leases
    /// are alive, or in memory that the op keeps alive. `edges` reach, directly or not, every pending
    /// task that writes what this one touches or touches what this one writes, and include those that its
    /// blocks were allocated with.
    pub unsafe fn commit(&mut self, job: Job, mut edges: Edges) -> Committed<'a> {
        let shared = self.device.shared();
        let ledger = &mut *self.ledger;
        if shared.config.serial {
            edges.after.extend(ledger.latest);
        }
        let id = TaskId { place: ledger.next_place(), slot: ledger.tasks.vacant_key() };
        for &block in &job.blocks {
            let follows = |place| edges.after.iter().any(|task| task.place == place);
            ledger.pool.hold(block, id.place, follows);
        }

        let ticket = ledger.trace.as_ref().and_then(|log| {
            let after = edges.after.iter().chain(edges.finished.iter().flatten());
            Ticket::new(log, &ledger.pool, after.map(|task| task.place).collect(), job.stalls)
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
        let chain = parent.map_or(id.place, |entry| entry.chain);
        let parent_id = parent.map(|entry| entry.task.id());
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
        if let Some(parent) = parent_id {
            ledger.tasks[parent.slot].has_heir = true;
        }
        ledger.latest = Some(id);
        ledger.submits_behind += 1;
        ledger.tasks.insert(Entry { task: task.clone(), chain, has_heir: false });
        Committed { board: &shared.board, task: Some(task), reaches_back }
    }
}

/// A task that has its place, and may start once this is dropped. Until then no worker competes for
/// its cache lines, and dropping it outside the intake lock keeps a wake-up out of that lock.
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
