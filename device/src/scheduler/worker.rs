//! The thread of one lane: which task it issues next, and how it waits when there is none.

use std::time::{Duration, Instant};

use super::context::WorkerContext;
use super::counters::LaneCounters;
use super::idle::IdleSearch;
use super::mailbox::Message;
use super::ready::Queued;
use super::status::Status;
use super::task::{ReadyTasks, Task};
use super::timeline::Timeline;
use crate::backend::{Role, Stream};
use crate::sync::CachePadded;
use crate::sync::handshake::Parker;
use crate::threads::{self, CONTENDED_SPIN};

/// A chain yields its lane to waiting chains after this much work. Each task counts as at least
/// `MIN_TASK_TIME`.
const TIME_SLICE: Duration = Duration::from_millis(8);
const MIN_TASK_TIME: Duration = Duration::from_micros(125);
/// While nobody waits for its work, an idle worker lets this much time pass before it records or
/// polls an event. More work usually arrives first, and driver calls slow the other lanes down.
const POLL_DELAY: Duration = Duration::from_micros(20);
/// How long an idle worker spins before it sleeps, unless there are too few cores.
const SPIN: Duration = Duration::from_micros(200);
/// How long an idle worker spins while someone waits for its work.
const SPIN_WITH_WAITER: Duration = Duration::from_millis(2);
/// After spinning, a worker with tasks in flight polls between sleeps. Each sleep is an eighth of
/// the time waited so far, or less while someone waits for its work, and lies within these bounds.
const MIN_SLEEP: Duration = Duration::from_micros(20);
const MAX_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct Worker<'a> {
    ready: &'a ReadyTasks,
    status: &'a Status,
    lane: usize,
    role: Role,
    timeline: Timeline<'a>,
    search: IdleSearch<'a>,
    /// While one of these lanes is busy, this reserved worker does not go to sleep. A reserved lane
    /// matters most under load, and waking its worker takes several times as long as a small
    /// kernel.
    standby_lanes: &'a [CachePadded<LaneCounters>],
    has_own_core: bool,
    stays_awake: bool,
    is_only_lane: bool,
    is_synchronous: bool,
    /// The same-lane successor of the last task issued, if it is ready.
    successor: Option<Task>,
    /// How much of its time slice the current chain has used.
    slice_used: Duration,
    idle_since: Option<Instant>,
    last_poll: Instant,
}

impl<'a> Worker<'a> {
    pub(super) fn new(
        context: &'a WorkerContext,
        lane: usize,
        stream: &'a mut dyn Stream,
        parker: Parker,
    ) -> Self {
        let (ready, lanes) = (&*context.ready, context.config.lanes);
        let role = lanes.role(lane);
        let has_own_core = threads::has_cores_for(lanes.total());
        let is_standby = role == Role::Reserved && has_own_core && !context.synchronous;
        Self {
            ready,
            status: &context.status,
            lane,
            role,
            timeline: Timeline::new(context, lane, stream),
            search: IdleSearch::new(ready, role, lane, parker),
            standby_lanes: if is_standby { &context.counters[..lanes.compute] } else { &[] },
            has_own_core,
            // A CPU device needs its cores for the work.
            stays_awake: match context.synchronous {
                true => has_own_core,
                false => threads::has_shared_cores_for(lanes.total()),
            },
            is_only_lane: role == Role::Compute && lanes.compute == 1,
            is_synchronous: context.synchronous,
            successor: None,
            slice_used: Duration::ZERO,
            idle_since: None,
            last_poll: Instant::now(),
        }
    }

    pub(super) fn run(mut self) {
        while !self.status.is_stopping() {
            self.read_messages();
            let task = self.next_task();
            if self.role == Role::Reserved {
                let is_about_to_be_busy = task.is_some() && self.is_synchronous;
                self.search.publish_free(self.is_free() && !is_about_to_be_busy);
            }
            let Some(task) = task else {
                self.idle();
                continue;
            };
            self.idle_since = None;
            self.search.stop_searching_and_wake_peer();
            let (cost, successor) = self.timeline.issue(task);
            self.slice_used += cost.max(MIN_TASK_TIME);
            self.successor = successor;
        }
    }

    fn read_messages(&mut self) {
        let messages = self.ready.mailbox(self.lane).take();
        if messages & Message::WAITER != 0 && !self.timeline.is_idle() {
            self.timeline.has_waiter = true;
            self.timeline.close_batch();
        }
        if messages & Message::SUCCESSOR != 0 && self.successor.is_none() {
            self.successor = self.timeline.tail().and_then(Task::take_successor);
        }
    }

    fn next_task(&mut self) -> Option<Task> {
        if self.successor.as_ref().is_some_and(|successor| self.must_yield(successor)) {
            let successor = self.successor.take();
            self.search.give_up_search();
            self.start_slice(successor);
        }
        if let Some(successor) = &self.successor {
            let may_issue = match successor.0.exclusive {
                true => self.is_nearly_done(),
                false => self.timeline.has_free_events() && self.timeline.has_little_queued(),
            };
            return self.successor.take_if(|_| may_issue);
        }
        if !self.is_free() {
            return None;
        }
        let task = self.ready.take_ready(self.role)?;
        self.start_slice(None);
        Some(task)
    }

    /// Whether the lane is to leave the chain that `successor` would continue.
    fn must_yield(&self, successor: &Task) -> bool {
        let is_slice_over = self.slice_used >= TIME_SLICE;
        match successor.is_urgent() {
            true => is_slice_over && self.ready.has_urgent(self.role),
            false => {
                self.role == Role::Reserved
                    || self.ready.has_urgent(self.role)
                    || (is_slice_over && self.ready.has_ready(self.role))
            }
        }
    }

    fn start_slice(&mut self, successor: Option<Task>) {
        // Leaving the chain may enqueue its next task. This worker will not take that task, so it
        // must not count as searching.
        self.search.set_searching(false);
        self.timeline.leave_chain(successor);
        self.slice_used = Duration::ZERO;
    }

    /// Whether the lane may start a new chain (rule 4).
    fn is_free(&self) -> bool {
        self.is_nearly_done() && !self.timeline.has_unloaded_peer()
    }

    /// Whether the lane will soon run out of work. A device's only compute lane keeps a second task
    /// queued, because no other lane can fill its gaps.
    fn is_nearly_done(&self) -> bool {
        let keeps_ahead = self.is_only_lane && self.timeline.in_flight() < 2;
        self.timeline.has_free_events() && (self.timeline.has_short_backlog() || keeps_ahead)
    }

    fn idle(&mut self) {
        self.timeline.pause();
        let now = Instant::now();
        let waited = now - *self.idle_since.get_or_insert(now);
        let available = self.successor.is_none() && self.is_free();
        if !available {
            self.search.give_up_search();
        }
        let spin = match (self.stays_awake, self.timeline.has_waiter) {
            (true, true) => SPIN_WITH_WAITER,
            (true, false) => SPIN,
            (false, _) => CONTENDED_SPIN,
        };
        let spin_is_over = waited >= spin;

        if spin_is_over || !available || waited >= POLL_DELAY {
            self.timeline.close_batch();
        }
        if spin_is_over || self.timeline.has_waiter || now - self.last_poll >= POLL_DELAY {
            self.last_poll = now;
            if self.timeline.poll() {
                self.idle_since = None;
                return;
            }
        }
        if !spin_is_over {
            self.search.set_searching(available);
            return threads::relax(self.has_own_core);
        }
        if self.timeline.is_idle() && self.standby_lanes.iter().any(|lane| lane.is_busy()) {
            self.idle_since = None;
            return;
        }
        let share = if self.timeline.has_waiter { 64 } else { 8 };
        let timeout =
            (!self.timeline.is_idle()).then(|| (waited / share).clamp(MIN_SLEEP, MAX_SLEEP));
        if self.search.sleep(available, timeout) && timeout.is_none() {
            // The task that woke this lane may go to another lane. More tasks are likely to follow,
            // so the worker spins again.
            self.idle_since = None;
        }
    }
}
