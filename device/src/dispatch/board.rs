//! What workers share, all of it free of locks: ready tasks, each lane's progress, and who sleeps.

use super::device::Config;
use super::prefetch::prefetch;
use super::signal::Signal;
use super::task::Task;
use crate::backend::{Lanes, Op};
use crate::error::DeviceError;
use crate::sync::{
    Arc, ArrayQueue, AtomicBool, AtomicU8, AtomicU64, AtomicUsize, CachePadded, OnceLock, Ordering,
    Unparker, fence,
};

/// The two sorts of lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneKind {
    /// Runs kernels.
    Compute,
    /// Moves data to and from the host.
    Copy,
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

/// The lanes of one kind.
struct Crew {
    /// The first tasks of chains that wait for a free lane.
    ready: ArrayQueue<Task>,
    /// Free workers that are awake and watching `ready`.
    searching: CachePadded<AtomicUsize>,
    /// A bit for each free worker that is asleep.
    asleep: CachePadded<AtomicU64>,
}

/// A task's slot, and its op if that is inert.
pub(super) type Finished = (usize, Option<Arc<dyn Op>>);

pub(super) struct Board {
    lanes: Vec<Lane>,
    crews: [Crew; 2],
    /// Complete tasks, on their way back to the intake, which frees their memory.
    finished: ArrayQueue<Finished>,
    /// Raised whenever a refused submission might now succeed.
    pub(super) room: CachePadded<Signal>,
    lost: OnceLock<DeviceError>,
    stopping: AtomicBool,
}

impl Board {
    pub(super) fn new(config: &Config, unparkers: impl Iterator<Item = Unparker>) -> Self {
        let lane = |unparker| Lane {
            mail: CachePadded::default(),
            completed: CachePadded::default(),
            unparker,
        };
        const { assert!(Lanes::MAX_COMPUTE + Lanes::COPY <= u64::BITS as usize) };
        Self {
            lanes: unparkers.map(lane).collect(),
            crews: [(); 2].map(|()| Crew {
                ready: ArrayQueue::new(config.most_tasks()),
                searching: CachePadded::default(),
                asleep: CachePadded::default(),
            }),
            finished: ArrayQueue::new(config.most_tasks()),
            room: CachePadded::default(),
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
        let kind = task.0.kind;
        push(&self.crew(kind).ready, task);
        self.recruit(kind);
    }

    /// Wakes a free worker if tasks are ready and nobody is looking (rule 7).
    pub(super) fn recruit(&self, kind: LaneKind) {
        let crew = self.crew(kind);
        fence(Ordering::SeqCst);
        loop {
            let asleep = crew.asleep.load(Ordering::Relaxed);
            if asleep == 0 || crew.searching.load(Ordering::Relaxed) > 0 || crew.ready.is_empty() {
                return;
            }
            let lane = asleep.trailing_zeros() as usize;
            if crew.asleep.fetch_and(!(1 << lane), Ordering::Relaxed) & (1 << lane) != 0 {
                return self.lanes[lane].unparker.unpark();
            }
        }
    }

    pub(super) fn take_ready(&self, kind: LaneKind) -> Option<Task> {
        let ready = &self.crew(kind).ready;
        if ready.is_empty() { None } else { ready.pop().inspect(|task| prefetch(&*task.0)) }
    }

    pub(super) fn has_ready(&self, kind: LaneKind) -> bool {
        !self.crew(kind).ready.is_empty()
    }

    /// A worker that stops searching must [`Board::recruit`], or look once more after it has said
    /// that it sleeps: a submitter may have counted on it.
    pub(super) fn set_searching(&self, kind: LaneKind, searching: bool) {
        let count = &self.crew(kind).searching;
        match searching {
            true => count.fetch_add(1, Ordering::Relaxed),
            false => count.fetch_sub(1, Ordering::Relaxed),
        };
    }

    /// A worker that wakes must [`Board::recruit`] unless it searches: it may have been chosen.
    pub(super) fn set_asleep(&self, kind: LaneKind, lane: usize, asleep: bool) {
        let bits = &self.crew(kind).asleep;
        match asleep {
            true => bits.fetch_or(1 << lane, Ordering::Relaxed),
            false => bits.fetch_and(!(1 << lane), Ordering::Relaxed),
        };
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

    pub(super) fn return_finished(&self, task: &Task, op: Option<Arc<dyn Op>>) {
        push(&self.finished, (task.id().slot, op));
    }

    pub(super) fn take_finished(&self) -> Option<Finished> {
        let finished = &self.finished;
        if finished.is_empty() { None } else { finished.pop() }
    }

    /// Why the device is lost, if it is (rule 8).
    pub(super) fn lost(&self) -> Option<&DeviceError> {
        self.lost.get()
    }

    pub(super) fn lose(&self, error: DeviceError) {
        if self.lost.set(error).is_ok() {
            self.wake_workers();
            self.room.raise();
        }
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

    fn crew(&self, kind: LaneKind) -> &Crew {
        &self.crews[kind as usize]
    }
}

fn push<T>(queue: &ArrayQueue<T>, task: T) {
    let pushed = queue.push(task).is_ok();
    assert!(pushed, "a queue has a slot for every task that is admitted");
}
