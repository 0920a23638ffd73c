//! The state of one task, which its submitter, its worker and its waiters share. See rules 2, 5 and
//! 6.

use std::panic::Location;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use gpulanes_pool::Hold;
use smallvec::SmallVec;

use super::cache_lines::prefetch;
use super::config::Priority;
use super::failure::{Cause, Failure, InputCheck, TaskLabel};
use super::group::Group;
use super::job::Job;
use super::mailbox::Message;
use super::ready::{LaneKind, Queued, ReadyQueues};
use super::shard_id::ShardId;
use super::trace::{Span, TraceContext};
use crate::backend::Op;
use crate::sync::handshake::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Mutex};
use crate::sync::{Arc, OnceLock, Ordering};
use crate::tensor::Operand;
use crate::wakers::Wakers;

/// The blocks that a task holds until it completes.
pub type Holds = SmallVec<[Hold; 5]>;
pub(super) type Tasks = SmallVec<[Task; 2]>;
pub(super) type ReadyTasks = ReadyQueues<Task>;

/// The bit of [`Node::blockers`] that marks the task as urgent. Because it shares a word with the
/// count, the thread that sets it also learns whether the task was ready at that moment.
const URGENT: u32 = 1 << 31;

/// Names a task without keeping it alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId {
    /// The task's number in the order of admission. It also serves as the generation of `slot`.
    pub(super) sequence: u64,
    pub(super) shard: ShardId,
    pub(super) slot: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Queued,
    Issued,
    Visible,
    Complete,
}

/// Names the batch that a task was issued in: the lane, and the batch's number on that lane.
#[derive(Clone, Copy)]
pub(super) struct BatchId {
    pub(super) lane: usize,
    pub(super) number: u64,
}

/// What the worker takes out of a task to issue it.
pub(super) struct Payload {
    pub(super) op: Arc<dyn Op>,
    /// The predecessors that the stream may have to wait for.
    pub(super) waits: Tasks,
    /// The tasks, on any device, that write what this one reads.
    pub(super) sources: Tasks,
    /// The checks of inputs whose validity does not follow from one source.
    pub(super) checks: Vec<InputCheck>,
    /// The predecessors on other devices.
    remote: Vec<RemoteTask>,
}

/// What a new task is linked to. See [`Payload`].
#[derive(Default)]
pub(super) struct Predecessors {
    pub(super) parent: Option<Task>,
    pub(super) waits: Tasks,
    pub(super) sources: Tasks,
    pub(super) checks: Vec<InputCheck>,
    pub(super) remote: Vec<RemoteTask>,
}

#[derive(Default)]
struct Links {
    payload: Option<Payload>,
    /// The task whose same-lane successor this one is. It is taken once this one is ready.
    parent: Option<Task>,
    /// Before this task is issued, its same-lane successor. Afterwards, a same-lane successor that
    /// has become ready and waits for the worker to take it.
    same_lane: Option<Task>,
    /// Whether this task is issued and its lane has started nothing else since.
    is_tail: bool,
    cross_lane: Tasks,
    wakers: Wakers,
}

pub(super) struct Node {
    pub(super) id: TaskId,
    /// The sequence number of the first task of this task's chain.
    pub(super) chain: u64,
    has_same_lane_successor: AtomicBool,
    pub(super) operands: Vec<Operand>,
    pub(super) trace: Option<Box<TraceContext>>,
    pub(super) kind: LaneKind,
    pub(super) cost: Option<Duration>,
    pub(super) exclusive: bool,
    share_key: Option<u64>,
    /// See [`Op::needs_worker`].
    pub(super) needs_worker: bool,
    is_auxiliary: bool,
    pub(super) group: Arc<Group>,
    location: &'static Location<'static>,
    /// The number of edges that are not yet released, plus one until the submitter has added them
    /// all. The top bit is [`URGENT`].
    blockers: AtomicU32,
    phase: AtomicU8,
    batch: AtomicU64,
    failure: OnceLock<Arc<Failure>>,
    links: Mutex<Links>,
}

/// A handle on a submitted task.
#[derive(Clone)]
pub struct Task(pub(super) Arc<Node>);

/// A task together with its device's queues, so that a task on any device can wait for it. It does
/// not keep the device open.
#[derive(Clone)]
pub struct RemoteTask {
    pub(super) ready: Arc<ReadyTasks>,
    pub(super) task: Task,
}

impl PartialEq for Task {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Queued for Task {
    fn kind(&self) -> LaneKind {
        self.0.kind
    }

    fn is_urgent(&self) -> bool {
        self.0.blockers.load(Ordering::Relaxed) & URGENT != 0
    }

    fn share_key(&self) -> Option<u64> {
        self.0.share_key.filter(|_| !self.is_urgent())
    }

    fn prefetch(&self) {
        prefetch(&*self.0);
    }
}

impl Task {
    /// A task without a sequence number or edges, which admission adds.
    #[inline]
    pub(super) fn new(job: Job, shares_launches: bool) -> Self {
        let urgency = if job.priority == Priority::Urgent { URGENT } else { 0 };
        Self(Arc::new(Node {
            id: TaskId::default(),
            chain: 0,
            has_same_lane_successor: AtomicBool::new(false),
            share_key: shares_launches.then(|| job.share_key()).flatten(),
            needs_worker: job.op.needs_worker(),
            operands: job.operands,
            trace: None,
            kind: job.kind,
            cost: job.cost,
            exclusive: job.exclusive,
            is_auxiliary: job.is_auxiliary,
            group: job.group,
            location: job.location,
            blockers: AtomicU32::new(1 | urgency),
            phase: AtomicU8::new(Phase::Queued as u8),
            batch: AtomicU64::new(0),
            failure: OnceLock::new(),
            links: Mutex::new(Links {
                payload: Some(Payload {
                    op: job.op,
                    waits: Tasks::new(),
                    sources: Tasks::new(),
                    checks: Vec::new(),
                    remote: Vec::new(),
                }),
                ..Links::default()
            }),
        }))
    }

    /// The state of a task that has not been admitted.
    pub(super) fn node_mut(&mut self) -> &mut Node {
        Arc::get_mut(&mut self.0).expect("a new task has one handle")
    }

    pub(super) fn link(
        &mut self,
        Predecessors { parent, waits, sources, checks, remote }: Predecessors,
    ) {
        let node = self.node_mut();
        node.chain = parent.as_ref().map_or(node.chain, |parent| parent.0.chain);
        let links = node.links.get_mut();
        let payload = links.payload.as_mut().expect("a new task has its payload");
        (payload.waits, payload.sources, payload.checks, payload.remote) =
            (waits, sources, checks, remote);
        links.parent = parent;
    }

    /// The name by which later edges refer to the task.
    #[inline]
    pub fn id(&self) -> TaskId {
        self.0.id
    }

    /// Whether the task has been put on a stream. From then on, only the loss of its device can
    /// make it fail.
    pub fn is_issued(&self) -> bool {
        self.reached(Phase::Issued)
    }

    /// Whether the task has completed.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.reached(Phase::Complete)
    }

    /// Whether the task has completed and did its work.
    #[inline]
    pub fn succeeded(&self) -> bool {
        self.reached(Phase::Complete) && self.failure().is_none()
    }

    /// Why the task did not do its work. The answer is final once the task has completed.
    #[inline]
    pub fn failure(&self) -> Option<&Arc<Failure>> {
        self.0.failure.get()
    }

    pub(super) fn poll(&self, ready: &ReadyTasks, waker: &Waker) -> Poll<()> {
        if self.reached(Phase::Complete) {
            return Poll::Ready(());
        }
        let waker = waker.clone();
        let mut links = self.0.links.lock();
        if self.reached(Phase::Complete) {
            return Poll::Ready(());
        }
        let is_first = links.wakers.is_empty();
        let duplicate = links.wakers.insert(waker);
        drop(links);
        drop(duplicate);
        if is_first {
            self.notify_lane(ready);
        }
        Poll::Pending
    }

    /// Returns whether the caller's task becomes the same-lane successor of this one. Only the first does.
    pub(super) fn continue_chain(&self) -> bool {
        !self.0.has_same_lane_successor.swap(true, Ordering::Relaxed)
    }

    /// Holds `successor` back until this task is issued.
    pub(super) fn add_same_lane_successor(&self, successor: &Task) {
        let mut links = self.0.links.lock();
        if !self.reached(Phase::Issued) {
            successor.block();
            links.same_lane = Some(successor.clone());
        }
    }

    /// Holds `successor` back until this task is visible. Returns false, and does nothing, if this
    /// task is visible already.
    pub(super) fn add_cross_lane_successor(&self, ready: &ReadyTasks, successor: &Task) -> bool {
        let mut links = self.0.links.lock();
        if self.reached(Phase::Visible) {
            return false;
        }
        successor.block();
        links.cross_lane.push(successor.clone());
        drop(links);
        self.notify_lane(ready);
        true
    }

    /// Releases one of this task's edges. If that was the last, the task goes to its parent's lane or
    /// to the ready queues.
    pub(super) fn release(self, ready: &ReadyTasks) {
        if !self.unblock() {
            return;
        }
        let Some(parent) = self.take_parent() else {
            return ready.enqueue(self);
        };
        if let Err(successor) = parent.offer_successor(ready, self) {
            parent.demote_successor(ready, successor);
        }
    }

    /// Turns a ready same-lane successor that cannot have this task's lane into a cross-lane successor
    /// (rule 2).
    pub(super) fn demote_successor(&self, ready: &ReadyTasks, successor: Task) {
        if !self.add_cross_lane_successor(ready, &successor) {
            ready.enqueue(successor);
        }
    }

    /// Adds one edge that this task has to wait for.
    pub(super) fn block(&self) {
        self.0.blockers.fetch_add(1, Ordering::Relaxed);
    }

    /// Releases one edge, and returns whether that made the task ready.
    pub(super) fn unblock(&self) -> bool {
        self.0.blockers.fetch_sub(1, Ordering::AcqRel) & !URGENT == 1
    }

    /// Makes the task urgent and returns whether it was ready. Returns `None` if it was already
    /// urgent or issued.
    pub(super) fn make_urgent(&self) -> Option<bool> {
        if self.reached(Phase::Issued) {
            return None;
        }
        let before = self.0.blockers.fetch_or(URGENT, Ordering::Relaxed);
        (before & URGENT == 0).then_some(before == 0)
    }

    /// The task's predecessors on its own device and on others. Both are empty once a worker has
    /// taken the task.
    pub(super) fn predecessors(&self) -> (Tasks, Vec<RemoteTask>) {
        let links = self.0.links.lock();
        let both = |payload: &Payload| (payload.waits.clone(), payload.remote.clone());
        links.payload.as_ref().map(both).unwrap_or_default()
    }

    /// Whether the task is cancelled or late, as the cause of a failure.
    pub(super) fn cancellation(&self) -> Option<Cause> {
        match &self.0.group {
            _ if self.0.is_auxiliary => None,
            group if group.is_cancelled() => Some(Cause::Cancelled),
            group => group.is_late().then_some(Cause::Late),
        }
    }

    fn take_parent(&self) -> Option<Task> {
        self.0.links.lock().parent.take()
    }

    /// Hands a ready same-lane successor to this task's lane. If the lane has moved on to another
    /// chain, the successor is returned.
    fn offer_successor(&self, ready: &ReadyTasks, successor: Task) -> Result<(), Task> {
        let mut links = self.0.links.lock();
        if !links.is_tail {
            return Err(successor);
        }
        links.same_lane = Some(successor);
        drop(links);
        ready.mailbox(self.batch().lane).post(Message::SUCCESSOR);
        Ok(())
    }

    /// Takes the same-lane successor that was offered after this task was issued.
    pub(super) fn take_successor(&self) -> Option<Task> {
        self.0.links.lock().same_lane.take()
    }

    /// Notes that the lane is moving on to another chain. Returns a same-lane successor that was
    /// offered too late.
    pub(super) fn leave_tail(&self) -> Option<Task> {
        let mut links = self.0.links.lock();
        links.is_tail = false;
        links.same_lane.take()
    }

    pub(super) fn take_payload(&self) -> Payload {
        let mut links = self.0.links.lock();
        // `waits` still holds the parent, so this cannot be its last handle.
        links.parent = None;
        links.payload.take().expect("a task is issued once")
    }

    /// Enters the issued phase. Returns the same-lane successor, and whether anyone waits for a
    /// later phase.
    pub(super) fn set_issued(&self, batch: BatchId) -> (Option<Task>, bool) {
        let mut links = self.0.links.lock();
        (self.0.batch).store(batch.number << 8 | batch.lane as u64, Ordering::Relaxed);
        self.enter(Phase::Issued);
        links.is_tail = true;
        let has_waiter = !links.cross_lane.is_empty() || !links.wakers.is_empty();
        (links.same_lane.take(), has_waiter)
    }

    /// Enters the visible phase, and returns the cross-lane successors for the caller to release.
    pub(super) fn set_visible(&self) -> Tasks {
        let mut links = self.0.links.lock();
        self.enter(Phase::Visible);
        std::mem::take(&mut links.cross_lane)
    }

    /// Enters the complete phase, and returns the wakers for the caller to wake. The task must be
    /// visible and must not be a lane's tail.
    pub(super) fn set_complete(&self) -> Wakers {
        let mut links = self.0.links.lock();
        self.enter(Phase::Complete);
        std::mem::take(&mut links.wakers)
    }

    /// Records why the task did not do its work, unless a reason is already recorded.
    pub(super) fn fail(&self, device: usize, name: &str, cause: Cause) {
        self.0.failure.get_or_init(|| {
            let failure = Arc::new(Failure { task: self.label(name), cause });
            if !(self.0.is_auxiliary && matches!(failure.cause, Cause::Input(_))) {
                self.0.group.report(device, self.0.id.sequence, &failure);
            }
            failure
        });
    }

    pub(super) fn label(&self, name: &str) -> TaskLabel {
        TaskLabel { name: name.to_owned(), location: self.0.location }
    }

    pub(super) fn is_traced(&self) -> bool {
        self.0.trace.is_some()
    }

    /// Adds a traced task that has finished to its log.
    pub(super) fn log(&self, name: &str, start: Instant, end: Instant) {
        let Some(TraceContext { log, after, waited, submitted }) = self.0.trace.as_deref() else {
            return;
        };
        log.lock().spans.push(Span {
            sequence: self.0.id.sequence,
            name: name.into(),
            location: self.0.location,
            after: after.clone(),
            waited: *waited,
            submitted: *submitted,
            lane: self.batch().lane,
            start,
            end,
            failed: self.failure().is_some(),
        });
    }

    /// The batch that the task is in. This is meaningful only once the task is issued.
    pub(super) fn batch(&self) -> BatchId {
        let packed = self.0.batch.load(Ordering::Relaxed);
        BatchId { lane: (packed & 0xff) as usize, number: packed >> 8 }
    }

    /// Tells the task's lane that someone waits. Before the task is issued, [`Task::set_issued`]
    /// tells the lane instead.
    fn notify_lane(&self, ready: &ReadyTasks) {
        if self.reached(Phase::Issued) {
            ready.mailbox(self.batch().lane).post(Message::WAITER);
        }
    }

    #[inline]
    fn reached(&self, phase: Phase) -> bool {
        self.0.phase.load(Ordering::Acquire) >= phase as u8
    }

    fn enter(&self, phase: Phase) {
        self.0.phase.store(phase as u8, Ordering::Release);
    }
}
