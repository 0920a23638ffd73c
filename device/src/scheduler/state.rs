//! The state that the admission lock guards: the pool, and the shards that are not lent to a thread.

use gpulanes_pool::{Block, Exemption, Pool, Shortage};
use smallvec::SmallVec;

use super::group::Group;
use super::reservations::{ReservationId, Reservations};
use super::shard::{Entry, Shard};
use super::shard_id::{SHARDS, ShardId};
use super::task::{Task, TaskId};
use super::trace::SharedLog;
use super::waiters::Room;

/// A new task looks for a block to reuse among the blocks of this many of its predecessors.
const MAX_REUSE_CANDIDATES: usize = 4;

/// What a live block counts towards, besides the pool's total.
#[derive(Clone, Copy)]
pub(super) enum Account {
    Plain,
    /// The block holds a cached copy of a tensor.
    Cached,
    Reserved(ReservationId),
}

/// The shards by their ids. One is missing if it is lent, or if no thread has used it yet.
#[derive(Default)]
pub(super) struct Shards(pub(super) [Option<Box<Shard>>; SHARDS]);

impl Shards {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.0.iter().flatten().map(Box::as_ref)
    }

    #[inline]
    pub(super) fn entry(&self, id: TaskId) -> Option<&Entry> {
        self.0[id.shard.index()].as_ref()?.entry(id)
    }
}

pub(super) struct AdmissionState {
    pub(super) pool: Pool,
    pub(super) shards: Shards,
    /// The shards that are lent.
    pub(super) lent: Vec<ShardId>,
    /// The task that was last admitted under this lock.
    pub(super) latest: Option<TaskId>,
    /// The live bytes that are in cached copies.
    pub(super) cached_bytes: usize,
    pub(super) reservations: Reservations,
    /// Whether the device has stopped admitting tasks.
    pub(super) closed: bool,
    pub(super) trace: Option<SharedLog>,
}

impl AdmissionState {
    pub(super) fn new(pool: Pool) -> Self {
        Self {
            pool,
            shards: Shards::default(),
            lent: Vec::new(),
            latest: None,
            cached_bytes: 0,
            reservations: Reservations::default(),
            closed: false,
            trace: None,
        }
    }

    /// The shard `id`, which must not be lent.
    pub(super) fn shard(&mut self, id: ShardId) -> &mut Shard {
        self.shards.0[id.index()].get_or_insert_with(|| Box::new(Shard::new(id, &self.pool)))
    }

    pub(super) fn charge(&mut self, block: &Block, account: Account) {
        self.update_account(account, |total| total + block.bytes());
    }

    pub(super) fn refund(&mut self, block: &Block, account: Account) {
        self.update_account(account, |total| total - block.bytes());
    }

    #[inline]
    fn update_account(&mut self, account: Account, change: impl Fn(usize) -> usize) {
        match account {
            Account::Plain => {}
            Account::Cached => self.cached_bytes = change(self.cached_bytes),
            Account::Reserved(id) => self.reservations.update(id, change),
        }
    }

    /// Releases the block of a lease that has ended.
    pub(super) fn release(&mut self, block: Block, account: Account) {
        self.refund(&block, account);
        self.pool.release(block);
    }

    pub(super) fn room(&self) -> Room {
        let pool = self.pool.stats();
        Room {
            pending: self.pending(),
            pool,
            committed: pool.live + self.reservations.total().unused,
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.shards.iter().map(Shard::pending).sum()
    }

    pub(super) fn pending_in(&self, group: &Group) -> Vec<Task> {
        let tasks = self.shards.iter().flat_map(Shard::tasks);
        (tasks.filter(|task| task.0.group.is_within(group)).cloned()).collect()
    }

    /// Allocates blocks for a task that runs after the tasks in `after`.
    #[inline]
    pub(super) fn allocate(
        &mut self,
        sizes: &[usize],
        exemption: Option<Exemption>,
        after: &[TaskId],
    ) -> Result<SmallVec<[Block; 2]>, Shortage> {
        self.pool.allocate_all(sizes, exemption, |pool, bytes| {
            after.iter().take(MAX_REUSE_CANDIDATES).find_map(|&id| {
                let mut holds = self.shards.entry(id)?.holds.iter();
                holds.find_map(|hold| pool.reuse_retired(hold, bytes, id.sequence))
            })
        })
    }
}
