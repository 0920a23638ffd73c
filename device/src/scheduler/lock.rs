//! The admission lock, the locks of the shards that it lends to threads, and the queues through which others
//! reach either without taking it (rule 14).
//!
//! A thread may wait for a shard's lock while it holds the admission lock. A thread that holds a shard's lock
//! only ever tries the other locks. So no wait is circular.

use gpulanes_pool::{Block, Pool};

use super::finished::FinishedQueues;
use super::reservations::ReservationId;
use super::shard::Shard;
use super::shard_id::{SHARDS, ShardId};
use super::state::{Account, AdmissionState};
use crate::sync::handshake::{AtomicU64, Mutex, MutexGuard};
use crate::sync::{Arc, AtomicBool, CachePadded, Ordering, SegQueue};

/// The padding keeps threads that wait for the lock off the cache lines that its holder writes.
pub(super) type StateGuard<'a> = MutexGuard<'a, CachePadded<AdmissionState>>;

/// The lock of a shard that is lent.
pub(super) struct ShardGuard<'a>(MutexGuard<'a, Option<Box<Shard>>>);

impl std::ops::Deref for ShardGuard<'_> {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        self.0.as_deref().expect("the shard is lent")
    }
}

impl std::ops::DerefMut for ShardGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard {
        self.0.as_deref_mut().expect("the shard is lent")
    }
}

/// What the owner of some memory has given up, if that changes an account.
enum Dropped {
    Lease(Block, Account),
    Reservation(ReservationId),
}

/// How many tasks have been added to the shards, and how many have been removed.
#[derive(Default)]
struct Totals {
    added: AtomicU64,
    removed: AtomicU64,
}

pub(super) struct AdmissionLock {
    state: Mutex<CachePadded<AdmissionState>>,
    /// A copy of [`AdmissionState::closed`] for those who only ask, and so need no lock.
    is_closed: AtomicBool,
    /// Each shard, while it is lent.
    lent: [CachePadded<Mutex<Option<Box<Shard>>>>; SHARDS],
    totals: CachePadded<Totals>,
    finished: Arc<FinishedQueues>,
    /// For each shard, the plain blocks that it has allocated and whose leases have been dropped.
    returned: [SegQueue<Block>; SHARDS],
    dropped: SegQueue<Dropped>,
    /// How often a thread tries a lock before it sleeps, or gives up on another shard.
    tries: usize,
}

impl AdmissionLock {
    pub(super) fn new(pool: Pool, finished: Arc<FinishedQueues>, tries: usize) -> Self {
        Self {
            state: Mutex::new(AdmissionState::new(pool).into()),
            is_closed: AtomicBool::new(false),
            lent: std::array::from_fn(|_| Mutex::new(None).into()),
            totals: CachePadded::default(),
            finished,
            returned: std::array::from_fn(|_| SegQueue::new()),
            dropped: SegQueue::new(),
            tries,
        }
    }

    /// Takes the admission lock, takes all shards back, and brings the state up to date.
    pub(super) fn lock(&self) -> StateGuard<'_> {
        let mut guard = self.wait_for(&self.state);
        let AdmissionState { pool, shards, lent, .. } = &mut **guard;
        for id in lent.drain(..) {
            shards.0[id.index()] = self.wait_for(&self.lent[id.index()]).take();
        }
        for shard in shards.0.iter_mut().flatten() {
            self.remove_finished(shard);
            shard.garbage.clear();
            shard.blocks.flush(pool);
            while let Some(block) = self.returned[shard.id.index()].pop() {
                pool.release(block);
            }
        }
        self.release_dropped(&mut guard);
        guard
    }

    /// Whether the device has stopped admitting tasks. Asking takes no shard back.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    /// Refuses all later admissions.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        self.is_closed.store(true, Ordering::Release);
    }

    /// Takes the lock of the shard `id`, if that is lent.
    #[inline]
    pub(super) fn lock_shard(&self, id: ShardId) -> Option<ShardGuard<'_>> {
        Some(self.wait_for(&self.lent[id.index()])).filter(|it| it.is_some()).map(ShardGuard)
    }

    /// Lends the shard `id` if it is not lent yet, and puts new blocks of these `sizes` in its cache. The
    /// other shards stay where they are. Returns `None` if `may_lend` says no, or if the blocks are not to be had.
    pub(super) fn lend(
        &self,
        id: ShardId,
        sizes: &[usize],
        may_lend: impl FnOnce(&AdmissionState) -> bool,
    ) -> Option<ShardGuard<'_>> {
        let mut state = self.wait_for(&self.state);
        self.release_dropped(&mut state);
        if !may_lend(&state) {
            return None;
        }
        let mut guard = ShardGuard(self.wait_for(&self.lent[id.index()]));
        if guard.0.is_none() {
            state.shard(id);
            *guard.0 = state.shards.0[id.index()].take();
            state.lent.push(id);
        }
        self.collect_blocks(&mut guard);
        guard.blocks.refill(&mut state.pool, sizes).then_some(guard)
    }

    /// Calls `body` while no task is being admitted in the shard `id`. Returns `None` if its lock stays taken.
    /// The caller must hold the lock of another shard.
    pub(super) fn while_idle<T>(&self, id: ShardId, body: impl FnOnce() -> T) -> Option<T> {
        self.try_briefly(&self.lent[id.index()]).map(|_guard| body())
    }

    /// Calls `body` with the shard `id`, whether or not that is lent. Returns `None` if it stays out of reach.
    /// The caller must hold the lock of another shard.
    pub(super) fn inspect<T>(&self, id: ShardId, body: impl FnOnce(&Shard) -> T) -> Option<T> {
        if let Some(shard) = self.try_briefly(&self.lent[id.index()])?.as_deref() {
            return Some(body(shard));
        }
        self.try_briefly(&self.state)?.shards.0[id.index()].as_deref().map(body)
    }

    /// Removes the complete tasks of `shard`.
    pub(super) fn remove_finished(&self, shard: &mut Shard) {
        let count = shard.remove_finished(&self.finished);
        if count > 0 {
            self.totals.removed.fetch_add(count as u64, Ordering::Release);
        }
    }

    /// Puts the blocks that have been returned to `shard` in its cache.
    #[inline]
    pub(super) fn collect_blocks(&self, shard: &mut Shard) {
        while let Some(block) = self.returned[shard.id.index()].pop() {
            shard.blocks.release(block);
        }
    }

    /// Whether the holder of a shard's lock may add a task without passing `capacity`, although the holder
    /// of every other shard may be about to add one too.
    #[inline]
    pub(super) fn has_slot_for_each_shard(&self, capacity: usize) -> bool {
        let removed = self.totals.removed.load(Ordering::Acquire);
        (self.next_sequence() - removed) as usize + SHARDS <= capacity
    }

    /// The sequence number that the next task will get.
    #[inline]
    pub(super) fn next_sequence(&self) -> u64 {
        self.totals.added.load(Ordering::Relaxed)
    }

    /// Returns the sequence number for a task that is being added to a shard.
    #[inline]
    pub(super) fn take_sequence(&self) -> u64 {
        self.totals.added.fetch_add(1, Ordering::Relaxed)
    }

    /// Leaves the block of a lease that `shard` made for a later submitter to release. This never blocks.
    #[inline]
    pub(super) fn release_later(&self, block: Block, account: Account, shard: ShardId) {
        match account {
            Account::Plain => self.returned[shard.index()].push(block),
            _ => self.dropped.push(Dropped::Lease(block, account)),
        }
    }

    /// Leaves a reservation for a later holder of the admission lock to end. This never blocks.
    pub(super) fn close_later(&self, id: ReservationId) {
        self.dropped.push(Dropped::Reservation(id));
    }

    fn release_dropped(&self, state: &mut AdmissionState) {
        while let Some(dropped) = self.dropped.pop() {
            match dropped {
                Dropped::Lease(block, account) => state.release(block, account),
                Dropped::Reservation(id) => _ = state.reservations.close(id),
            }
        }
    }

    /// Two threads may be trying each other's locks, so this gives up long before a wait would sleep.
    fn try_briefly<'a, T>(&self, lock: &'a Mutex<T>) -> Option<MutexGuard<'a, T>> {
        const SHARE_OF_TRIES: usize = 16;
        try_lock(lock, self.tries / SHARE_OF_TRIES)
    }

    /// Spins before it sleeps, because these locks are held for only about a microsecond.
    #[inline]
    fn wait_for<'a, T>(&self, lock: &'a Mutex<T>) -> MutexGuard<'a, T> {
        try_lock(lock, self.tries).unwrap_or_else(|| lock.lock())
    }
}

#[inline]
fn try_lock<T>(lock: &Mutex<T>, more_tries: usize) -> Option<MutexGuard<'_, T>> {
    lock.try_lock().or_else(|| {
        (0..more_tries).find_map(|_| {
            std::hint::spin_loop();
            lock.try_lock()
        })
    })
}
