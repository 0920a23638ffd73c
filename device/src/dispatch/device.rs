//! The handle on a running dispatcher, and its start and end.

use std::task::{Poll, Waker};
use std::time::Duration;

use crossbeam::channel::{self, Sender};
use gpulanes_pool::{BlockId, Pool};

use super::blocking::{self, WouldDeadlock};
use super::board::Board;
use super::failure::Group;
use super::intake::{Intake, Ledger, Refusal};
use super::keeper::{Chore, Keeper};
use super::planner::{self, Planner};
use super::task::Task;

use super::worker::Worker;
use crate::backend::{Backend, Lanes};
use crate::cuda;
use crate::error::{DeviceError, shielded};
use crate::graph::Replayers;
use crate::ops::pipeline::KernelStore;
use crate::ops::{PlanKey, PlanSlot, Planned, Plans};
use crate::sync::{
    Arc, AtomicUsize, CachePadded, Condvar, Mutex, MutexGuard, Ordering, Parker, SegQueue,
};
use crate::tune::Tuning;

/// How a device is to run.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its lanes.
    pub lanes: Lanes,
    /// The most memory that its pool may map, if not the backend's default.
    pub memory_limit: Option<usize>,
    /// How many tasks may be pending.
    pub queue_capacity: usize,
    /// How many plans are kept.
    pub plan_limit: usize,
    /// Each task starts only when the one before has completed.
    pub serial: bool,
    /// Fresh blocks are filled with NaN before their first task.
    pub poison: bool,
    /// Engines are chosen by timing them.
    pub tuning: Option<Tuning>,
}

impl Config {
    /// The queue with its reserve.
    pub(super) fn most_tasks(&self) -> usize {
        2 * self.queue_capacity
    }
}

/// A device's counts at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    /// Its memory.
    pub pool: gpulanes_pool::Stats,
    /// Device memory that its streams and library handles took, outside the pool.
    pub library_bytes: usize,
    /// Tasks submitted and not complete.
    pub pending_tasks: usize,
    /// Plans in the cache.
    pub plans: usize,
    /// Instances of graphs.
    pub graph_instances: usize,
    /// Candidates that the tuner has timed.
    pub trials: usize,
}

/// What the handles and the threads of one device share.
pub(crate) struct Shared {
    pub(super) config: Config,
    pub(super) board: Board,
    pub(crate) plans: Plans,
    pub(super) planner: Planner,
    pub(super) replayers: Replayers,
    pub(super) kernels: KernelStore,
    pub(crate) trials: AtomicUsize,
    pub(crate) memory_limit: usize,
    /// Blocks whose lease was dropped, until the ledger catches up.
    pub(super) dropped: SegQueue<BlockId>,
    pub(super) base: usize,
    pub(super) synchronous: bool,
    ledger: CachePadded<Mutex<Ledger>>,
    chores: Sender<Chore>,
    name: String,
    is_gpu: bool,
    library_bytes: usize,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

impl Shared {
    /// Takes the intake lock.
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.lagging_ledger();
        ledger.catch_up(self);
        ledger
    }

    /// The same, but it may count complete tasks as pending.
    pub(super) fn lagging_ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        ledger.release_dropped(self);
        ledger
    }

    pub(crate) fn pool_stats(&self) -> gpulanes_pool::Stats {
        self.ledger().pool.stats()
    }

    /// Whether it will take no more tasks.
    pub(crate) fn is_ending(&self) -> bool {
        self.ledger().closed || self.board.lost().is_some()
    }

    /// Fails if the device is lost.
    fn check_alive(&self) -> Result<(), DeviceError> {
        self.board.lost().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn assign(&self, chore: Chore) {
        // A keeper that has ended has nothing left to map, trim or close.
        drop(self.chores.send(chore));
    }

    /// Fails what is queued, and waits up to `patience` for all threads to leave the driver.
    pub(crate) fn abandon(&self, patience: Duration) {
        self.board.lose(DeviceError::Exiting);
        self.assign(Chore::Close);
        (self.ended).wait_while_for(&mut self.has_ended.lock(), |ended| !*ended, patience);
    }
}

/// Closes the device when the last handle goes. It only signals, so any thread may drop it.
struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.assign(Chore::Close);
    }
}

/// A backend with its pool, its workers and its dispatcher running.
#[derive(Clone)]
pub struct Device(Arc<Owner>);

impl Device {
    /// Starts the threads. On failure, all that was made is freed.
    pub fn start(backend: Arc<dyn Backend>, config: Config) -> Result<Self, DeviceError> {
        let page = backend.page_size();
        let limit = (config.memory_limit).unwrap_or_else(|| backend.default_memory_limit());
        if limit < page {
            return Err(DeviceError::Unsupported(format!(
                "a memory limit of {limit} bytes is less than one page of {page} bytes"
            )));
        }
        let memory = backend.reserve(Pool::address_range(limit, page))?;
        let streams = backend.open_streams(config.lanes)?;
        let parkers: Vec<_> = streams.iter().map(|_| Parker::new()).collect();
        let (chores, keeper_chores) = channel::unbounded();
        let (planner, errands) = Planner::new();
        let shared = Arc::new(Shared {
            board: Board::new(&config, parkers.iter().map(|p| p.unparker().clone())),
            plans: Plans::new(config.plan_limit),
            planner,
            replayers: Replayers::default(),
            kernels: KernelStore::default(),
            trials: AtomicUsize::new(0),
            memory_limit: limit,
            dropped: SegQueue::new(),
            base: memory.base(),
            synchronous: backend.is_synchronous(),
            ledger: Mutex::new(Ledger::new(Pool::new(limit, page))).into(),
            chores,
            name: backend.name(),
            is_gpu: backend.as_gpu().is_some(),
            library_bytes: backend.as_gpu().map_or(0, cuda::GpuDevice::library_bytes),
            has_ended: Mutex::new(false),
            ended: Condvar::new(),
            config,
        });
        let mut keeper = Keeper {
            threads: Vec::new(),
            streams: (streams.into_iter().map(|stream| Arc::new(Mutex::new(stream)))).collect(),
            memory,
            backend: backend.clone(),
            shared: shared.clone(),
        };

        for (lane, parker) in parkers.into_iter().enumerate() {
            let (shared, stream) = (shared.clone(), keeper.streams[lane].clone());
            let work = move || Worker::new(&shared, lane, &mut **stream.lock(), parker).run();
            (keeper.threads).push(blocking::spawn(format!("gpulanes-{lane}"), work)?);
        }
        let for_planner = shared.clone();
        let plan = move || planner::serve(&for_planner, &*backend, errands);
        keeper.threads.push(blocking::spawn("gpulanes-plans".into(), plan)?);
        let for_keeper = shared.clone();
        blocking::spawn("gpulanes-keeper".into(), move || {
            shielded(|| keeper.serve(&keeper_chores));
            // Unanswered trims find their channel closed, and later chores are not queued.
            drop(keeper_chores);
            *for_keeper.has_ended.lock() = true;
            for_keeper.ended.notify_all();
        })?;

        if shared.is_gpu {
            cuda::stop_at_exit(&shared);
        }
        Ok(Self(Arc::new(Owner(shared))))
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

    /// Whether both are handles on one device.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Takes the intake lock, to submit one task that needs new blocks of these `sizes`.
    pub fn intake(&self, sizes: &[usize]) -> Result<Intake<'_>, Refusal> {
        if self.is_gpu() {
            cuda::watch_this_thread();
        }
        Intake::open(self, sizes)
    }

    /// The plan for `key`. If there is none yet, the planner starts on it, and `slot` keeps it from
    /// being evicted before the caller comes back.
    pub fn plan(&self, key: &PlanKey, slot: &mut PlanSlot) -> Result<Planned, Refusal> {
        let shared = self.shared();
        shared.check_alive().map_err(Refusal::Lost)?;
        shared.plans.get(key, slot, &shared.planner)
    }

    /// Repeats `attempt` whenever something changed that a [`Refusal::NotYet`] may wait for.
    pub async fn until<T>(&self, attempt: impl FnMut() -> Poll<T>) -> T {
        self.shared().board.room.until(attempt).await
    }

    /// Whether `task` has completed. If not, `waker` is woken when it does.
    pub fn poll(&self, task: &Task, waker: &Waker) -> Poll<()> {
        task.poll(&self.shared().board, waker)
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
    pub fn stats(&self) -> Stats {
        let shared = self.shared();
        let (plans, graph_instances) = (shared.plans.len(), shared.replayers.instances());
        let ledger = shared.ledger();
        Stats {
            pool: ledger.pool.stats(),
            library_bytes: shared.library_bytes,
            pending_tasks: ledger.pending(),
            plans,
            graph_instances,
            trials: shared.trials.load(Ordering::Relaxed),
        }
    }

    /// Gives up the memory that only makes things faster. Returns whether some is yet to be
    /// released, which [`Device::until`] will hear of.
    pub fn evict_caches(&self) -> bool {
        self.shared().replayers.shed_spares()
    }

    /// Blocks while the device's clock is read. `None` if the device has closed.
    pub fn set_clock(&self) -> Result<Option<Result<(), DeviceError>>, WouldDeadlock> {
        blocking::may_block()?;
        let (answer, outcome) = channel::bounded(1);
        self.planner().delegate(move |planning| drop(answer.send(planning.backend.set_clock())));
        Ok(outcome.recv().ok())
    }

    /// Evicts caches, gives unused pages back to the system, and returns how many bytes that was.
    pub fn trim(&self) -> Result<usize, WouldDeadlock> {
        blocking::may_block()?;
        self.evict_caches();
        let (answer, bytes) = channel::bounded(1);
        self.shared().assign(Chore::Trim(answer));
        Ok(bytes.recv().unwrap_or(0))
    }

    /// Refuses new tasks, finishes the queued ones, and frees everything.
    pub fn shutdown(&self) -> Result<(), WouldDeadlock> {
        blocking::may_block()?;
        let shared = self.shared();
        shared.assign(Chore::Close);
        (shared.ended).wait_while(&mut shared.has_ended.lock(), |ended| !*ended);
        Ok(())
    }

    /// Has blocked submitters try again.
    pub(crate) fn announce(&self) {
        self.shared().board.room.raise();
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.shared().planner
    }

    pub(crate) fn kernels(&self) -> &KernelStore {
        &self.shared().kernels
    }

    pub(crate) fn replayers(&self) -> &Replayers {
        &self.shared().replayers
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.0
    }
}
