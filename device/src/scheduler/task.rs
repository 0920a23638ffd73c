//! One task, as its submitter, its worker and its waiters share it. See rules 2, 5 and 6.

use std::panic::Location;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use gpulanes_pool::BlockId;
use smallvec::SmallVec;

use super::board::{Board, LaneKind, Mail};
use super::failure::{Cause, Failure, Group, TaskLabel};
use super::remote::RemoteTask;
use super::trace::{Span, Ticket, WaitTimes};
use crate::backend::Op;
use crate::sync::handshake::{AtomicU8, AtomicU32, AtomicU64, Mutex};
use crate::sync::{Arc, OnceLock, Ordering};
use crate::tensor::Operand;

/// The blocks that a task holds until it completes.
pub type Blocks = SmallVec<[BlockId; 5]>;
pub(super) type Tasks = SmallVec<[Task; 2]>;

/// The bit of [`Node::blockers`] that says that the task is urgent. Sharing the word tells whoever
/// sets it whether the task was ready by then.
const URGENT: u32 = 1 << 31;

/// How soon a task is wanted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// It takes its turn.
    #[default]
    Normal,
    /// It and all that it waits for go ahead of normal tasks that have not been issued.
    Urgent,
}

/// What a task is to do.
pub struct Job {
    /// Its body.
    pub op: Arc<dyn Op>,
    /// Its memory.
    pub operands: Vec<Operand>,
    /// Which lanes may run it.
    pub kind: LaneKind,
    /// Its time on the device, if known.
    pub cost: Option<Duration>,
    /// It takes something at issue that other lanes then wait for, so it never queues on a stream
    /// behind long work.
    pub exclusive: bool,
    /// How soon it is wanted.
    pub priority: Priority,
    /// It only serves other tasks. So it runs even if its group is cancelled or late, and leaves it to
    /// them to report a failed input.
    pub is_auxiliary: bool,
    /// Who hears of its failure.
    pub group: Arc<Group>,
    /// Where it was submitted.
    pub location: &'static Location<'static>,
    /// How long its submitter has waited.
    pub waited: WaitTimes,
}

/// Names a task without keeping it alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId {
    /// Its place in the order of submission, which is also the generation of `slot`.
    pub(super) place: u64,
    pub(super) slot: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Queued,
    Issued,
    Visible,
    Complete,
}

/// The lane that issued a task, and the number of the mark that covers it.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) lane: usize,
    pub(super) mark: u64,
}

/// What the worker takes out of a task to issue it.
pub(super) struct Payload {
    pub(super) op: Arc<dyn Op>,
    /// Predecessors that the stream may have to wait for.
    pub(super) waits: Tasks,
    /// Tasks that wrote what this one reads, on any device.
    pub(super) sources: Tasks,
    /// Predecessors on other devices.
    remote: Vec<RemoteTask>,
}

/// What a new task is linked to. See [`Payload`].
#[derive(Default)]
pub(super) struct Predecessors {
    pub(super) parent: Option<Task>,
    pub(super) waits: Tasks,
    pub(super) sources: Tasks,
    pub(super) remote: Vec<RemoteTask>,
}

#[derive(Default)]
struct Links {
    payload: Option<Payload>,
    /// The task whose heir this one is, until this one is ready.
    parent: Option<Task>,
    /// Before issue, the heir that waits for it. After, a ready heir that waits for the lane.
    heir: Option<Task>,
    /// It is issued, and its lane has started nothing else.
    is_tail: bool,
    followers: Tasks,
    wakers: SmallVec<[Waker; 1]>,
}

pub(super) struct Node {
    pub(super) id: TaskId,
    pub(super) operands: Vec<Operand>,
    ticket: Option<Box<Ticket>>,
    pub(super) kind: LaneKind,
    pub(super) cost: Option<Duration>,
    pub(super) exclusive: bool,
    is_auxiliary: bool,
    pub(super) group: Arc<Group>,
    location: &'static Location<'static>,
    /// Edges not yet released, and one more until the submitter has added them all. And [`URGENT`].
    blockers: AtomicU32,
    phase: AtomicU8,
    stamp: AtomicU64,
    failure: OnceLock<Arc<Failure>>,
    links: Mutex<Links>,
}

/// A handle on a submitted task.
#[derive(Clone)]
pub struct Task(pub(super) Arc<Node>);

impl Task {
    pub(super) fn new(
        id: TaskId,
        job: Job,
        Predecessors { parent, waits, sources, remote }: Predecessors,
        ticket: Option<Box<Ticket>>,
    ) -> Self {
        let urgency = if job.priority == Priority::Urgent { URGENT } else { 0 };
        Self(Arc::new(Node {
            id,
            operands: job.operands,
            ticket,
            kind: job.kind,
            cost: job.cost,
            exclusive: job.exclusive,
            is_auxiliary: job.is_auxiliary,
            group: job.group,
            location: job.location,
            blockers: AtomicU32::new(1 | urgency),
            phase: AtomicU8::new(Phase::Queued as u8),
            stamp: AtomicU64::new(0),
            failure: OnceLock::new(),
            links: Mutex::new(Links {
                payload: Some(Payload { op: job.op, waits, sources, remote }),
                parent,
                ..Links::default()
            }),
        }))
    }

    /// Its name in later edges.
    pub fn id(&self) -> TaskId {
        self.0.id
    }

    /// Whether it is on a stream or beyond. Only the loss of its device can still make it fail.
    pub fn is_issued(&self) -> bool {
        self.reached(Phase::Issued)
    }

    /// Whether it has completed.
    pub fn is_complete(&self) -> bool {
        self.reached(Phase::Complete)
    }

    /// Whether it has completed and did its work.
    pub fn succeeded(&self) -> bool {
        self.reached(Phase::Complete) && self.failure().is_none()
    }

    /// Why it did not do its work. Final once it has completed.
    pub fn failure(&self) -> Option<&Arc<Failure>> {
        self.0.failure.get()
    }

    pub(super) fn poll(&self, board: &Board, waker: &Waker) -> Poll<()> {
        if self.reached(Phase::Complete) {
            return Poll::Ready(());
        }
        let waker = waker.clone();
        let mut links = self.0.links.lock();
        if self.reached(Phase::Complete) {
            return Poll::Ready(());
        }
        if !links.wakers.iter().any(|known| known.will_wake(&waker)) {
            links.wakers.push(waker);
        }
        drop(links);
        self.urge(board);
        Poll::Pending
    }

    /// Holds `heir` back until this task is issued.
    pub(super) fn add_heir(&self, heir: &Task) {
        let mut links = self.0.links.lock();
        if !self.reached(Phase::Issued) {
            heir.block();
            links.heir = Some(heir.clone());
        }
    }

    /// Holds `follower` back until this task is visible. Returns false if it is already.
    pub(super) fn add_follower(&self, board: &Board, follower: &Task) -> bool {
        let mut links = self.0.links.lock();
        if self.reached(Phase::Visible) {
            return false;
        }
        follower.block();
        links.followers.push(follower.clone());
        drop(links);
        self.urge(board);
        true
    }

    /// Adds one edge.
    pub(super) fn block(&self) {
        self.0.blockers.fetch_add(1, Ordering::Relaxed);
    }

    /// Releases one edge, and returns whether that made the task ready.
    pub(super) fn unblock(&self) -> bool {
        self.0.blockers.fetch_sub(1, Ordering::AcqRel) & !URGENT == 1
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.0.blockers.load(Ordering::Relaxed) & URGENT != 0
    }

    /// Returns whether it was ready, or `None` if it was urgent or issued already.
    pub(super) fn make_urgent(&self) -> Option<bool> {
        if self.reached(Phase::Issued) {
            return None;
        }
        let before = self.0.blockers.fetch_or(URGENT, Ordering::Relaxed);
        (before & URGENT == 0).then_some(before == 0)
    }

    /// Those on its own device and those on others. A task that a worker has taken has none.
    pub(super) fn predecessors(&self) -> (Tasks, Vec<RemoteTask>) {
        let links = self.0.links.lock();
        let both = |payload: &Payload| (payload.waits.clone(), payload.remote.clone());
        links.payload.as_ref().map(both).unwrap_or_default()
    }

    /// Why it is no longer wanted, if it is not.
    pub(super) fn called_off(&self) -> Option<Cause> {
        match &self.0.group {
            _ if self.0.is_auxiliary => None,
            group if group.is_cancelled() => Some(Cause::Cancelled),
            group => group.is_late().then_some(Cause::Late),
        }
    }

    pub(super) fn take_parent(&self) -> Option<Task> {
        self.0.links.lock().parent.take()
    }

    /// Hands a ready heir to this task's lane, or back if the lane has moved on.
    pub(super) fn offer_heir(&self, board: &Board, heir: Task) -> Result<(), Task> {
        let mut links = self.0.links.lock();
        if !links.is_tail {
            return Err(heir);
        }
        links.heir = Some(heir);
        drop(links);
        board.post(self.stamp().lane, Mail::HEIR);
        Ok(())
    }

    /// The heir that was offered since issue.
    pub(super) fn take_heir(&self) -> Option<Task> {
        self.0.links.lock().heir.take()
    }

    /// The lane moves on to another chain. Returns an heir that was offered too late.
    pub(super) fn leave_tail(&self) -> Option<Task> {
        let mut links = self.0.links.lock();
        links.is_tail = false;
        links.heir.take()
    }

    pub(super) fn take_payload(&self) -> Payload {
        let mut links = self.0.links.lock();
        // `waits` still holds the parent, so this cannot be its last handle.
        links.parent = None;
        links.payload.take().expect("a task is issued once")
    }

    /// Returns the heir that waited for this, and whether anyone waits for a later phase.
    pub(super) fn set_issued(&self, stamp: Stamp) -> (Option<Task>, bool) {
        let mut links = self.0.links.lock();
        (self.0.stamp).store(stamp.mark << 8 | stamp.lane as u64, Ordering::Relaxed);
        self.enter(Phase::Issued);
        links.is_tail = true;
        let watched = !links.followers.is_empty() || !links.wakers.is_empty();
        (links.heir.take(), watched)
    }

    /// Returns the followers.
    pub(super) fn set_visible(&self) -> Tasks {
        let mut links = self.0.links.lock();
        self.enter(Phase::Visible);
        std::mem::take(&mut links.followers)
    }

    /// Returns the wakers. The task has been visible, and is no lane's tail.
    pub(super) fn set_complete(&self) -> SmallVec<[Waker; 1]> {
        let mut links = self.0.links.lock();
        self.enter(Phase::Complete);
        std::mem::take(&mut links.wakers)
    }

    /// Records why the task did not do its work, unless a reason is known.
    pub(super) fn fail(&self, device: usize, name: &str, cause: Cause) {
        self.0.failure.get_or_init(|| {
            let failure = Arc::new(Failure { task: self.label(name), cause });
            if !(self.0.is_auxiliary && matches!(failure.cause, Cause::Input(_))) {
                self.0.group.report(device, self.0.id.place, &failure);
            }
            failure
        });
    }

    pub(super) fn label(&self, name: &str) -> TaskLabel {
        TaskLabel { name: name.to_owned(), location: self.0.location }
    }

    pub(super) fn is_traced(&self) -> bool {
        self.0.ticket.is_some()
    }

    /// Adds a traced task that has finished to its log.
    pub(super) fn log(&self, name: &str, start: Instant, end: Instant) {
        let Some(Ticket { log, after, waited, submitted }) = self.0.ticket.as_deref() else {
            return;
        };
        log.lock().spans.push(Span {
            place: self.0.id.place,
            name: name.into(),
            location: self.0.location,
            after: after.clone(),
            waited: *waited,
            submitted: *submitted,
            lane: self.stamp().lane,
            start,
            end,
            failed: self.failure().is_some(),
        });
    }

    /// Meaningful once the task is issued.
    pub(super) fn stamp(&self) -> Stamp {
        let packed = self.0.stamp.load(Ordering::Relaxed);
        Stamp { lane: (packed & 0xff) as usize, mark: packed >> 8 }
    }

    /// Tells the lane that someone waits. Before issue, `set_issued` tells it instead.
    fn urge(&self, board: &Board) {
        if self.reached(Phase::Issued) {
            board.post(self.stamp().lane, Mail::WATCHED);
        }
    }

    fn reached(&self, phase: Phase) -> bool {
        self.0.phase.load(Ordering::Acquire) >= phase as u8
    }

    fn enter(&self, phase: Phase) {
        self.0.phase.store(phase as u8, Ordering::Release);
    }
}
