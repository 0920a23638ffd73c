//! What workers share: ready tasks, each lane's progress, and who sleeps.

use super::cache_lines::prefetch;
use super::loss::DeviceLoss;
use super::signal::RetrySignal;
use super::task::Task;
use crate::backend::{Lanes, Op, Role};
use crate::error::DeviceError;
use crate::sync::handshake::{
    ArrayQueue, AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Mutex, SegQueue, Unparker, fence,
};
use crate::sync::{Arc, CachePadded, OnceLock, Ordering};

/// The two sorts of task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneKind {
    /// Runs kernels.
    Compute,
    /// Moves data to and from the host.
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

/// News for one worker, as bits.
pub(super) struct Mail;

impl Mail {
    /// The tail of its chain has a ready heir.
    pub(super) const HEIR: u8 = 1;
    /// Someone waits for a task that it has issued.
    pub(super) const WATCHED: u8 = 2;
}

struct Lane {
    mail: CachePadded<AtomicU8>,
    /// The number of its latest complete mark.
    completed: CachePadded<AtomicU64>,
    unparker: Unparker,
}

/// The first tasks of chains that wait for a free lane of one kind.
struct Ready {
    normal: ArrayQueue<Task>,
    urgent: SegQueue<Task>,
    /// Held while tasks that have become urgent are moved out of `normal`.
    sorting: Mutex<()>,
}

/// The lanes of one role.
#[derive(Default)]
struct Crew {
    /// Free workers that are awake and watching for ready tasks.
    searching: CachePadded<AtomicUsize>,
    /// A bit for each free worker that is asleep.
    asleep: CachePadded<AtomicU64>,
    /// Those with a sizeable task in flight (rule 4). A stale count costs only time, since each of
    /// those looks again after every nap.
    loaded: CachePadded<AtomicUsize>,
}

/// A complete task's op, if a submitter is to drop it.
pub(super) type InertOp = Option<Arc<dyn Op>>;
/// A complete task's slot, and its op.
type Finished = (usize, InertOp);

pub(super) struct Board {
    lanes: Vec<Lane>,
    ready: [Ready; 2],
    crews: [Crew; 3],
    /// A bit for each reserved lane that is free. While one is, others leave urgent kernels to it.
    free_reserved: CachePadded<AtomicU64>,
    /// How often a ready task has become urgent.
    promotions: AtomicUsize,
    /// Complete tasks, on their way back to the admission, which frees their memory.
    finished: ArrayQueue<Finished>,
    /// Raised whenever a refused submission might now succeed.
    pub(super) retry: RetrySignal,
    lost: OnceLock<Arc<DeviceLoss>>,
    stopping: AtomicBool,
}

impl Board {
    /// For at most `most_tasks` pending tasks, of which `most_normal` were not submitted as urgent.
    pub(super) fn new(
        lanes: Lanes,
        [most_normal, most_tasks]: [usize; 2],
        retry: RetrySignal,
        unparkers: impl Iterator<Item = Unparker>,
    ) -> Self {
        let lane = |unparker| Lane {
            mail: CachePadded::default(),
            completed: CachePadded::default(),
            unparker,
        };
        const { assert!(Lanes::MAX_COMPUTE + Lanes::COPY <= u64::BITS as usize) };
        Self {
            lanes: unparkers.map(lane).collect(),
            ready: [(); 2].map(|()| Ready {
                normal: ArrayQueue::new(most_normal),
                urgent: SegQueue::new(),
                sorting: Mutex::new(()),
            }),
            crews: Default::default(),
            free_reserved: AtomicU64::new(((1 << lanes.reserved) - 1) << lanes.compute).into(),
            promotions: AtomicUsize::new(0),
            finished: ArrayQueue::new(most_tasks),
            retry,
            lost: OnceLock::new(),
            stopping: AtomicBool::new(false),
        }
    }

    /// Releases one of `task`'s edges, and sends it on its way if that was the last.
    pub(super) fn release(&self, task: Task) {
        if !task.unblock() {
            return;
        }
        let Some(parent) = task.take_parent() else {
            return self.enqueue(task);
        };
        if let Err(heir) = parent.offer_heir(self, task) {
            self.disinherit(&parent, heir);
        }
    }

    /// Turns a ready heir that cannot have `parent`'s lane into a follower (rule 2).
    pub(super) fn disinherit(&self, parent: &Task, heir: Task) {
        if !parent.add_follower(self, &heir) {
            self.enqueue(heir);
        }
    }

    /// Offers a task whose predecessors are all visible to any free lane.
    pub(super) fn enqueue(&self, task: Task) {
        let (kind, promotions) = (task.0.kind, self.promotions.load(Ordering::Acquire));
        let ready = &self.ready[kind as usize];
        if task.is_urgent() {
            ready.urgent.push(task);
            return self.recruit_for_urgent(kind);
        }
        push(&ready.normal, task);
        self.recruit_for_normal(kind);
        // Recruiting has fenced. Whoever promoted the task just now may not have found it (rule 7).
        if self.promotions.load(Ordering::Acquire) != promotions {
            self.sort(kind);
        }
    }

    /// Ready tasks of this kind have become urgent, and are to go ahead of the others (rule 9).
    pub(super) fn promote(&self, kind: LaneKind) {
        self.promotions.fetch_add(1, Ordering::Release);
        fence(Ordering::SeqCst);
        self.sort(kind);
    }

    /// Nothing can be taken from the middle of a queue, so this turns it round once.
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
        self.recruit_for_urgent(kind);
    }

    fn recruit_for_normal(&self, kind: LaneKind) {
        self.recruit(match kind {
            LaneKind::Compute => Role::Compute,
            LaneKind::Copy => Role::Copy,
        });
    }

    fn recruit_for_urgent(&self, kind: LaneKind) {
        if kind == LaneKind::Compute {
            self.recruit(Role::Reserved);
        }
        self.recruit_for_normal(kind);
    }

    /// Wakes a free worker if tasks are ready and nobody is looking (rule 7).
    pub(super) fn recruit(&self, role: Role) {
        let crew = &self.crews[role as usize];
        fence(Ordering::SeqCst);
        loop {
            let asleep = crew.asleep.load(Ordering::Relaxed);
            if asleep == 0 || crew.searching.load(Ordering::Relaxed) > 0 || !self.has_ready(role) {
                return;
            }
            let lane = asleep.trailing_zeros() as usize;
            if crew.asleep.fetch_and(!(1 << lane), Ordering::Relaxed) & (1 << lane) != 0 {
                return self.lanes[lane].unparker.unpark();
            }
        }
    }

    /// The most urgent task that a lane of this role may take.
    pub(super) fn take_ready(&self, role: Role) -> Option<Task> {
        let ready = self.ready_for(role);
        let urgent = if self.has_urgent(role) { ready.urgent.pop() } else { None };
        let normal = || if self.has_normal(role) { ready.normal.pop() } else { None };
        urgent.or_else(normal).inspect(|task| prefetch(&*task.0))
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

    fn ready_for(&self, role: Role) -> &Ready {
        &self.ready[LaneKind::taken_by(role) as usize]
    }

    /// A reserved lane says whether it will soon take what is urgent.
    pub(super) fn set_reserved_free(&self, lane: usize, free: bool) {
        set_bit(&self.free_reserved, lane, free);
        if !free {
            self.recruit(Role::Compute);
        }
    }

    pub(super) fn set_searching(&self, role: Role, searching: bool) {
        count_in(&self.crews[role as usize].searching, searching);
    }

    pub(super) fn set_loaded(&self, role: Role, loaded: bool) {
        count_in(&self.crews[role as usize].loaded, loaded);
    }

    pub(super) fn loaded(&self, role: Role) -> usize {
        self.crews[role as usize].loaded.load(Ordering::Relaxed)
    }

    pub(super) fn set_asleep(&self, role: Role, lane: usize, asleep: bool) {
        set_bit(&self.crews[role as usize].asleep, lane, asleep);
        fence(Ordering::SeqCst);
    }

    pub(super) fn post(&self, lane: usize, mail: u8) {
        let lane = &self.lanes[lane];
        // Whoever left unread mail has woken the worker already.
        if lane.mail.fetch_or(mail, Ordering::AcqRel) == 0 {
            lane.unparker.unpark();
        }
    }

    pub(super) fn take_mail(&self, lane: usize) -> u8 {
        let mail = &self.lanes[lane].mail;
        match mail.load(Ordering::Relaxed) {
            0 => 0,
            _ => mail.swap(0, Ordering::AcqRel),
        }
    }

    pub(super) fn completed(&self, lane: usize) -> u64 {
        self.lanes[lane].completed.load(Ordering::Acquire)
    }

    pub(super) fn set_completed(&self, lane: usize, mark: u64) {
        self.lanes[lane].completed.store(mark, Ordering::Release);
    }

    pub(super) fn return_finished(&self, task: &Task, op: InertOp) {
        push(&self.finished, (task.id().slot, op));
    }

    pub(super) fn take_finished(&self) -> Option<Finished> {
        let finished = &self.finished;
        if finished.is_empty() { None } else { finished.pop() }
    }

    /// Why the device is lost, if it is (rule 8).
    pub(super) fn lost(&self) -> Option<&Arc<DeviceLoss>> {
        self.lost.get()
    }

    /// Returns the loss, which may have had an earlier cause.
    pub(super) fn lose(&self, error: DeviceError) -> &Arc<DeviceLoss> {
        let loss = self.lost.get_or_init(|| Arc::new(DeviceLoss::new(error, self.lanes.len())));
        self.wake_workers();
        self.retry.notify();
        loss
    }

    /// Ends the workers. No task is left.
    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake_workers();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    fn wake_workers(&self) {
        self.lanes.iter().for_each(|lane| lane.unparker.unpark());
    }
}

fn count_in(count: &AtomicUsize, joins: bool) {
    match joins {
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
