//! The handle on a running dispatcher, and its start and end.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Sender};
use gpulanes_pool::{BlockId, Pool};

use super::admission::{Admission, SubmitError};
use super::board::Board;
use super::borrow::BorrowedBlock;
use super::cache_lines::RefCountPadding;
use super::disposal::Disposal;
use super::failure::Group;
use super::keeper::{Chore, Keeper, PoolMemory};
use super::ledger::{Ledger, LedgerGuard, Remains};
use super::meter::{LaneCounts, Meter};
use super::remote::RemoteTask;
use super::signal::RetrySignal;
use super::task::{Priority, Task};
use super::worker::Worker;
use crate::backend::{Backend, Lanes, Memory};
use crate::cuda;
use crate::error::{DeviceError, shielded};
use crate::sync::handshake::Parker;
use crate::sync::{Arc, CachePadded, Condvar, Mutex, SegQueue, Weak};
use crate::threads::{self, WouldDeadlock};

/// How often a thread with a core of its own tries the admission lock before it sleeps.
const LOCK_TRIES: usize = 300;

/// How a device is to run.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its lanes.
    pub lanes: Lanes,
    /// The most memory that its pool may map, if not the backend's default.
    pub memory_limit: Option<usize>,
    /// How many tasks may be pending.
    pub queue_capacity: usize,
    /// Each task starts only when the one before has completed.
    pub serial: bool,
    /// Fresh blocks are filled with NaN before their first task.
    pub poison: bool,
}

impl Config {
    /// How many transfers between devices may take their place together with one task.
    pub const MAX_TRANSFERS: usize = 256;

    /// A task is admitted while fewer than this many are pending.
    pub(super) fn capacity(&self, priority: Priority, use_reserve: bool) -> usize {
        self.queue_capacity
            * match priority {
                Priority::Normal => 1 + usize::from(use_reserve),
                Priority::Urgent => 3,
            }
    }
}

/// A device's counts at one moment.
#[derive(Clone, Debug)]
pub struct SchedulerStats {
    /// Its memory.
    pub pool: gpulanes_pool::Stats,
    /// Tasks submitted and not complete.
    pub pending_tasks: usize,
    /// Those among them that no lane has taken.
    pub queued_tasks: usize,
    /// By the number of the lane.
    pub lanes: Vec<LaneCounts>,
}

/// What the layers above the scheduler do when it runs short of memory or shuts down.
///
/// An implementation must not own a [`Scheduler`], which would then never close.
pub(crate) trait Hooks: Send + Sync + 'static {
    /// Gives up the pool memory that only makes things faster. Returns whether some of it is yet to
    /// be released, in which case blocked submitters must be woken once it is.
    fn evict_caches(&self) -> bool;

    /// Stops and joins background threads, and drops plans and graph instances. It is called once,
    /// after the last task has completed and before the streams are dropped.
    fn stop(&self);

    /// Frees what had to outlive the streams, such as loaded kernels. The memory and the backend are
    /// dropped afterwards. It is not called if the process is exiting.
    fn release(&self);
}

/// What the handles and the threads of one device share.
pub(super) struct Shared {
    pub(super) config: Config,
    /// Its number in its runtime.
    pub(super) index: usize,
    pub(super) board: Arc<Board>,
    pub(super) meters: Vec<CachePadded<Meter>>,
    /// The earliest deadline of a blocked submitter.
    pub(super) alarm: Mutex<Option<Instant>>,
    memory_limit: usize,
    /// Blocks whose lease was dropped and whether they were cached, until the ledger catches up.
    pub(super) dropped: SegQueue<(BlockId, bool)>,
    pub(super) base: usize,
    memory: Weak<Mutex<Box<dyn Memory>>>,
    pub(super) synchronous: bool,
    ledger: Mutex<CachePadded<Ledger>>,
    chores: Sender<Chore>,
    disposal: Disposal,
    name: String,
    is_gpu: bool,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

impl Shared {
    /// Takes the admission lock.
    pub(super) fn ledger(&self) -> LedgerGuard<'_> {
        let mut ledger = self.lagging_ledger();
        ledger.catch_up(self, &mut Remains::default());
        ledger
    }

    /// The same, but it may count complete tasks as pending.
    pub(super) fn lagging_ledger(&self) -> LedgerGuard<'_> {
        let mut ledger = self.ledger.try_lock().unwrap_or_else(|| self.contend_for_ledger());
        ledger.release_dropped(self);
        ledger
    }

    /// A submit holds the lock for a microsecond or two, and a sleep costs far more than that.
    #[cold]
    fn contend_for_ledger(&self) -> LedgerGuard<'_> {
        let tries = if threads::has_cores_for(self.config.lanes.total()) { LOCK_TRIES } else { 0 };
        let try_again = |_| {
            (0..8).for_each(|_| std::hint::spin_loop());
            self.ledger.try_lock()
        };
        (0..tries).find_map(try_again).unwrap_or_else(|| self.ledger.lock())
    }

    fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.ledger().pool.stats()
    }

    /// Fails if it will take no more tasks.
    pub(super) fn check_open(&self, ledger: &Ledger) -> Result<(), SubmitError> {
        if ledger.closed { Err(SubmitError::Closed) } else { self.check_alive() }
    }

    fn check_alive(&self) -> Result<(), SubmitError> {
        self.board.lost().map_or(Ok(()), |loss| Err(SubmitError::Lost(loss.clone())))
    }

    pub(super) fn assign(&self, chore: Chore) {
        // A keeper that has ended has nothing left to map, trim or close.
        drop(self.chores.send(chore));
    }
}

impl cuda::StopAtExit for Shared {
    fn abandon(&self) {
        self.board.lose(DeviceError::Exiting);
        self.assign(Chore::Close);
    }

    fn await_end(&self, timeout: Duration) {
        (self.ended).wait_while_for(&mut self.has_ended.lock(), |ended| !*ended, timeout);
    }
}

/// A handle for background work. Unlike a [`Scheduler`], it does not keep the device open.
#[derive(Clone)]
pub(crate) struct SchedulerHandle(pub(super) Arc<Shared>);

impl SchedulerHandle {
    /// Makes blocked submitters try again. Call it after finishing what they may be waiting for.
    pub(crate) fn wake_submitters(&self) {
        self.0.board.retry.notify();
    }

    /// Whether the device has been closed or lost, and so admits no more tasks.
    pub(crate) fn is_closing(&self) -> bool {
        self.0.check_open(&self.0.ledger()).is_err()
    }

    /// The pool's current statistics.
    pub(crate) fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.0.pool_stats()
    }

    /// The most bytes that the pool may map.
    pub(crate) fn memory_limit(&self) -> usize {
        self.0.memory_limit
    }

    /// Borrows `bytes` from the pool, blocking while pages are mapped. Returns `None` if the bytes
    /// are not free now or the device is closing.
    pub(crate) fn borrow_block(&self, bytes: usize) -> Option<BorrowedBlock<'_>> {
        BorrowedBlock::new(&self.0, bytes)
    }
}

/// Closes the device when the last handle goes. It only signals, so any thread may drop it.
#[repr(C)]
struct Owner {
    _padding: RefCountPadding,
    shared: Arc<Shared>,
    hooks: Arc<dyn Hooks>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.assign(Chore::Close);
    }
}

/// A backend with its pool, its workers and its dispatcher running.
#[derive(Clone)]
pub struct Scheduler(Arc<Owner>);

impl Scheduler {
    /// Starts the threads of a runtime's device number `index`. On failure, all that was made is freed.
    pub(crate) fn start<H: Hooks>(
        backend: Arc<dyn Backend>,
        config: Config,
        index: usize,
        retry: RetrySignal,
        make_hooks: impl FnOnce(SchedulerHandle) -> Result<H, DeviceError>,
    ) -> Result<(Self, Arc<H>), DeviceError> {
        let page = backend.page_size();
        let limit = (config.memory_limit).unwrap_or_else(|| backend.default_memory_limit());
        if limit < page {
            return Err(DeviceError::Unsupported(format!(
                "a memory limit of {limit} bytes is less than one page of {page} bytes"
            )));
        }
        let memory = backend.reserve(Pool::address_range(limit, page))?;
        let (base, memory) = (memory.base(), PoolMemory(Arc::new(Mutex::new(memory))));
        let streams = backend.open_streams(config.lanes)?;
        let parkers: Vec<_> = streams.iter().map(|_| Parker::new()).collect();
        let (chores, keeper_chores) = channel::unbounded();
        let most_tasks = [Priority::Normal, Priority::Urgent]
            .map(|priority| config.capacity(priority, true) + Config::MAX_TRANSFERS);
        let unparkers = parkers.iter().map(|parker| parker.unparker().clone());
        let shared = Arc::new(Shared {
            index,
            board: Arc::new(Board::new(config.lanes, most_tasks, retry, unparkers)),
            meters: streams.iter().map(|_| CachePadded::default()).collect(),
            alarm: Mutex::new(None),
            memory_limit: limit,
            dropped: SegQueue::new(),
            base,
            memory: Arc::downgrade(&memory.0),
            synchronous: backend.is_synchronous(),
            ledger: Mutex::new(Ledger::new(Pool::new(limit, page)).into()),
            chores,
            disposal: Disposal::default(),
            name: backend.name(),
            is_gpu: backend.as_gpu().is_some(),
            has_ended: Mutex::new(false),
            ended: Condvar::new(),
            config,
        });
        let mut keeper = Keeper {
            hooks: None,
            threads: Vec::new(),
            streams: (streams.into_iter().map(|stream| Arc::new(Mutex::new(stream)))).collect(),
            memory,
            backend: backend.clone(),
            shared: shared.clone(),
        };

        for (lane, parker) in parkers.into_iter().enumerate() {
            let (shared, stream) = (shared.clone(), keeper.streams[lane].clone());
            let work = move || Worker::new(&shared, lane, &mut **stream.lock(), parker).run();
            (keeper.threads).push(threads::spawn(format!("gpulanes-{lane}"), work)?);
        }
        let hooks = Arc::new(make_hooks(SchedulerHandle(shared.clone()))?);
        keeper.hooks = Some(hooks.clone());
        let for_keeper = shared.clone();
        threads::spawn("gpulanes-keeper".into(), move || {
            shielded(|| keeper.serve(&keeper_chores));
            // Unanswered trims find their channel closed, and later chores are not queued.
            drop(keeper_chores);
            *for_keeper.has_ended.lock() = true;
            for_keeper.ended.notify_all();
        })?;

        if shared.is_gpu {
            cuda::stop_at_exit(Arc::<Shared>::downgrade(&shared));
        }
        Ok((
            Self(Arc::new(Owner {
                _padding: RefCountPadding::default(),
                shared,
                hooks: hooks.clone(),
            })),
            hooks,
        ))
    }

    /// The backend's name.
    pub fn name(&self) -> &str {
        &self.shared().name
    }

    /// Whether tasks run by their CUDA form.
    pub fn is_gpu(&self) -> bool {
        self.shared().is_gpu
    }

    /// What it was started with.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// Its number in its runtime.
    pub fn index(&self) -> usize {
        self.shared().index
    }

    /// Fails if it is lost or shut down.
    pub fn health(&self) -> Result<(), SubmitError> {
        self.shared().check_open(&self.shared().lagging_ledger())
    }

    /// Whether both are handles on one device.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Takes the admission lock, to submit one task that needs new blocks of these `sizes`.
    pub fn admission(&self, sizes: &[usize]) -> Result<Admission<'_>, SubmitError> {
        if self.is_gpu() {
            cuda::watch_this_thread();
        }
        Admission::open(self, sizes)
    }

    /// The same, for tasks whose sizes are not known yet.
    pub fn current_admission(&self) -> Result<Admission<'_>, SubmitError> {
        self.admission(&[]).map(Admission::caught_up)
    }

    /// Fails if the device is lost. Unlike [`Scheduler::health`], it takes no lock.
    pub(crate) fn check_alive(&self) -> Result<(), SubmitError> {
        self.shared().check_alive()
    }

    /// A handle for background work.
    pub(crate) fn handle(&self) -> SchedulerHandle {
        SchedulerHandle(self.0.shared.clone())
    }

    /// Repeats `attempt` whenever something changed that a [`SubmitError::WouldBlock`] may wait for.
    pub async fn retry_until<T>(&self, attempt: impl FnMut() -> Poll<T>) -> T {
        self.shared().board.retry.until(attempt).await
    }

    /// Has [`Scheduler::retry_until`], from whose attempt this is called, try again by `time`.
    pub fn retry_by(&self, time: Instant) {
        let mut alarm = self.shared().alarm.lock();
        if alarm.is_none_or(|alarm| time < alarm) {
            *alarm = Some(time);
            self.shared().assign(Chore::SetAlarm);
        }
    }

    /// Whether `task` has completed. If not, `waker` is woken when it does.
    pub fn poll(&self, task: &Task, waker: &Waker) -> Poll<()> {
        task.poll(&self.shared().board, waker)
    }

    /// One of its tasks, for edges from any device.
    pub fn remote(&self, task: Task) -> RemoteTask {
        RemoteTask { board: self.shared().board.clone(), task }
    }

    /// The group's tasks that may be incomplete, oldest first, and the place of the next task.
    pub fn pending_in(&self, group: &Group) -> (Vec<Task>, u64) {
        let ledger = self.shared().ledger();
        let (mut tasks, end) = (ledger.pending_in(group), ledger.next_place());
        drop(ledger);
        tasks.sort_unstable_by_key(Task::id);
        (tasks, end)
    }

    /// The counts as they stand.
    pub fn stats(&self) -> SchedulerStats {
        let shared = self.shared();
        // While the ledger is locked, lanes can take only tasks that it has counted.
        let ledger = shared.ledger();
        let lanes: Vec<_> = shared.meters.iter().map(|meter| meter.read()).collect();
        let taken: u64 = lanes.iter().map(|lane| lane.tasks).sum();
        SchedulerStats {
            pool: ledger.pool.stats(),
            pending_tasks: ledger.pending(),
            queued_tasks: (ledger.next_place() - taken) as usize,
            lanes,
        }
    }

    /// Keeps the pool's pages from being freed with the device.
    pub fn keep_memory(&self) -> Result<PoolMemory, SubmitError> {
        self.shared().memory.upgrade().map(PoolMemory).ok_or(SubmitError::Closed)
    }

    /// The pool's counts as they stand.
    pub fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.shared().pool_stats()
    }

    /// Gives up the memory that only makes things faster. Returns whether some is yet to be
    /// released, which [`Scheduler::retry_until`] will hear of.
    pub fn evict_caches(&self) -> bool {
        self.0.hooks.evict_caches()
    }

    /// Evicts caches, gives unused pages back to the system, and returns how many bytes that was.
    pub fn trim(&self) -> Result<usize, WouldDeadlock> {
        threads::may_block()?;
        self.evict_caches();
        let (answer, bytes) = channel::bounded(1);
        self.shared().assign(Chore::Trim(answer));
        Ok(bytes.recv().unwrap_or(0))
    }

    /// Refuses new tasks from now on. The queued ones finish, and then everything is freed.
    pub fn close(&self) {
        self.shared().ledger().closed = true;
        self.shared().assign(Chore::Close);
    }

    /// Blocks until a closed device has freed everything, and returns false if `deadline` comes first.
    pub fn wait_for_end(&self, deadline: Option<Instant>) -> bool {
        let Shared { has_ended, ended, .. } = self.shared();
        let mut has_ended = has_ended.lock();
        match deadline {
            Some(deadline) => _ = ended.wait_while_until(&mut has_ended, |done| !*done, deadline),
            None => ended.wait_while(&mut has_ended, |done| !*done),
        }
        *has_ended
    }

    /// Has blocked submitters try again.
    pub fn wake_submitters(&self) {
        self.shared().board.retry.notify();
    }

    /// Runs `job` on the thread for owners, unless the process is exiting.
    pub(crate) fn dispose(&self, job: impl FnOnce() + Send + 'static) {
        match self.shared().board.lost().map(|loss| &loss.error) {
            Some(DeviceError::Exiting) => std::mem::forget(job),
            _ => self.shared().disposal.run(job),
        }
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.shared
    }
}
