//! The queues of tasks that wait for a free lane, and the waking of workers for them (rules 7 and
//! 9).

use super::mailbox::Mailbox;
use crate::backend::{Lanes, Role};
use crate::sync::handshake::{
    ArrayQueue, AtomicU64, AtomicUsize, Mutex, SegQueue, Unparker, fence,
};
use crate::sync::{CachePadded, Ordering};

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

    /// Starts to fetch the task into the cache of the worker that has taken it.
    fn prefetch(&self);
}

/// The ready tasks of one kind. Each of them starts a chain.
struct Queues<T> {
    normal: ArrayQueue<T>,
    urgent: SegQueue<T>,
    /// This is held while tasks that have become urgent are moved out of `normal`.
    sorting: Mutex<()>,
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
}

impl<T: Queued> ReadyQueues<T> {
    /// Queues for a device on which at most `max_normal` pending tasks were submitted as normal.
    pub(super) fn new(lanes: Lanes, max_normal: usize, unparkers: &[Unparker]) -> Self {
        const { assert!(Lanes::MAX_COMPUTE + Lanes::COPY <= u64::BITS as usize) };
        Self {
            mailboxes: unparkers.iter().cloned().map(Mailbox::new).collect(),
            ready: [(); 2].map(|()| Queues {
                normal: ArrayQueue::new(max_normal),
                urgent: SegQueue::new(),
                sorting: Mutex::new(()),
            }),
            roles: Default::default(),
            free_reserved: AtomicU64::new(((1 << lanes.reserved) - 1) << lanes.compute).into(),
            promotions: AtomicUsize::new(0),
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
        push(&ready.normal, task);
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
        let sorting = ready.sorting.lock();
        for task in std::iter::from_fn(|| ready.normal.pop()).take(ready.normal.len()) {
            match task.is_urgent() {
                true => ready.urgent.push(task),
                false => push(&ready.normal, task),
            }
        }
        drop(sorting);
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

    /// Takes the most urgent task that a lane of this role may run.
    pub(super) fn take_ready(&self, role: Role) -> Option<T> {
        let ready = self.ready_for(role);
        let urgent = if self.has_urgent(role) { ready.urgent.pop() } else { None };
        let normal = || if self.has_normal(role) { ready.normal.pop() } else { None };
        urgent.or_else(normal).inspect(T::prefetch)
    }

    pub(super) fn has_ready(&self, role: Role) -> bool {
        self.has_normal(role) || self.has_urgent(role)
    }

    pub(super) fn has_urgent(&self, role: Role) -> bool {
        !self.ready_for(role).urgent.is_empty()
            && (role != Role::Compute || self.free_reserved.load(Ordering::Relaxed) == 0)
    }

    fn has_normal(&self, role: Role) -> bool {
        role != Role::Reserved && !self.ready_for(role).normal.is_empty()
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
