//! What the admission lock guards: the pool, and the tasks not yet known to be complete.
//!
//! Several submitters go no faster than one of them holds this lock, and most of that time goes to
//! fetching cache lines from the one before. So the ledger keeps its own copy of what it needs to know
//! of a task, and a submitter frees complete tasks only once it has let go of the lock.

use std::cmp::Reverse;

use gpulanes_pool::{Block, Pool, Shortage};
use slab::Slab;
use smallvec::SmallVec;

use super::board::InertOp;
use super::cache_lines::prefetch;
use super::failure::Group;
use super::handle::Shared;
use super::task::{Blocks, Task, TaskId};
use super::trace::SharedLog;
use crate::sync::{CachePadded, MutexGuard};

/// A new task looks among the blocks of this many of its predecessors for one to inherit.
const BEQUEATHERS: usize = 4;

/// The padding keeps those who wait for the lock off the lines that its holder writes.
pub(super) type LedgerGuard<'a> = MutexGuard<'a, CachePadded<Ledger>>;

pub(super) struct Entry {
    pub(super) task: Task,
    pub(super) id: TaskId,
    /// The place of the first task of its chain.
    chain: u64,
    pub(super) has_heir: bool,
    /// It holds these until it completes.
    blocks: Blocks,
}

/// Complete tasks and their inert ops, which only remain to be freed.
#[derive(Default)]
pub(super) struct Remains(SmallVec<[(Task, InertOp); 1]>);

impl Drop for Remains {
    fn drop(&mut self) {
        // Their lines come back now, rather than when the next task is written to them.
        self.0.iter().for_each(|(task, _)| prefetch(&*task.0));
        self.0.iter().for_each(|(task, _)| prefetch(&task.0.operands[..]));
    }
}

pub(super) struct Ledger {
    pub(super) pool: Pool,
    tasks: Slab<Entry>,
    /// How many tasks have been added since [`Ledger::catch_up`].
    pub(super) submits_behind: usize,
    pub(super) latest: Option<TaskId>,
    /// The live bytes that are in cached copies.
    pub(super) cached_bytes: usize,
    pub(super) closed: bool,
    pub(super) trace: Option<SharedLog>,
}

impl Ledger {
    pub(super) fn new(pool: Pool) -> Self {
        Self {
            pool,
            tasks: Slab::new(),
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
    pub(super) fn catch_up(&mut self, shared: &Shared, remains: &mut Remains) {
        self.submits_behind = 0;
        let mut finished = SmallVec::<[_; 32]>::new();
        while let Some((slot, op)) = shared.board.take_finished() {
            prefetch(&self.tasks[slot]);
            finished.push((slot, op));
        }
        remains.0.reserve(finished.len());
        for (slot, op) in finished.drain(..) {
            let Entry { task, blocks, .. } = self.tasks.remove(slot);
            blocks.iter().for_each(|&block| self.pool.let_go(block));
            remains.0.push((task, op));
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.tasks.len()
    }

    /// The place that the next task will take.
    pub(super) fn next_place(&self) -> u64 {
        self.latest.map_or(0, |task| task.place + 1)
    }

    pub(super) fn next_id(&self) -> TaskId {
        TaskId { place: self.next_place(), slot: self.tasks.vacant_key() }
    }

    /// Adds the task that has the [`Ledger::next_id`], as the heir of `parent` if it has one.
    pub(super) fn add(&mut self, task: Task, parent: Option<TaskId>, blocks: Blocks) {
        let id = task.id();
        let chain = parent.map_or(id.place, |parent| {
            let parent = &mut self.tasks[parent.slot];
            parent.has_heir = true;
            parent.chain
        });
        self.latest = Some(id);
        self.submits_behind += 1;
        self.tasks.insert(Entry { task, id, chain, has_heir: false, blocks });
    }

    pub(super) fn pending_in(&self, group: &Group) -> Vec<Task> {
        let tasks = self.tasks.iter().map(|(_, entry)| &entry.task);
        (tasks.filter(|task| task.0.group.is_within(group)).cloned()).collect()
    }

    pub(super) fn entry(&self, id: TaskId) -> Option<&Entry> {
        self.tasks.get(id.slot).filter(|entry| entry.id == id)
    }

    /// Blocks for a task that runs `after` these.
    pub(super) fn allocate(
        &mut self,
        sizes: &[usize],
        after: &[TaskId],
    ) -> Result<SmallVec<[Block; 2]>, Shortage> {
        self.pool.allocate_all(sizes, |pool, bytes| {
            after.iter().take(BEQUEATHERS).find_map(|&id| {
                let entry = self.tasks.get(id.slot).filter(|entry| entry.id == id)?;
                entry.blocks.iter().find_map(|&block| pool.inherit(block, bytes, id.place))
            })
        })
    }

    /// Of several predecessors in one chain, the latest stands for all. Latest first.
    pub(super) fn frontier(&self, after: &[TaskId]) -> SmallVec<[&Entry; 4]> {
        let mut entries = SmallVec::<[_; 4]>::new();
        after.iter().filter_map(|&id| self.entry(id)).for_each(|entry| entries.push(entry));
        if entries.len() > 1 {
            entries.sort_unstable_by_key(|entry| (entry.chain, Reverse(entry.id)));
            entries.dedup_by_key(|entry| entry.chain);
            entries.sort_unstable_by_key(|entry| Reverse(entry.id));
        }
        entries
    }
}
