//! One lane's stream and the work in flight on it: issuing tasks, recording events and completing
//! tasks.
#![allow(unsafe_code, reason = "launches the tasks under the contract of `Admit::commit`")]

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::chains::Chains;
use super::config::Config;
use super::context::WorkerContext;
use super::cost::{self, HEAVY, SHORT};
use super::counters::LaneCounters;
use super::failure::{Cause, DeviceLoss};
use super::finished::FinishedQueues;
use super::lane_stream::{Issuing, LaneStream};
use super::ready::Together;
use super::status::Status;
use super::task::{BatchId, Payload, ReadyTasks, Task};
use crate::backend::{EVENTS_PER_LANE, Op, Progress, Role, Stream};
use crate::error::{DeviceError, log_panic};
use crate::kernel::{LoadLock, LongWork};
use crate::sync::{Arc, CachePadded};
use crate::tensor::Operand;

/// A batch is closed at this many tasks or this much work. An event costs the host about as much as
/// a small launch, and the rest of the runtime learns of a whole batch at once.
const BATCH_TASKS: usize = 16;
const BATCH_COST: Duration = Duration::from_micros(150);
/// While this much work waits on the stream behind the running batch, the rest of a chain stays on
/// the host, where it can still be cancelled. It is many times a worker's longest sleep, so the
/// stream does not run dry.
const MAX_DEPTH: Duration = Duration::from_millis(8);
/// A busy lane wakes blocked submitters this many times for each queue's worth of tasks.
const REPORTS_PER_QUEUE: usize = 8;
/// How often a lane that has run out of events or staging memory checks whether some are free
/// again.
const STARVED_POLL: Duration = Duration::from_micros(20);

struct InFlight {
    task: Task,
    /// The op is kept until the work has finished, because it may own host data that the work uses.
    op: Arc<dyn Op>,
    was_launched: bool,
    is_heavy: bool,
    /// If this is not zero, the next two timestamps enclose the launch of so many tasks, from this one on.
    stamped_tasks: u32,
}

#[derive(Default)]
struct Batch {
    tasks: usize,
    cost: Duration,
    /// When the batch's first task without a declared cost was issued.
    timed_from: Option<Instant>,
}

pub(super) struct Timeline {
    ready: Arc<ReadyTasks>,
    finished: Arc<FinishedQueues>,
    status: Arc<Status>,
    lane: usize,
    role: Role,
    stream: LaneStream,
    config: Config,
    /// The counters of every lane, by its number.
    counters: Arc<[CachePadded<LaneCounters>]>,
    synchronous: bool,
    is_busy: bool,
    has_reported_suspects: bool,
    /// The tasks in flight in the order of issue: those of each of `batches`, then those of `open`.
    tasks: VecDeque<InFlight>,
    /// The batches whose event is recorded and has not been seen to finish, oldest first.
    batches: VecDeque<Batch>,
    /// The tasks that no event covers yet.
    open: Batch,
    /// The number of the latest complete batch.
    completed: u64,
    /// How many of `batches` are visible.
    visible: usize,
    /// The estimated cost of all tasks in flight.
    backlog: Duration,
    /// How many heavy tasks are in flight or being issued.
    heavy_tasks: usize,
    /// Only a GPU's lane for kernels has one. It counts as long work while heavy tasks are in flight.
    load_lock: Option<&'static LoadLock>,
    long_work: Option<LongWork>,
    /// How many tasks have completed since blocked submitters were last woken.
    unreported: usize,
    /// When the oldest batch was last seen unfinished.
    seen_running: Instant,
    /// The oldest batch's work started no earlier than this.
    earliest_start: Instant,
    /// For each other lane, the latest of its batches that this stream has waited for.
    waited: Vec<u64>,
    /// While this is present, it collects the wakers of the tasks that complete.
    held_wakers: Option<Vec<Waker>>,
    pub(super) chains: Chains,
    /// Whether someone waits for a task in flight. If so, events are recorded and polled without
    /// delay.
    pub(super) has_waiter: bool,
}

impl Timeline {
    pub(super) fn new(context: &WorkerContext, lane: usize, stream: Box<dyn Stream>) -> Self {
        let config = &context.config;
        Self {
            ready: context.ready.clone(),
            finished: context.finished.clone(),
            status: context.status.clone(),
            lane,
            role: config.lanes.role(lane),
            stream: LaneStream::new(context, lane, stream),
            config: config.clone(),
            counters: context.counters.clone(),
            synchronous: context.synchronous,
            is_busy: false,
            has_reported_suspects: false,
            tasks: VecDeque::new(),
            batches: VecDeque::new(),
            open: Batch::default(),
            completed: 0,
            visible: 0,
            backlog: Duration::ZERO,
            heavy_tasks: 0,
            load_lock: context.load_lock.filter(|_| config.lanes.role(lane) != Role::Copy),
            long_work: None,
            unreported: 0,
            seen_running: Instant::now(),
            earliest_start: Instant::now(),
            waited: vec![0; config.lanes.total()],
            held_wakers: None,
            chains: Chains::default(),
            has_waiter: false,
        }
    }

    /// Prepares the worker's thread to drive the stream.
    pub(super) fn attach(&mut self) {
        self.stream.call_or_lose_device(|stream| stream.attach());
    }

    /// Calls no waker until [`Timeline::release_wakers`]. A waker may run a listener, which must not run
    /// on a thread that could hold the user's locks (rule 13).
    pub(super) fn hold_wakers(&mut self) {
        self.held_wakers.get_or_insert_default();
    }

    pub(super) fn release_wakers(&mut self) {
        self.held_wakers.take().into_iter().for_each(wake_all);
    }

    pub(super) fn in_flight(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.batches.is_empty()
    }

    pub(super) fn has_short_backlog(&self) -> bool {
        self.backlog <= SHORT
    }

    /// Whether this lane is loaded, and another of its role is not (rule 4).
    pub(super) fn has_unloaded_peer(&self) -> bool {
        self.heavy_tasks > 0 && self.ready.loaded(self.role) < self.config.lanes.of(self.role)
    }

    /// Whether little work waits behind the oldest batch.
    pub(super) fn has_little_queued(&self) -> bool {
        self.backlog
            <= MAX_DEPTH + self.batches.front().map_or(Duration::ZERO, |oldest| oldest.cost)
    }

    /// Whether there are enough free events for another task: one before it, one after it and one
    /// to spare. This also keeps the stream well under the depth at which the driver blocks its
    /// caller.
    pub(super) fn has_free_events(&self) -> bool {
        self.batches.len() + 3 <= EVENTS_PER_LANE
    }

    /// Puts `tasks` on the stream, and returns their estimated cost. The lane must be on no chain, and is
    /// on those of `tasks` afterwards. Several tasks are launched together.
    pub(super) fn issue(&mut self, tasks: Together<Task>) -> Duration {
        let tasks = Together::from_iter(tasks.into_iter().map(|task| self.stream.prepare(task)));
        let cost = tasks.iter().map(|it| it.cost).sum();
        self.set_heavy_tasks(self.heavy_tasks + tasks.iter().filter(|it| it.cost > HEAVY).count());
        self.counters[self.lane].count_tasks(tasks.len());
        self.set_busy(true);
        if cost > SHORT {
            // Earlier tasks must not share an event with this one, or they would wait for it.
            self.close_batch();
        }
        if cost > SHORT
            || self.synchronous
            || self.unreported > self.config.queue_capacity / REPORTS_PER_QUEUE
        {
            self.report_completions();
        }
        if tasks.iter().any(|it| it.is_timed) {
            self.open.timed_from.get_or_insert_with(Instant::now);
        }
        for predecessor in tasks.iter().flat_map(|it| &it.payload.waits) {
            self.wait_for(predecessor.batch());
        }
        let is_traced = tasks.iter().any(|it| it.task.is_traced());
        self.stamp_if(is_traced);
        self.launch(&tasks);
        self.stamp_if(is_traced);
        let mut stamped_tasks = if is_traced { tasks.len() as u32 } else { 0 };

        let (batch, mut has_waiter) =
            (BatchId { lane: self.lane, number: self.next_batch() }, false);
        self.open.tasks += tasks.len();
        self.open.cost += cost;
        self.backlog += cost;
        for Issuing { task, payload: Payload { op, .. }, was_launched, cost, .. } in tasks {
            let (successor, is_awaited) = task.set_issued(batch);
            has_waiter |= is_awaited;
            self.chains.push(task.clone(), successor.filter(Task::unblock));
            let (is_heavy, stamped_tasks) = (cost > HEAVY, std::mem::take(&mut stamped_tasks));
            self.tasks.push_back(InFlight { task, op, was_launched, is_heavy, stamped_tasks });
        }
        self.has_waiter |= has_waiter;
        let full = self.open.tasks >= BATCH_TASKS || self.open.cost >= BATCH_COST;
        if has_waiter || full || self.synchronous {
            self.close_batch();
            if self.synchronous || self.batches.len() > 1 {
                self.poll();
            }
        }
        cost
    }

    /// Records an event after the tasks that no event covers yet, if there are any.
    pub(super) fn close_batch(&mut self) {
        if self.open.tasks > 0 {
            self.record();
        }
    }

    /// Completes the batches that have finished, and returns whether there were any.
    pub(super) fn poll(&mut self) -> bool {
        let before = self.completed;
        while !self.batches.is_empty() {
            let event = event_of(self.completed + 1);
            match self.stream.call_or_lose_device(|stream| stream.is_finished(event)) {
                Some(false) => {
                    self.seen_running = Instant::now();
                    break;
                }
                Some(true) => self.complete_oldest(None),
                None => {
                    self.report_suspects();
                    self.complete_oldest(self.status.lost().cloned().as_ref());
                }
            }
        }
        if self.completed == before {
            return false;
        }
        self.update_visible();
        self.has_waiter &= !self.tasks.is_empty();
        true
    }

    /// The worker calls this when it has nothing to issue just now.
    pub(super) fn pause(&mut self) {
        self.report_completions();
        self.report_suspects();
        self.set_busy(!self.is_idle());
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.counters[self.lane].set_busy(is_busy);
        }
    }

    fn set_heavy_tasks(&mut self, count: usize) {
        let was_loaded = std::mem::replace(&mut self.heavy_tasks, count) > 0;
        if was_loaded != (count > 0) {
            self.ready.set_loaded(self.role, count > 0);
            self.long_work = self.load_lock.filter(|_| count > 0).map(LoadLock::begin_long_work);
        }
    }

    /// Wakes blocked submitters if tasks have completed. Waking one costs as much as a launch, so a
    /// busy lane reports many completions at once. It always reports before it waits or starts long
    /// work.
    fn report_completions(&mut self) {
        if std::mem::take(&mut self.unreported) > 0 {
            self.status.wake_submitters();
        }
    }

    /// If the device is lost, reports this lane's tasks in flight as suspects. It does so only
    /// once.
    fn report_suspects(&mut self) {
        if let Some(loss) = self.status.lost()
            && !std::mem::replace(&mut self.has_reported_suspects, true)
        {
            let launched = self.tasks.iter().filter(|entry| entry.was_launched);
            loss.report_suspects(launched.map(|entry| entry.task.label(entry.op.name())));
        }
    }

    /// Launches those of `tasks` that are not skipped, and records their failures.
    fn launch(&mut self, tasks: &[Issuing]) {
        // SAFETY: as in `launch_alone`.
        let live = unsafe { self.stream.poison_live(tasks) };
        if let [Issuing { task, payload, .. }] = live[..] {
            let outcome = self.launch_alone(&*payload.op, &task.0.operands);
            outcome.unwrap_or_else(|cause| self.stream.fail(task, &*payload.op, cause));
        } else if !live.is_empty() {
            // SAFETY: as in `launch_alone`, for each task. They were all ready at once, so no edge leads
            // from one to another, and they do not conflict.
            unsafe { self.stream.launch_together(&live) };
        }
    }

    fn launch_alone(&mut self, op: &dyn Op, operands: &[Operand]) -> Result<(), Cause> {
        let mut resume = 0;
        loop {
            // SAFETY: the caller of `Admit::commit` promised the right operands and an edge for
            // every conflict. Each edge is now stream order, an event wait or a completion, and the
            // task holds its blocks until it completes.
            let launch = |stream: &mut dyn Stream| unsafe { stream.launch(op, operands, resume) };
            match self.stream.call_for_task(launch)? {
                Progress::Issued => return Ok(()),
                Progress::Until(point) => {
                    resume = point;
                    self.record();
                    self.poll();
                }
                Progress::Blocked => {
                    self.close_batch();
                    self.await_completion();
                }
            }
            while !self.has_free_events() {
                self.await_completion();
            }
        }
    }

    /// Blocks until a batch completes. Only a task that needs staging memory gets here, and it has to wait for this
    /// lane's earlier work anyway.
    fn await_completion(&mut self) {
        self.report_completions();
        while !self.batches.is_empty() && !self.poll() {
            std::thread::sleep(STARVED_POLL);
        }
    }

    fn stamp_if(&mut self, is_traced: bool) {
        if is_traced {
            self.stream.call_or_lose_device(|stream| stream.stamp());
        }
    }

    /// Adds the traced tasks among the oldest `count`, which have finished, to the trace. Tasks that were
    /// launched together get equal slices of their time, so that those of one lane never overlap.
    fn log_times(&mut self, count: usize) {
        for (first, &InFlight { stamped_tasks, .. }) in self.tasks.range(..count).enumerate() {
            let take_stamps = |it: &mut dyn Stream| Ok((it.take_stamp()?, it.take_stamp()?));
            if stamped_tasks > 0
                && let Some((start, end)) = self.stream.call_or_lose_device(take_stamps)
            {
                let slice = (end - start) / stamped_tasks;
                for (InFlight { task, op, .. }, at) in
                    self.tasks.range(first..).zip(0..stamped_tasks)
                {
                    task.log(op.name(), start + slice * at, start + slice * (at + 1));
                }
            }
        }
    }

    fn wait_for(&mut self, BatchId { lane, number: batch }: BatchId) {
        if lane == self.lane
            || self.waited[lane] >= batch
            || self.ready.mailbox(lane).completed() >= batch
        {
            return;
        }
        self.waited[lane] = batch;
        // If the batch completes just now and its event is recorded again, this waits for later
        // work that is already on that stream. Such a wait is needless, but it is correct and it
        // cannot deadlock.
        self.stream.call_or_lose_device(|stream| stream.wait(lane, event_of(batch)));
    }

    fn record(&mut self) {
        debug_assert!(self.batches.len() < EVENTS_PER_LANE);
        let event = event_of(self.next_batch());
        self.stream.call_or_lose_device(|stream| stream.record(event));
        self.batches.push_back(std::mem::take(&mut self.open));
        self.update_visible();
    }

    /// Makes each batch visible that has little work ahead of its event (rule 3).
    fn update_visible(&mut self) {
        if self.config.serial {
            return;
        }
        // A cost estimate assumes that the task has the device to itself.
        let loaded_lanes =
            if self.heavy_tasks > 0 { self.ready.loaded(self.role) as u32 } else { 1 };
        let (mut ahead, mut first_task) = (Duration::ZERO, 0);
        for index in 0..self.batches.len() {
            ahead += self.batches[index].cost;
            if ahead * loaded_lanes > SHORT {
                break;
            }
            let tasks = first_task..first_task + self.batches[index].tasks;
            first_task = tasks.end;
            if index == self.visible {
                self.make_visible(tasks);
            }
        }
    }

    fn make_visible(&mut self, tasks: std::ops::Range<usize>) {
        self.visible += 1;
        for entry in self.tasks.range(tasks) {
            for successor in entry.task.set_visible() {
                successor.release(&self.ready);
            }
        }
    }

    fn complete_oldest(&mut self, lost: Option<&Arc<DeviceLoss>>) {
        let Some(batch) = self.batches.pop_front() else {
            return;
        };
        self.completed += 1;
        self.ready.mailbox(self.lane).set_completed(self.completed);
        self.backlog -= batch.cost;
        self.unreported += batch.tasks;
        self.update_cost_estimates(&batch);
        self.log_times(batch.tasks);
        if self.visible == 0 {
            self.make_visible(0..batch.tasks);
        }
        self.visible -= 1;
        if batch.tasks == self.tasks.len() {
            self.chains.leave_idle(&self.ready);
        }
        for _ in 0..batch.tasks {
            let InFlight { task, op, was_launched, is_heavy, .. } =
                self.tasks.pop_front().expect("a batch's tasks are in flight");
            self.set_heavy_tasks(self.heavy_tasks - usize::from(is_heavy));
            if let Some(loss) = lost {
                self.stream.fail(&task, &*op, Cause::Lost(loss.clone()));
                let has_stopped =
                    self.synchronous || matches!(loss.error, DeviceError::Fatal { .. });
                if was_launched && !has_stopped {
                    // The task's work may still be running, and nobody will learn when it ends.
                    std::mem::forget(op.clone());
                }
            }
            // Because of this order, a waiter finds the op's data dropped and the task's memory
            // returned.
            let mut op = Some(op);
            log_panic(|| drop(op.take_if(|op| !op.allows_deferred_drop())));
            self.finished.push(task.id().shard, task.id().slot, op);
            match &mut self.held_wakers {
                Some(held) => held.extend(task.set_complete()),
                None => wake_all(task.set_complete()),
            }
        }
    }

    /// Updates the measured cost of a task that had its batch to itself. If a larger batch overran,
    /// nobody knows which task was slow, so all of them count as long again and get a batch each
    /// the next time.
    fn update_cost_estimates(&mut self, batch: &Batch) {
        // A batch that is seen late must not make the next one look short.
        let earliest_start = std::mem::replace(&mut self.earliest_start, self.seen_running);
        let Some(issued) = batch.timed_from else {
            return;
        };
        let took = issued.max(earliest_start).elapsed();
        let ran = (self.tasks.range(..batch.tasks)).filter(|entry| entry.task.failure().is_none());
        for timing in ran.filter_map(|entry| entry.op.timing()) {
            if batch.tasks == 1 {
                cost::observe(timing, took);
            } else if cost::overruns(took, batch.cost) {
                timing.clear();
            }
        }
    }

    fn next_batch(&self) -> u64 {
        self.completed + self.batches.len() as u64 + 1
    }
}

fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        log_panic(|| waker.wake());
    }
}

fn event_of(batch: u64) -> usize {
    (batch % EVENTS_PER_LANE as u64) as usize
}
