//! The handle on a running scheduler.

use std::task::{Poll, Waker};
use std::time::Instant;

use crossbeam::channel;

use super::background::{Hooks, SchedulerHandle};
use super::config::Config;
use super::counters::{LaneCounters, LaneCounts};
use super::drop_thread::DropThread;
use super::error::SubmitError;
use super::group::Group;
use super::lanes::LaneSet;
use super::request::Request;
use super::service::PoolMemory;
use super::task::{ReadyTasks, RemoteTask, Task};
use crate::backend::Memory;
use crate::sync::{Arc, CachePadded, Mutex, Weak};
use crate::threads::{self, WouldDeadlock};

/// A scheduler's statistics at one moment.
#[derive(Clone, Debug)]
pub struct SchedulerStats {
    /// The memory pool.
    pub pool: gpulanes_pool::Stats,
    /// How many tasks are admitted and not complete.
    pub pending_tasks: usize,
    /// How many of the pending tasks no lane has taken.
    pub queued_tasks: usize,
    /// The counts of each lane, by its number.
    pub lanes: Vec<LaneCounts>,
}

/// What the clones of a [`Scheduler`] share. No thread of the scheduler refers to it.
///
/// Every lease and future clones the handle. The alignment keeps those writes to the reference count
/// off the cache lines of these fields, which every submit reads.
#[repr(align(128))]
pub(super) struct Inner {
    pub(super) config: Config,
    /// The index of the device in its runtime.
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) is_gpu: bool,
    /// The admission lock, the status and the service thread, which background work needs too.
    pub(super) core: SchedulerHandle,
    pub(super) ready: Arc<ReadyTasks>,
    pub(super) counters: Arc<[CachePadded<LaneCounters>]>,
    pub(super) lanes: Arc<LaneSet>,
    pub(super) memory: Weak<Mutex<Box<dyn Memory>>>,
    pub(super) hooks: Arc<dyn Hooks>,
    pub(super) drop_thread: DropThread,
}

impl Drop for Inner {
    /// Closes the device. This only sends a request, so any thread may drop the last handle.
    fn drop(&mut self) {
        self.core.service.send(Request::Close);
    }
}

/// A backend with its pool, its workers and its service thread. The device closes when the last
/// clone is dropped.
#[derive(Clone)]
pub struct Scheduler(pub(super) Arc<Inner>);

impl Scheduler {
    /// The backend's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether the backend is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.0.is_gpu
    }

    /// The settings that the scheduler was started with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The index of the device in its runtime.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// Whether both are handles on the same scheduler.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A handle for background work.
    pub(crate) fn handle(&self) -> SchedulerHandle {
        self.0.core.clone()
    }

    /// Fails in a forked child of the process that started the device. Such a child may only drop its
    /// handles, so callers check this before anything that locks or waits.
    #[inline]
    pub fn check_process(&self) -> Result<(), SubmitError> {
        if self.0.core.status.process.is_current() { Ok(()) } else { Err(SubmitError::Forked) }
    }

    /// Fails if the device is lost or closed, or belongs to another process.
    pub fn health(&self) -> Result<(), SubmitError> {
        self.check_process()?;
        if self.0.core.admission.is_closed() {
            Err(SubmitError::Closed)
        } else {
            self.check_alive()
        }
    }

    /// Fails if the device is lost.
    pub(crate) fn check_alive(&self) -> Result<(), SubmitError> {
        self.0.core.status.check_alive()
    }

    /// Interrupts blocked submitters no later than `time`. Call it from each attempt.
    pub fn retry_by(&self, time: Instant) {
        self.0.core.service.set_alarm(time);
    }

    /// Makes blocked submitters try again.
    pub fn wake_submitters(&self) {
        self.0.core.wake_submitters();
    }

    /// Makes every blocked submitter of the runtime try again, even if it is not its turn.
    pub fn interrupt_submitters(&self) {
        if self.check_process().is_ok() {
            self.0.core.status.retry.interrupt();
        }
    }

    /// Whether `task` has completed. If it has not, `waker` is woken when it does.
    pub fn poll(&self, task: &Task, waker: &Waker) -> Poll<()> {
        task.poll(&self.0.ready, waker)
    }

    /// Call this before blocking until `task` is complete. If the device is idle, this thread issues the task
    /// itself, which is faster than waking a worker (rule 13).
    pub fn issue_if_lone(&self, task: &Task) {
        if self.check_process().is_ok() && threads::may_block().is_ok() {
            self.0.lanes.issue_if_lone(task);
        }
    }

    /// Wraps one of this device's tasks so that a task on any device can wait for it.
    pub fn remote(&self, task: Task) -> RemoteTask {
        RemoteTask { ready: self.0.ready.clone(), task }
    }

    /// The group's tasks that may be incomplete, oldest first, and the sequence number that the next
    /// task will get.
    pub fn pending_in(&self, group: &Group) -> (Vec<Task>, u64) {
        let state = self.0.core.admission.lock();
        let (mut tasks, end) = (state.pending_in(group), self.0.core.admission.next_sequence());
        drop(state);
        tasks.sort_unstable_by_key(Task::id);
        (tasks, end)
    }

    /// The current statistics.
    pub fn stats(&self) -> SchedulerStats {
        // While the lock is held, lanes can take only tasks that the state has already counted.
        let state = self.0.core.admission.lock();
        let lanes: Vec<_> = self.0.counters.iter().map(|lane| lane.read()).collect();
        let taken: u64 = lanes.iter().map(|lane| lane.tasks).sum();
        SchedulerStats {
            pool: state.pool.stats(),
            pending_tasks: state.pending(),
            queued_tasks: (self.0.core.admission.next_sequence() - taken) as usize,
            lanes,
        }
    }

    /// The pool's current statistics.
    pub fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.0.core.pool_stats()
    }

    /// Keeps the pool's pages from being freed when the device shuts down.
    pub fn keep_memory(&self) -> Result<PoolMemory, SubmitError> {
        self.0.memory.upgrade().map(PoolMemory).ok_or(SubmitError::Closed)
    }

    /// Gives up the memory that only makes things faster. Returns whether some of it is yet to be
    /// released, in which case [`Scheduler::retry_in_turn`] tries again once it is.
    pub fn evict_caches(&self) -> bool {
        self.0.hooks.evict_caches()
    }

    /// Evicts caches, gives unused pages back to the system, and returns how many bytes that was.
    pub fn trim(&self) -> Result<usize, WouldDeadlock> {
        threads::may_block()?;
        self.evict_caches();
        let (answer, bytes) = channel::bounded(1);
        self.0.core.service.send(Request::Trim(answer));
        Ok(bytes.recv().unwrap_or(0))
    }

    /// Refuses new tasks from now on. The pending tasks finish, and then everything is freed.
    pub fn close(&self) {
        self.0.core.admission.close();
        self.0.core.service.send(Request::Close);
    }

    /// Blocks until a closed device has freed everything. Returns false if `deadline` comes first.
    pub fn wait_for_end(&self, deadline: Option<Instant>) -> bool {
        self.0.core.service.wait_for_end(deadline)
    }

    /// Runs `job` on the thread that drops the owners of imported memory. If the process is exiting
    /// or is a forked child, the job is leaked instead.
    pub(crate) fn dispose(&self, job: impl FnOnce() + Send + 'static) {
        match self.0.core.status.is_exiting() || self.check_process().is_err() {
            true => std::mem::forget(job),
            false => self.0.drop_thread.run(job),
        }
    }
}
