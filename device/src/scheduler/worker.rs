//! What drives one lane: which task it issues next, and how long it waits when there is none.

use std::time::{Duration, Instant};

use smallvec::smallvec;

use super::context::WorkerContext;
use super::counters::LaneCounters;
use super::idle::IdleSearch;
use super::mailbox::Message;
use super::ready::{Queued, Together};
use super::status::Status;
use super::task::{ReadyTasks, Task};
use super::timeline::Timeline;
use crate::backend::{Role, Stream};
use crate::sync::{Arc, CachePadded};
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
/// More lanes than this gain nothing by launching one kernel at the same time. They slow each other down in
/// the driver and the submitter in the queue, and each takes tasks that could have shared the next launch.
const MAX_LAUNCHING: usize = 2;
/// A launch may block in the driver, so a lane holds back for no longer than this.
const MAX_HOLD_BACK: Duration = Duration::from_micros(50);

/// How a worker that has nothing to do is to sleep.
#[derive(Clone, Copy)]
pub(super) struct Sleep {
    available: bool,
    /// There is none if the lane has no work in flight.
    pub(super) timeout: Option<Duration>,
}

pub(super) struct Worker {
    ready: Arc<ReadyTasks>,
    status: Arc<Status>,
    lane: usize,
    role: Role,
    timeline: Timeline,
    search: IdleSearch,
    counters: Arc<[CachePadded<LaneCounters>]>,
    /// While one of this many first lanes is busy, this reserved worker does not go to sleep. A reserved
    /// lane matters most under load, and waking its worker takes several times as long as a small
    /// kernel.
    standby_lanes: usize,
    has_own_core: bool,
    stays_awake: bool,
    is_only_lane: bool,
    is_synchronous: bool,
    /// How much of its time slice the current chain has used.
    slice_used: Duration,
    /// The share key of the tasks that this lane issued last. The next ready ones probably have it too.
    last_key: Option<u64>,
    holding_back_since: Option<Instant>,
    idle_since: Option<Instant>,
    last_poll: Instant,
}

impl Worker {
    pub(super) fn new(context: &WorkerContext, lane: usize, stream: Box<dyn Stream>) -> Self {
        let lanes = context.config.lanes;
        let role = lanes.role(lane);
        let has_own_core = threads::has_cores_for(lanes.total());
        let is_standby = role == Role::Reserved && has_own_core && !context.synchronous;
        Self {
            ready: context.ready.clone(),
            status: context.status.clone(),
            lane,
            role,
            timeline: Timeline::new(context, lane, stream),
            search: IdleSearch::new(context.ready.clone(), role, lane),
            counters: context.counters.clone(),
            standby_lanes: if is_standby { lanes.compute } else { 0 },
            has_own_core,
            // A CPU device needs its cores for the work.
            stays_awake: match context.synchronous {
                true => has_own_core,
                false => threads::has_shared_cores_for(lanes.total()),
            },
            is_only_lane: role == Role::Compute && lanes.compute == 1,
            is_synchronous: context.synchronous,
            slice_used: Duration::ZERO,
            last_key: None,
            holding_back_since: None,
            idle_since: None,
            last_poll: Instant::now(),
        }
    }

    /// Prepares the worker's thread to drive the stream.
    pub(super) fn attach(&mut self) {
        self.timeline.attach();
    }

    /// Drives the lane until it is time to sleep, or returns `None` once the device stops.
    pub(super) fn run(&mut self) -> Option<Sleep> {
        self.timeline.release_wakers();
        while !self.status.is_stopping() {
            self.read_messages();
            let tasks = self.next_tasks();
            if self.role == Role::Reserved {
                let is_about_to_be_busy = tasks.is_some() && self.is_synchronous;
                self.search.publish_free(self.is_free() && !is_about_to_be_busy);
            }
            if let Some(tasks) = tasks {
                self.search.stop_searching_and_wake_peer();
                self.issue(tasks);
            } else if let Some(sleep) = self.idle() {
                return Some(sleep);
            }
        }
        None
    }

    /// Ends a sleep that [`Worker::run`] asked for.
    pub(super) fn wake_up(&mut self, sleep: Sleep) {
        self.search.end_sleep(sleep.available);
        if sleep.timeout.is_none() {
            // The task that woke this lane may go to another lane. More tasks are likely to follow,
            // so the worker spins again.
            self.idle_since = None;
        }
    }

    /// Issues `task` on the calling thread, if it is the only ready one, and polls for a while (rule 13). The
    /// worker's own thread must be asleep without a timeout. Returns whether it has to be woken.
    pub(super) fn stand_in(&mut self, task: &Task) -> bool {
        // An earlier stand-in may have left work behind.
        let is_unused = self.timeline.is_idle() && self.timeline.chains.next().is_none();
        let Some(taken) = is_unused.then(|| self.search.take_for_sleeper(task)).flatten() else {
            return false;
        };
        self.start_slice();
        self.timeline.hold_wakers();
        self.timeline.has_waiter = true;
        self.issue(smallvec![taken]);
        self.timeline.close_batch();
        let until = Instant::now() + if self.stays_awake { SPIN } else { CONTENDED_SPIN };
        while !task.is_complete()
            && !self.timeline.poll()
            && self.timeline.chains.next().is_none()
            && !self.ready.has_ready(self.role)
            && Instant::now() < until
        {
            threads::relax(self.has_own_core);
        }
        true
    }

    fn issue(&mut self, tasks: Together<Task>) {
        self.idle_since = None;
        // A CPU lane does the work itself, so its launches are best made side by side.
        self.last_key = tasks[0].share_key().filter(|_| !self.is_synchronous);
        self.last_key.inspect(|&key| self.ready.set_launching(key, true));
        self.slice_used += self.timeline.issue(tasks).max(MIN_TASK_TIME);
        self.last_key.inspect(|&key| self.ready.set_launching(key, false));
    }

    fn read_messages(&mut self) {
        let messages = self.ready.mailbox(self.lane).take();
        if messages & Message::WAITER != 0 && !self.timeline.is_idle() {
            self.timeline.has_waiter = true;
            self.timeline.close_batch();
        }
        if messages & Message::SUCCESSOR != 0 {
            self.timeline.chains.collect_successors();
        }
    }

    fn next_tasks(&mut self) -> Option<Together<Task>> {
        if self.timeline.chains.next().is_some_and(|successor| self.must_yield(successor)) {
            self.search.give_up_search();
            self.start_slice();
        }
        if let Some(successor) = self.timeline.chains.next() {
            let may_issue = match successor.0.exclusive {
                true => self.is_nearly_done(),
                false => self.timeline.has_free_events() && self.timeline.has_little_queued(),
            };
            return may_issue.then(|| self.timeline.chains.take_next(&self.ready));
        }
        if !self.is_free() || self.holds_back() {
            return None;
        }
        let tasks = self.ready.take_ready(self.role)?;
        self.start_slice();
        Some(tasks)
    }

    /// Whether the lane leaves the ready tasks to the lanes that are launching their like (rule 12).
    fn holds_back(&mut self) -> bool {
        let is_crowded =
            self.last_key.is_some_and(|key| self.ready.launching(key) >= MAX_LAUNCHING);
        if !is_crowded || self.ready.has_urgent(self.role) {
            self.holding_back_since = None;
            return false;
        }
        self.holding_back_since.get_or_insert_with(Instant::now).elapsed() < MAX_HOLD_BACK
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

    fn start_slice(&mut self) {
        // Leaving the chain may enqueue its next task. This worker will not take that task, so it
        // must not count as searching.
        self.search.set_searching(false);
        self.timeline.chains.leave_all(&self.ready);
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

    /// Spends one round without a task, and returns how to sleep if it is time to.
    fn idle(&mut self) -> Option<Sleep> {
        self.timeline.pause();
        let now = Instant::now();
        let waited = now - *self.idle_since.get_or_insert(now);
        let available = self.timeline.chains.next().is_none() && self.is_free();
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
                return None;
            }
        }
        if !spin_is_over {
            self.search.set_searching(available);
            threads::relax(self.has_own_core);
            return None;
        }
        let mut watched = self.counters[..self.standby_lanes].iter();
        if self.timeline.is_idle() && watched.any(|lane| lane.is_busy()) {
            self.idle_since = None;
            return None;
        }
        let share = if self.timeline.has_waiter { 64 } else { 8 };
        let timeout =
            (!self.timeline.is_idle()).then(|| (waited / share).clamp(MIN_SLEEP, MAX_SLEEP));
        if self.search.begin_sleep(available) {
            return Some(Sleep { available, timeout });
        }
        self.search.end_sleep(available);
        None
    }
}
