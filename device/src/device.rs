//! Puts one device together: its scheduler, and the caches and background threads above it.

use std::ops::Deref;
use std::task::{Poll, Wake, Waker};

use crate::backend::{Backend, GpuDevice};
use crate::background::{CacheStats, Deferred, ThreadPool};
use crate::cuda::foreign::Handover;
use crate::cuda::{HostCopier, PinnedBlock, PinnedPool};
use crate::error::DeviceError;
use crate::graph::Replayers;
use crate::kernel::{Kernel, KernelCache, KernelSlot, Source};
use crate::ops::map_reduce::MapReduce;
use crate::ops::rnn::Rnn;
use crate::plan::{KernelChoice, Plan, PlanConfig, PlanSlot, Planner, Problem};
use crate::scheduler::{
    Config, Hooks, RetrySignal, Scheduler, SchedulerHandle, SchedulerStats, SubmitError, WaitReason,
};
use crate::sync::{Arc, Weak};
use crate::threads::{self, WouldDeadlock};

/// A device's statistics at one moment.
#[derive(Clone, Debug)]
pub struct Stats {
    /// The tasks, the lanes and the pool.
    pub scheduler: SchedulerStats,
    /// Device memory that the streams and library handles took, outside the pool.
    pub library_bytes: usize,
    /// The plan cache.
    pub plans: CacheStats,
    /// The cache of built-in kernels.
    pub kernels: CacheStats,
    /// How many plans are being made or tuned.
    pub pending_plans: usize,
    /// How many instances of graphs exist.
    pub graph_instances: usize,
    /// How many candidates the tuner has timed.
    pub trials: usize,
}

/// A running device. It dereferences to its [`Scheduler`], and stays open while a clone of that lives.
pub struct Device {
    scheduler: Scheduler,
    services: Arc<Services>,
}

impl Deref for Device {
    type Target = Scheduler;

    fn deref(&self) -> &Scheduler {
        &self.scheduler
    }
}

impl Device {
    /// Starts the threads of a runtime's device number `index`. On failure, all that was made is freed.
    pub fn start(
        backend: Arc<dyn Backend>,
        config: Config,
        plans: PlanConfig,
        index: usize,
        retry: RetrySignal,
    ) -> Result<Self, DeviceError> {
        let services = |handle| Ok(Services::new(&backend, plans, handle));
        let (scheduler, services) =
            Scheduler::start(backend.clone(), config, index, retry, services)?;
        Ok(Self { scheduler, services })
    }

    /// The scheduler, for whoever has to keep the device open.
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// The registry of this device's recorded graphs.
    pub fn replayers(&self) -> &Replayers {
        &self.services.replayers
    }

    /// The pinned memory for callers, or `None` on the CPU.
    pub fn pinned(&self) -> Option<&Arc<PinnedPool>> {
        self.services.pinned.as_ref()
    }

    /// Copies `bytes` to the start of `block`, with the threads that stage uploads.
    pub fn fill_pinned(&self, block: &mut PinnedBlock, bytes: &[u8]) {
        match self.services.copier.upgrade() {
            Some(copier) => copier.fill(block, bytes),
            None => block.bytes_mut()[..bytes.len()].copy_from_slice(bytes),
        }
    }

    /// A new stream and event for other code to hand memory over with, or `None` on the CPU.
    pub fn handover(&self) -> Result<Option<Handover>, DeviceError> {
        if !self.is_gpu() {
            return Ok(None);
        }
        let backend = self.services.backend.upgrade().ok_or(DeviceError::Closed)?;
        backend.as_gpu().map(GpuDevice::handover).transpose()
    }

    /// Says that a task which takes `bytes` from the host has just been submitted, so that they are staged sooner.
    pub fn expect_upload(&self, bytes: &[u8]) {
        let Services { pinned, copier, .. } = &*self.services;
        if HostCopier::shares(bytes.len())
            && pinned.as_ref().is_some_and(|it| it.address_of(bytes, 1).is_none())
        {
            copier.upgrade().into_iter().for_each(|copier| copier.wake_helpers());
        }
    }

    /// The plan for `problem`. If there is none yet, a thread starts on it, and `slot` keeps it from
    /// being evicted before the caller comes back.
    pub fn plan(
        &self,
        problem: &impl Problem,
        kernels: KernelChoice,
        slot: &mut PlanSlot,
    ) -> Result<Plan, SubmitError> {
        self.scheduler.check_alive()?;
        ready(self.services.planner.poll(problem, kernels, slot, &self.services.waker))
    }

    /// Starts making the plan for `problem`, for a task that will be submitted soon.
    pub fn prefetch_plan(&self, problem: &impl Problem, kernels: KernelChoice) {
        self.services.planner.prefetch(problem, kernels);
    }

    /// Whether a task of `rnn` can bring its own lengths. See [`Lengths::Listed`](crate::ops::rnn::Lengths::Listed).
    pub fn can_list_lengths(&self, rnn: &Rnn) -> bool {
        rnn.can_list_lengths(self.capability())
    }

    /// The op that runs `passes`. On a GPU, all the kernels that are missing start to compile.
    pub fn plan_map_reduce(
        &self,
        mut passes: MapReduce,
        choice: KernelChoice,
    ) -> Result<Plan, SubmitError> {
        if let Some(kernels) = &self.services.kernels {
            ready(passes.poll_kernels(kernels, choice, &self.services.waker))?;
        }
        Ok(passes.into_plan())
    }

    /// The compute capability that kernels may rely on, or `None` on the CPU.
    pub fn capability(&self) -> Option<(u32, u32)> {
        self.services.capability
    }

    /// Starts compiling the kernels of `passes`, for a task that will be submitted soon.
    pub fn prefetch_kernels(&self, passes: &mut MapReduce, choice: KernelChoice) {
        self.services
            .kernels
            .iter()
            .for_each(|it| drop(passes.poll_kernels(it, choice, Waker::noop())));
    }

    /// A new kernel from a user's `source`. The first call with a `slot` starts to compile it.
    pub fn compile(&self, source: &Source, slot: &mut KernelSlot) -> Result<Kernel, SubmitError> {
        let kernels = self.services.kernels.as_ref().ok_or_else(|| {
            let problem = "CUDA kernels need a GPU, and this is the CPU device";
            SubmitError::PlanFailed(DeviceError::Unsupported(problem.into()))
        })?;
        ready(kernels.poll_unshared(source, slot, &self.services.waker))
    }

    /// Blocks while the device's clock is read. It fails with [`DeviceError::Closed`] after shutdown.
    pub fn set_clock(&self) -> Result<Result<(), DeviceError>, WouldDeadlock> {
        threads::may_block()?;
        let backend = self.services.backend.clone();
        let done = Deferred::new(move || backend.upgrade().ok_or(DeviceError::Closed)?.set_clock());
        done.start_on(&self.services.clock_thread);
        Ok(done.wait_for_pool())
    }

    /// The current statistics.
    pub fn stats(&self) -> Stats {
        let Services { planner, replayers, library_bytes, .. } = &*self.services;
        Stats {
            plans: planner.stats(),
            kernels: self.services.kernels.as_ref().map(|it| it.stats()).unwrap_or_default(),
            pending_plans: planner.pending(),
            graph_instances: replayers.instances(),
            scheduler: self.scheduler.stats(),
            library_bytes: *library_bytes,
            trials: planner.trials(),
        }
    }
}

/// What a submitter makes of background work. The device's waker tells it when to ask again.
fn ready<T>(work: Poll<Result<T, DeviceError>>) -> Result<T, SubmitError> {
    match work {
        Poll::Ready(outcome) => outcome.map_err(SubmitError::of_background_work),
        Poll::Pending => Err(SubmitError::WouldBlock(WaitReason::Plan)),
    }
}

/// The parts of a device that lie above its scheduler, which shuts them down through [`Hooks`].
struct Services {
    planner: Planner,
    replayers: Replayers,
    /// `None` on the CPU.
    kernels: Option<Arc<KernelCache>>,
    pinned: Option<Arc<PinnedPool>>,
    /// This is a weak reference, so that shutdown joins its threads.
    copier: Weak<HostCopier>,
    capability: Option<(u32, u32)>,
    /// Reading the clock needs the backend. On a thread that shutdown joins, that cannot keep the
    /// backend alive for longer than the device.
    clock_thread: ThreadPool,
    backend: Weak<dyn Backend>,
    /// Wakes blocked submitters.
    waker: Waker,
    library_bytes: usize,
}

struct WakeSubmitters(SchedulerHandle);

impl Wake for WakeSubmitters {
    fn wake(self: Arc<Self>) {
        self.0.wake_submitters();
    }
}

impl Services {
    fn new(backend: &Arc<dyn Backend>, plans: PlanConfig, scheduler: SchedulerHandle) -> Self {
        let (gpu, page, backend) = (backend.as_gpu(), backend.page_size(), Arc::downgrade(backend));
        let waker = Waker::from(Arc::new(WakeSubmitters(scheduler.clone())));
        Self {
            planner: Planner::new(plans, backend.clone(), scheduler),
            replayers: Replayers::new(backend.clone(), waker.clone(), page),
            kernels: gpu.map(|gpu| gpu.kernels().clone()),
            pinned: gpu.map(|gpu| gpu.pinned().clone()),
            copier: gpu.map(|gpu| Arc::downgrade(gpu.copier())).unwrap_or_default(),
            capability: gpu.map(GpuDevice::capability),
            clock_thread: ThreadPool::new("gpulanes-clock", 1),
            backend,
            waker,
            library_bytes: gpu.map_or(0, GpuDevice::library_bytes),
        }
    }
}

impl Hooks for Services {
    fn evict_caches(&self) -> bool {
        self.replayers.evict_spares()
    }

    fn stop(&self) {
        // Queued compilations fail first, so that the plans that wait for them end soon.
        self.kernels.iter().for_each(|kernels| kernels.refuse_requests());
        self.replayers.stop();
        self.planner.stop();
        self.clock_thread.close();
        self.kernels.iter().for_each(|kernels| kernels.stop());
    }

    fn release(&self) {
        self.kernels.iter().for_each(|kernels| kernels.clear());
    }
}
