//! One shard of the admission state: the pending tasks of some threads, and a cache of their blocks.

use gpulanes_pool::{BlockCache, Pool};
use slab::Slab;

use super::cache_lines::prefetch;
use super::finished::{FinishedQueues, InertOp};
use super::shard_id::ShardId;
use super::task::{Holds, Task, TaskId};

/// Submitters free complete tasks faster than they make new ones while there are more than this.
const MAX_GARBAGE: usize = 64;

/// A task that is not yet known to be complete.
pub(super) struct Entry {
    pub(super) task: Task,
    /// A copy of the task's own, which is in another core's cache once the task runs.
    sequence: u64,
    pub(super) holds: Holds,
}

/// Complete tasks and their inert ops, which a submitter takes under a shard's lock and frees outside it.
#[derive(Default)]
pub struct Garbage([Option<(Task, InertOp)>; 2]);

impl Drop for Garbage {
    #[inline]
    fn drop(&mut self) {
        // The next task's operands will reuse this memory, whose address is known only once the task is fetched.
        self.0.iter().flatten().for_each(|(task, _)| prefetch(&task.0.operands[..]));
    }
}

pub(super) struct Shard {
    pub(super) id: ShardId,
    pub(super) blocks: BlockCache,
    tasks: Slab<Entry>,
    /// The complete tasks that nobody has freed yet.
    pub(super) garbage: Vec<(Task, InertOp)>,
    /// How many tasks have been added since [`Shard::remove_finished`].
    pub(super) submits_behind: usize,
}

impl Shard {
    pub(super) fn new(id: ShardId, pool: &Pool) -> Self {
        let blocks = BlockCache::new(pool);
        Self { id, blocks, tasks: Slab::new(), garbage: Vec::new(), submits_behind: 0 }
    }

    pub(super) fn pending(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().map(|(_, entry)| &entry.task)
    }

    /// The entry of one of this shard's tasks, unless it has been removed.
    #[inline]
    pub(super) fn entry(&self, id: TaskId) -> Option<&Entry> {
        self.tasks.get(id.slot as usize).filter(|entry| entry.sequence == id.sequence)
    }

    /// The id of the next task to be added, if that has this `sequence` number.
    #[inline]
    pub(super) fn next_id(&self, sequence: u64) -> TaskId {
        // The slot fits, because 2^32 pending tasks would take terabytes.
        TaskId { sequence, shard: self.id, slot: self.tasks.vacant_key() as u32 }
    }

    /// Adds the task whose id is [`Shard::next_id`].
    #[inline]
    pub(super) fn add(&mut self, task: Task, holds: Holds) {
        self.submits_behind += 1;
        self.tasks.insert(Entry { sequence: task.id().sequence, task, holds });
    }

    /// Removes the tasks that have completed, ends their holds, and returns how many there were.
    pub(super) fn remove_finished(&mut self, queues: &FinishedQueues) -> usize {
        let before = self.pending();
        while let Some((slot, op)) = queues.pop(self.id) {
            let Entry { task, holds, .. } = self.tasks.remove(slot as usize);
            holds.into_iter().for_each(|hold| self.blocks.end_hold(hold));
            self.garbage.push((task, op));
        }
        self.submits_behind = 0;
        before - self.pending()
    }

    /// Takes one task, or two from a backlog. The allocator has a small cache for each thread, so a
    /// thread that frees one task for each that it makes seldom needs the allocator's locks.
    #[inline]
    pub(super) fn take_garbage(&mut self, garbage: &mut Garbage) {
        let count = if self.garbage.len() > MAX_GARBAGE { 2 } else { 1 };
        garbage.0[..count].fill_with(|| self.garbage.pop());
        // Workers wrote the tasks last, and their memory will hold the next ones.
        garbage.0.iter().flatten().for_each(|(task, _)| prefetch(&*task.0));
    }
}
