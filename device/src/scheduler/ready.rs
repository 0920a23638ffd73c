//! The queues of tasks that wait for a free lane, and the waking of workers for them (rules 7, 9
//! and 12).

use std::collections::VecDeque;

use smallvec::{SmallVec, smallvec};

use super::mailbox::Mailbox;
use crate::backend::{Lanes, Role};
use crate::kernel::MAX_SHARED_TASKS;
use crate::sync::handshake::{
    ArrayQueue, AtomicU64, AtomicUsize, Mutex, SegQueue, Unparker, fence,
};
use crate::sync::{CachePadded, Ordering};

/// A worker looks for tasks that can share its launch among this many of the oldest ready ones.
const WINDOW: usize = 64;

/// The lanes that are launching are counted by their share key, modulo this number. It is prime, because many
/// keys are aligned addresses.
const KEY_CLASSES: usize = 13;

/// The tasks that a lane issues together.
pub(super) type Together<T> = SmallVec<[T; MAX_SHARED_TASKS]>;

/// The two kinds of task, each of which has its own lanes and queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneKind {
    /// The task runs kernels.
    Compute,
    /// The task moves data to or from the host.
    Copy,
}

impl LaneKind {
    pub(super) fn taken_by(role: Role) -> Self {
        match role {
            Role::Compute | Role::Reserved => Self::Compute,
            Role::Copy => Self::Copy,
        }
    }
}

/// What the ready queues need to know of a task. They are generic over it because a task refers to
/// the queues of other devices, through its edges.
pub(super) trait Queued {
    /// Which lanes may run the task.
    fn kind(&self) -> LaneKind;

    /// Whether the task is urgent. It can become so while it is queued.
    fn is_urgent(&self) -> bool;

    /// Tasks with equal keys may share a launch.
    fn share_key(&self) -> Option<u64>;

    /// Starts to fetch the task into the cache of the worker that has taken it.
    fn prefetch(&self);
}

/// A normal task with its share key, which workers can thus compare without fetching the task.
struct Keyed<T> {
    key: Option<u64>,
    task: T,
}

/// The ready tasks of one kind. Each of them starts a chain.
struct Queues<T> {
    normal: ArrayQueue<Keyed<T>>,
    /// The oldest normal tasks, which workers have passed over in their search for equal keys. Tasks move
    /// from one queue to another only under this lock.
    passed: CachePadded<Mutex<VecDeque<Keyed<T>>>>,
    passed_len: CachePadded<AtomicUsize>,
    urgent: SegQueue<T>,
}

impl<T> Queues<T> {
    fn has_passed(&self) -> bool {
        self.passed_len.load(Ordering::Relaxed) > 0
    }

    /// Takes the oldest normal task, and those near it that have its key. The caller must then wake a
    /// peer, which may have found both queues empty while tasks moved from one to the other (rule 7).
    fn take_normal(&self) -> Option<Together<T>> {
        let first = match self.has_passed() {
            true => None,
            false => match self.normal.pop()? {
                first if first.key.is_some() && !self.normal.is_empty() => Some(first),
                first => return Some(smallvec![first.task]),
            },
        };
        let mut passed = self.passed.lock();
        let Keyed { key, task } =
            first.or_else(|| passed.pop_front()).or_else(|| self.normal.pop())?;
        let (mut taken, mut position): (Together<T>, _) = (smallvec![task], 0);
        while key.is_some() && taken.len() < MAX_SHARED_TASKS && position < WINDOW {
            if position == passed.len() {
                let Some(next) = self.normal.pop() else { break };
                passed.push_back(next);
            }
            match passed[position].key == key {
                true => taken.extend(passed.remove(position).map(|equal| equal.task)),
                false => position += 1,
            }
        }
        if self.passed_len.load(Ordering::Relaxed) != passed.len() {
            self.passed_len.store(passed.len(), Ordering::Relaxed);
        }
        Some(taken)
    }
}

/// What the workers of one role are doing.
#[derive(Default)]
struct RoleState {
    /// How many free workers are awake and watching for ready tasks.
    searching: CachePadded<AtomicUsize>,
    /// A bit for each free worker that is asleep.
    asleep: CachePadded<AtomicU64>,
    /// How many lanes have a heavy task in flight (rule 4). A stale count costs only time,
    /// because each of those lanes reads it again after every timed sleep.
    loaded: CachePadded<AtomicUsize>,
}

/// The ready tasks of one device, and the workers that take them.
pub(super) struct ReadyQueues<T> {
    mailboxes: Vec<Mailbox>,
    ready: [Queues<T>; 2],
    roles: [RoleState; 3],
    /// A bit for each reserved lane that is free. While one is, the other lanes leave urgent
    /// kernels to it.
    free_reserved: CachePadded<AtomicU64>,
    /// How often a ready task has become urgent.
    promotions: AtomicUsize,
    /// How many lanes are in the middle of a launch, for each class of share keys. A stale count or two
    /// keys in one class cost only time.
    launching: CachePadded<[AtomicUsize; KEY_CLASSES]>,
}

impl<T: Queued> ReadyQueues<T> {
    /// Queues for a device on which at most `max_normal` pending tasks were submitted as normal.
    pub(super) fn new(lanes: Lanes, max_normal: usize, unparkers: &[Unparker]) -> Self {
        const { assert!(Lanes::MAX_COMPUTE + Lanes::COPY <= u64::BITS as usize) };
        Self {
            mailboxes: unparkers.iter().cloned().map(Mailbox::new).collect(),
            ready: [(); 2].map(|()| Queues {
                normal: ArrayQueue::new(max_normal),
                passed: Mutex::new(VecDeque::new()).into(),
                passed_len: AtomicUsize::new(0).into(),
                urgent: SegQueue::new(),
            }),
            roles: Default::default(),
            free_reserved: AtomicU64::new(((1 << lanes.reserved) - 1) << lanes.compute).into(),
            promotions: AtomicUsize::new(0),
            launching: CachePadded::default(),
        }
    }

    pub(super) fn mailbox(&self, lane: usize) -> &Mailbox {
        &self.mailboxes[lane]
    }

    /// Offers a task whose predecessors are all visible to any free lane.
    pub(super) fn enqueue(&self, task: T) {
        let (kind, promotions) = (task.kind(), self.promotions.load(Ordering::Acquire));
        let ready = &self.ready[kind as usize];
        if task.is_urgent() {
            ready.urgent.push(task);
            return self.wake_for_urgent(kind);
        }
        push(&ready.normal, Keyed { key: task.share_key(), task });
        self.wake_for_normal(kind);
        // Waking a worker includes a fence. A thread that promoted the task just now may not have
        // found it in the queue, so this thread has to sort (rule 7).
        if self.promotions.load(Ordering::Acquire) != promotions {
            self.sort(kind);
        }
    }

    /// Moves the ready tasks of this kind that have become urgent ahead of the others (rule 9).
    pub(super) fn promote(&self, kind: LaneKind) {
        self.promotions.fetch_add(1, Ordering::Release);
        fence(Ordering::SeqCst);
        self.sort(kind);
    }

    /// Nothing can be taken from the middle of a queue, so this pops each task once and pushes it
    /// on the queue where it belongs.
    #[cold]
    fn sort(&self, kind: LaneKind) {
        let ready = &self.ready[kind as usize];
        let mut passed = ready.passed.lock();
        for keyed in std::mem::take(&mut *passed) {
            match keyed.task.is_urgent() {
                true => ready.urgent.push(keyed.task),
                false => passed.push_back(keyed),
            }
        }
        ready.passed_len.store(passed.len(), Ordering::Relaxed);
        for keyed in std::iter::from_fn(|| ready.normal.pop()).take(ready.normal.len()) {
            match keyed.task.is_urgent() {
                true => ready.urgent.push(keyed.task),
                false => push(&ready.normal, keyed),
            }
        }
        drop(passed);
        self.wake_for_urgent(kind);
    }

    fn wake_for_normal(&self, kind: LaneKind) {
        self.wake_one(match kind {
            LaneKind::Compute => Role::Compute,
            LaneKind::Copy => Role::Copy,
        });
    }

    fn wake_for_urgent(&self, kind: LaneKind) {
        if kind == LaneKind::Compute {
            self.wake_one(Role::Reserved);
        }
        self.wake_for_normal(kind);
    }

    /// Wakes one free worker if tasks are ready and no worker is searching (rule 7).
    pub(super) fn wake_one(&self, role: Role) {
        let workers = &self.roles[role as usize];
        fence(Ordering::SeqCst);
        loop {
            let asleep = workers.asleep.load(Ordering::Relaxed);
            if asleep == 0 || workers.searching.load(Ordering::Relaxed) > 0 || !self.has_ready(role)
            {
                return;
            }
            let lane = asleep.trailing_zeros() as usize;
            if workers.asleep.fetch_and(!(1 << lane), Ordering::Relaxed) & (1 << lane) != 0 {
                return self.mailboxes[lane].wake();
            }
        }
    }

    /// Takes the most urgent task that a lane of this role may run, and the tasks that can share its launch.
    pub(super) fn take_ready(&self, role: Role) -> Option<Together<T>> {
        let ready = self.ready_for(role);
        let urgent = if self.has_urgent(role) { ready.urgent.pop() } else { None };
        let normal = || if self.has_normal(role) { ready.take_normal() } else { None };
        let taken = urgent.map(|task| smallvec![task]).or_else(normal);
        taken.inspect(|tasks| tasks.iter().for_each(T::prefetch))
    }

    /// Takes `task` for a lane of this role, if it is the only one that is ready.
    pub(super) fn take_lone(&self, role: Role, task: &T) -> Option<T>
    where
        T: PartialEq,
    {
        let ready = self.ready_for(role);
        let found = match (ready.urgent.len(), ready.normal.len(), ready.has_passed()) {
            (1, 0, false) => ready.urgent.pop(),
            (0, 1, false) if role != Role::Reserved => ready.normal.pop().map(|keyed| keyed.task),
            _ => None,
        }?;
        if found == *task {
            return Some(found);
        }
        self.enqueue(found);
        None
    }

    /// Whether a worker of this role is awake and watching for ready tasks.
    pub(super) fn is_searched(&self, role: Role) -> bool {
        self.roles[role as usize].searching.load(Ordering::Relaxed) > 0
    }

    pub(super) fn has_ready(&self, role: Role) -> bool {
        self.has_normal(role) || self.has_urgent(role)
    }

    pub(super) fn has_urgent(&self, role: Role) -> bool {
        !self.ready_for(role).urgent.is_empty()
            && (role != Role::Compute || self.free_reserved.load(Ordering::Relaxed) == 0)
    }

    fn has_normal(&self, role: Role) -> bool {
        let ready = self.ready_for(role);
        role != Role::Reserved && (!ready.normal.is_empty() || ready.has_passed())
    }

    fn ready_for(&self, role: Role) -> &Queues<T> {
        &self.ready[LaneKind::taken_by(role) as usize]
    }

    /// Publishes whether a reserved lane is free, and so will soon take any urgent task.
    pub(super) fn set_reserved_free(&self, lane: usize, free: bool) {
        set_bit(&self.free_reserved, lane, free);
        if !free {
            self.wake_one(Role::Compute);
        }
    }

    pub(super) fn set_searching(&self, role: Role, searching: bool) {
        adjust_count(&self.roles[role as usize].searching, searching);
    }

    pub(super) fn set_loaded(&self, role: Role, loaded: bool) {
        adjust_count(&self.roles[role as usize].loaded, loaded);
    }

    pub(super) fn loaded(&self, role: Role) -> usize {
        self.roles[role as usize].loaded.load(Ordering::Relaxed)
    }

    pub(super) fn set_launching(&self, key: u64, launching: bool) {
        adjust_count(&self.launching[key as usize % KEY_CLASSES], launching);
    }

    pub(super) fn launching(&self, key: u64) -> usize {
        self.launching[key as usize % KEY_CLASSES].load(Ordering::Relaxed)
    }

    pub(super) fn set_asleep(&self, role: Role, lane: usize, asleep: bool) {
        set_bit(&self.roles[role as usize].asleep, lane, asleep);
        fence(Ordering::SeqCst);
    }
}

fn adjust_count(count: &AtomicUsize, increment: bool) {
    match increment {
        true => count.fetch_add(1, Ordering::Relaxed),
        false => count.fetch_sub(1, Ordering::Relaxed),
    };
}

fn set_bit(bits: &AtomicU64, bit: usize, value: bool) {
    match value {
        true => bits.fetch_or(1 << bit, Ordering::Relaxed),
        false => bits.fetch_and(!(1 << bit), Ordering::Relaxed),
    };
}

fn push<T>(queue: &ArrayQueue<T>, task: T) {
    let pushed = queue.push(task).is_ok();
    assert!(pushed, "a queue has a slot for every task that is admitted");
}
