//! One lane's stream and the work in flight on it: issue, events and completion.
#![allow(unsafe_code, reason = "launches the tasks that the admission vouched for")]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::board::Board;
use super::cost::{self, LONG, SHORT, SIZEABLE};
use super::failure::Cause;
use super::handle::{Config, Shared};
use super::loss::DeviceLoss;
use super::meter::Meter;
use super::task::{Payload, Stamp, Task};
use crate::backend::{EVENTS_PER_LANE, Op, Progress, Role, Stream};
use crate::error::{DeviceError, guarded, shielded};
use crate::sync::Arc;

/// A batch is marked at this many tasks or this much work. An event costs the host about as much as
/// a small launch, and a batch is what the rest of the runtime learns about at once.
const BATCH_TASKS: usize = 16;
const BATCH_COST: Duration = Duration::from_micros(150);
/// A chain stays on the host, where it can be cancelled, while this much work waits on the stream
/// behind what is running. It outlasts the longest nap of a worker many times.
const DEEP: Duration = Duration::from_millis(8);
/// A busy lane wakes blocked submitters this many times for each queue's worth of tasks.
const ANNOUNCEMENTS: usize = 8;
/// How often a lane that has run out of events or staging memory looks for some.
const STARVED_POLL: Duration = Duration::from_micros(20);

struct InFlight {
    task: Task,
    /// Kept until the work has finished, with the host data that it may own.
    op: Arc<dyn Op>,
    was_launched: bool,
    is_sizeable: bool,
}

#[derive(Default)]
struct Batch {
    tasks: usize,
    cost: Duration,
    /// When its first task of undeclared cost was issued.
    timed_from: Option<Instant>,
}

pub(super) struct Timeline<'a> {
    board: &'a Board,
    lane: usize,
    role: Role,
    stream: &'a mut dyn Stream,
    config: &'a Config,
    meter: &'a Meter,
    /// The index of the device in its runtime.
    device: usize,
    synchronous: bool,
    is_busy: bool,
    has_testified: bool,
    /// In issue order: the tasks of each of `marks`, then those of `open`.
    tasks: VecDeque<InFlight>,
    marks: VecDeque<Batch>,
    open: Batch,
    /// The number of the latest complete mark.
    completed: u64,
    /// How many of `marks` are visible.
    visible: usize,
    backlog: Duration,
    /// How many sizeable tasks are in flight or being issued.
    sizeable: usize,
    /// Complete tasks that blocked submitters have not been told of.
    unannounced: usize,
    /// When the oldest mark was last seen unfinished.
    seen_running: Instant,
    /// The oldest mark's work started no earlier than this.
    earliest_start: Instant,
    /// The latest mark of each lane that this stream has waited for.
    waited: Vec<u64>,
    /// The last task issued, until it completes or the lane leaves its chain.
    tail: Option<Task>,
    /// Someone waits for a task in flight, so events are recorded and polled without delay.
    pub(super) watched: bool,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(shared: &'a Shared, lane: usize, stream: &'a mut dyn Stream) -> Self {
        let config = &shared.config;
        let mut timeline = Self {
            board: &shared.board,
            lane,
            role: config.lanes.role(lane),
            stream,
            config,
            meter: &shared.meters[lane],
            device: shared.index,
            synchronous: shared.synchronous,
            is_busy: false,
            has_testified: false,
            tasks: VecDeque::new(),
            marks: VecDeque::new(),
            open: Batch::default(),
            completed: 0,
            visible: 0,
            backlog: Duration::ZERO,
            sizeable: 0,
            unannounced: 0,
            seen_running: Instant::now(),
            earliest_start: Instant::now(),
            waited: vec![0; config.lanes.total()],
            tail: None,
            watched: false,
        };
        timeline.essential(|stream| stream.attach());
        timeline
    }

    pub(super) fn in_flight(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.marks.is_empty()
    }

    pub(super) fn has_short_backlog(&self) -> bool {
        self.backlog <= SHORT
    }

    /// Whether this lane is loaded, and another of its role is not (rule 4).
    pub(super) fn has_lighter_peer(&self) -> bool {
        self.sizeable > 0 && self.board.loaded(self.role) < self.config.lanes.of(self.role)
    }

    /// Whether little work waits behind the oldest mark.
    pub(super) fn is_shallow(&self) -> bool {
        self.backlog <= DEEP + self.marks.front().map_or(Duration::ZERO, |oldest| oldest.cost)
    }

    /// Whether there are events for another task: one before it, one after, and one to spare. This
    /// also keeps the stream well under the depth at which the driver blocks its caller.
    pub(super) fn has_room(&self) -> bool {
        self.marks.len() + 3 <= EVENTS_PER_LANE
    }

    pub(super) fn tail(&self) -> Option<&Task> {
        self.tail.as_ref()
    }

    /// Ends the current chain here. `heir` is one that was ready to continue it.
    pub(super) fn leave_chain(&mut self, heir: Option<Task>) {
        match (self.tail.take(), heir) {
            (Some(tail), heir) => {
                if let Some(heir) = tail.leave_tail().or(heir) {
                    self.board.disinherit(&tail, heir);
                }
            }
            (None, Some(heir)) => self.board.enqueue(heir),
            (None, None) => {}
        }
    }

    /// Puts `task` on the stream. Returns its estimated cost, and its heir if that is ready.
    pub(super) fn issue(&mut self, task: Task) -> (Duration, Option<Task>) {
        // An old tail either has this task as its heir, or has been left.
        self.tail = None;
        let payload = task.take_payload();
        let excuse = self.excuse(&task, &payload);
        let was_launched = excuse.is_none();
        let declared = if was_launched { task.0.cost } else { Some(Duration::ZERO) };
        let cost = (declared.or_else(|| payload.op.timing().map(cost::estimate)))
            .map_or(LONG, |cost| cost.min(LONG));
        let is_sizeable = cost > SIZEABLE;
        self.set_sizeable(self.sizeable + usize::from(is_sizeable));
        self.meter.count_task();
        self.set_busy(true);
        if cost > SHORT {
            // Earlier tasks must not share an event with this one, or they would wait for it.
            self.mark();
        }
        if cost > SHORT
            || self.synchronous
            || self.unannounced > self.config.queue_capacity / ANNOUNCEMENTS
        {
            self.announce();
        }
        if declared.is_none() {
            self.open.timed_from.get_or_insert_with(Instant::now);
        }
        for predecessor in &payload.waits {
            self.wait_for(predecessor.stamp());
        }
        self.note_time(&task);
        if let Err(cause) = excuse.map_or_else(|| self.run(&task, &*payload.op), Err) {
            self.fail(&task, &*payload.op, cause);
        }
        self.note_time(&task);

        let (heir, watched) = task.set_issued(Stamp { lane: self.lane, mark: self.next_mark() });
        let heir = heir.filter(Task::unblock);
        self.tail = Some(task.clone());
        self.tasks.push_back(InFlight { task, op: payload.op, was_launched, is_sizeable });
        self.open.tasks += 1;
        self.open.cost += cost;
        self.backlog += cost;
        self.watched |= watched;
        let full = self.open.tasks >= BATCH_TASKS || self.open.cost >= BATCH_COST;
        if watched || full || self.synchronous {
            self.mark();
            if self.synchronous || self.marks.len() > 1 {
                self.poll();
            }
        }
        (cost, heir)
    }

    /// Covers the tasks that no event covers yet.
    pub(super) fn mark(&mut self) {
        if self.open.tasks > 0 {
            self.record();
        }
    }

    /// Completes the marks that have finished, and returns whether there were any.
    pub(super) fn poll(&mut self) -> bool {
        let before = self.completed;
        while !self.marks.is_empty() {
            let event = event_of(self.completed + 1);
            match self.essential(|stream| stream.is_finished(event)) {
                Some(false) => {
                    self.seen_running = Instant::now();
                    break;
                }
                Some(true) => self.complete_oldest(None),
                None => {
                    self.testify();
                    self.complete_oldest(self.board.lost());
                }
            }
        }
        if self.completed == before {
            return false;
        }
        self.reveal_short();
        self.watched &= !self.tasks.is_empty();
        true
    }

    /// The worker has nothing to issue just now.
    pub(super) fn pause(&mut self) {
        self.announce();
        self.testify();
        self.set_busy(!self.is_idle());
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.meter.set_busy(is_busy);
        }
    }

    fn set_sizeable(&mut self, count: usize) {
        let was_loaded = std::mem::replace(&mut self.sizeable, count) > 0;
        if was_loaded != (count > 0) {
            self.board.set_loaded(self.role, count > 0);
        }
    }

    /// Tells blocked submitters of the tasks that have completed. Waking one costs as much as a
    /// launch, so a busy lane tells of many at once, but never waits or starts long work before it has.
    fn announce(&mut self) {
        if std::mem::take(&mut self.unannounced) > 0 {
            self.board.retry.notify();
        }
    }

    /// If the device is lost, names the tasks in flight as suspects, once.
    fn testify(&mut self) {
        if let Some(loss) = self.board.lost()
            && !std::mem::replace(&mut self.has_testified, true)
        {
            let launched = self.tasks.iter().filter(|entry| entry.was_launched);
            loss.testify(launched.map(|entry| entry.task.label(entry.op.name())));
        }
    }

    /// Why `task` is not to run, if it is not.
    fn excuse(&self, task: &Task, payload: &Payload) -> Option<Cause> {
        let failed_input = || payload.sources.iter().find_map(Task::failure);
        (self.check_alive().err())
            .or_else(|| task.called_off())
            .or_else(|| failed_input().map(|failure| Cause::Input(failure.origin())))
    }

    fn fail(&self, task: &Task, op: &dyn Op, cause: Cause) {
        if task.failure().is_none() {
            self.meter.count_failure(&cause);
            task.fail(self.device, op.name(), cause);
        }
    }

    fn run(&mut self, task: &Task, op: &dyn Op) -> Result<(), Cause> {
        // An event wait may have failed just now.
        self.check_alive()?;
        let operands = &task.0.operands;
        if self.config.poison {
            for operand in operands.iter().filter(|operand| operand.fresh) {
                // SAFETY: as for the launch below, and a fresh operand is dense and written.
                self.attempt(|stream| unsafe { stream.poison(operand) })?;
            }
        }
        let mut resume = 0;
        loop {
            // SAFETY: `Admission::commit` was promised the right operands and an edge for every
            // conflict. Each edge is now stream order, an event wait or a completion, and the task
            // holds its blocks until it completes.
            match self.attempt(|stream| unsafe { stream.launch(op, operands, resume) })? {
                Progress::Issued => return Ok(()),
                Progress::Until(point) => {
                    resume = point;
                    self.record();
                    self.poll();
                }
                Progress::Starved => {
                    self.mark();
                    self.await_completion();
                }
            }
            while !self.has_room() {
                self.await_completion();
            }
            self.check_alive()?;
        }
    }

    /// Only a transfer in mid-course gets here, on a lane that could take nothing else anyway.
    fn await_completion(&mut self) {
        while !self.marks.is_empty() && !self.poll() {
            std::thread::sleep(STARVED_POLL);
        }
    }

    fn note_time(&mut self, task: &Task) {
        if task.is_traced() {
            self.essential(|stream| stream.stamp());
        }
    }

    /// Logs the traced ones among the oldest `count` tasks, which have finished.
    fn log_times(&mut self, count: usize) {
        for index in 0..count {
            if self.tasks[index].task.is_traced()
                && let Some((start, end)) =
                    self.essential(|stream| Ok((stream.take_stamp()?, stream.take_stamp()?)))
            {
                let InFlight { task, op, .. } = &self.tasks[index];
                task.log(op.name(), start, end);
            }
        }
    }

    fn wait_for(&mut self, Stamp { lane, mark }: Stamp) {
        if lane == self.lane || self.waited[lane] >= mark || self.board.completed(lane) >= mark {
            return;
        }
        self.waited[lane] = mark;
        // Should the mark complete just now and its event be recorded anew, this waits for later
        // work that is already on that stream. That is needless, but it is neither wrong nor stuck.
        self.essential(|stream| stream.wait(lane, event_of(mark)));
    }

    fn record(&mut self) {
        debug_assert!(self.marks.len() < EVENTS_PER_LANE);
        let event = event_of(self.next_mark());
        self.essential(|stream| stream.record(event));
        self.marks.push_back(std::mem::take(&mut self.open));
        self.reveal_short();
    }

    /// Makes the marks visible that have little work up to them (rule 3).
    fn reveal_short(&mut self) {
        if self.config.serial {
            return;
        }
        // Estimates are for work that has the device to itself.
        let sharers = if self.sizeable > 0 { self.board.loaded(self.role) as u32 } else { 1 };
        let (mut ahead, mut first_task) = (Duration::ZERO, 0);
        for index in 0..self.marks.len() {
            ahead += self.marks[index].cost;
            if ahead * sharers > SHORT {
                break;
            }
            let tasks = first_task..first_task + self.marks[index].tasks;
            first_task = tasks.end;
            if index == self.visible {
                self.reveal(tasks);
            }
        }
    }

    fn reveal(&mut self, tasks: std::ops::Range<usize>) {
        self.visible += 1;
        for entry in self.tasks.range(tasks) {
            for follower in entry.task.set_visible() {
                self.board.release(follower);
            }
        }
    }

    fn complete_oldest(&mut self, lost: Option<&Arc<DeviceLoss>>) {
        let Some(batch) = self.marks.pop_front() else {
            return;
        };
        self.completed += 1;
        self.board.set_completed(self.lane, self.completed);
        self.backlog -= batch.cost;
        self.unannounced += batch.tasks;
        self.learn_costs(&batch);
        self.log_times(batch.tasks);
        if self.visible == 0 {
            self.reveal(0..batch.tasks);
        }
        self.visible -= 1;
        if batch.tasks == self.tasks.len() {
            self.leave_chain(None);
        }
        for _ in 0..batch.tasks {
            let InFlight { task, op, was_launched, is_sizeable } =
                self.tasks.pop_front().expect("a mark's tasks are in flight");
            self.set_sizeable(self.sizeable - usize::from(is_sizeable));
            if let Some(loss) = lost {
                self.fail(&task, &*op, Cause::Lost(loss.clone()));
                let is_dead = self.synchronous || matches!(loss.error, DeviceError::Fatal { .. });
                if was_launched && !is_dead {
                    // Its work may still be running, and nobody will learn when that ends.
                    std::mem::forget(op.clone());
                }
            }
            // In this order, a waiter finds the op's data dropped and the task's memory returned.
            let mut op = Some(op);
            shielded(|| drop(op.take_if(|op| !op.is_inert())));
            self.board.return_finished(&task, op);
            for waker in task.set_complete() {
                shielded(|| waker.wake());
            }
        }
    }

    /// Times a task that had its mark to itself. In a batch that overran, nobody knows which task
    /// was slow, so all count as long again and get a mark each.
    fn learn_costs(&mut self, batch: &Batch) {
        // A mark that is seen late must not make the next one look short.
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

    fn next_mark(&self) -> u64 {
        self.completed + self.marks.len() as u64 + 1
    }

    fn check_alive(&self) -> Result<(), Cause> {
        (self.board.lost()).map_or(Ok(()), |loss| Err(Cause::Lost(loss.clone())))
    }

    /// Makes a call whose failure is the task's own, unless it is fatal.
    fn attempt<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Stream) -> Result<T, DeviceError>,
    ) -> Result<T, Cause> {
        guarded(|| call(self.stream)).map_err(|error| match error {
            DeviceError::Fatal { .. } => Cause::Lost(self.board.lose(error).clone()),
            _ => Cause::Own(error),
        })
    }

    /// Makes a call without which no order can be kept. Returns `None` if the device is lost.
    fn essential<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Stream) -> Result<T, DeviceError>,
    ) -> Option<T> {
        if self.board.lost().is_some() {
            return None;
        }
        (guarded(|| call(self.stream)).map_err(|error| self.board.lose(error))).ok()
    }
}

fn event_of(mark: u64) -> usize {
    (mark % EVENTS_PER_LANE as u64) as usize
}
