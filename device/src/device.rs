//! Puts one device together: its scheduler, and the caches and background threads above it.

use std::ops::Deref;
use std::thread::JoinHandle;

use crossbeam::channel;

use crate::backend::Backend;
use crate::cuda::GpuDevice;
use crate::error::{DeviceError, shielded};
use crate::graph::Replayers;
use crate::ops::map_reduce::{KernelStore, MapReduce};
use crate::ops::{CacheStats, PlanKey, PlanSlot, Planned, Plans, user};
use crate::planner::{self, Answer, Planner, Planning};
use crate::scheduler::{
    Config, Hooks, RetrySignal, Scheduler, SchedulerHandle, SchedulerStats, SubmitError,
};
use crate::sync::{Arc, AtomicUsize, Mutex, Ordering};
use crate::threads::{self, WouldDeadlock};
use crate::tune::{Tuner, Tuning};

/// How a device chooses and keeps its plans.
#[derive(Clone, Debug)]
pub struct PlanConfig {
    /// The most plans that are kept.
    pub limit: usize,
    /// If set, algorithms are chosen by timing them.
    pub tuning: Option<Tuning>,
}

/// A device's statistics at one moment.
#[derive(Clone, Debug)]
pub struct Stats {
    /// The tasks, the lanes and the pool.
    pub scheduler: SchedulerStats,
    /// Device memory that the streams and library handles took, outside the pool.
    pub library_bytes: usize,
    /// The plan cache.
    pub plans: CacheStats,
    /// How many instances of graphs exist.
    pub graph_instances: usize,
    /// How many candidates the tuner has timed.
    pub trials: usize,
}

/// A running device. It dereferences to its [`Scheduler`], and stays open while a clone of that lives.
pub struct Device {
    scheduler: Scheduler,
    services: Arc<Services>,
    library_bytes: usize,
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
        let mut library_bytes = 0;
        let (scheduler, services) =
            Scheduler::start(backend.clone(), config, index, retry, |handle| {
                library_bytes = backend.as_gpu().map_or(0, GpuDevice::library_bytes);
                Services::start(backend, plans, handle)
            })?;
        Ok(Self { scheduler, services, library_bytes })
    }

    /// The scheduler, for whoever has to keep the device open.
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// The registry of this device's recorded graphs.
    pub fn replayers(&self) -> &Replayers {
        &self.services.replayers
    }

    /// The plan for `key`. If there is none yet, the planner starts on it, and `slot` keeps it from
    /// being evicted before the caller comes back.
    pub fn plan(&self, key: &PlanKey, slot: &mut PlanSlot) -> Result<Planned, SubmitError> {
        self.scheduler.check_alive()?;
        self.services.plans.get(key, slot, &self.services.planner)
    }

    /// The op that runs `passes`. On a GPU, the planner starts on the kernels that are missing.
    pub fn plan_map_reduce(&self, passes: MapReduce) -> Result<Planned, SubmitError> {
        passes.plan(self.is_gpu(), &self.services.kernels, &self.services.planner)
    }

    /// Has the planner compile a user's `source` and find the kernel `name` in it.
    pub fn compile(&self, source: Arc<str>, name: String) -> Answer<Arc<user::Kernel>> {
        user::Kernel::compile(&self.services.planner, source, name)
    }

    /// Blocks while the device's clock is read. Returns `None` if the device has closed.
    pub fn set_clock(&self) -> Result<Option<Result<(), DeviceError>>, WouldDeadlock> {
        threads::may_block()?;
        let (answer, outcome) = channel::bounded(1);
        let planner = &self.services.planner;
        planner.delegate(move |planning| drop(answer.send(planning.backend.set_clock())));
        Ok(outcome.recv().ok())
    }

    /// The current statistics.
    pub fn stats(&self) -> Stats {
        let services = &self.services;
        Stats {
            plans: services.plans.stats(),
            graph_instances: services.replayers.instances(),
            scheduler: self.scheduler.stats(),
            library_bytes: self.library_bytes,
            trials: services.trials.load(Ordering::Relaxed),
        }
    }
}

/// The parts of a device that lie above its scheduler, which shuts them down through [`Hooks`].
struct Services {
    plans: Plans,
    planner: Planner,
    planner_thread: Mutex<Option<JoinHandle<()>>>,
    replayers: Replayers,
    kernels: KernelStore,
    trials: Arc<AtomicUsize>,
}

impl Services {
    fn start(
        backend: Arc<dyn Backend>,
        PlanConfig { limit, tuning }: PlanConfig,
        scheduler: SchedulerHandle,
    ) -> Result<Self, DeviceError> {
        let ((planner, errands), trials) = (Planner::new(), Arc::<AtomicUsize>::default());
        let (for_thread, for_tuner) = (planner.clone(), trials.clone());
        let thread = threads::spawn("gpulanes-plans".into(), move || {
            let tuning = tuning.as_ref().zip(backend.as_gpu());
            let tuner = tuning.map(|(tuning, gpu)| Tuner::new(tuning, gpu, for_tuner));
            let planning = Planning { scheduler: &scheduler, backend: &*backend, tuner };
            planner::serve(&for_thread, planning, errands);
        })?;
        Ok(Self {
            plans: Plans::new(limit),
            replayers: Replayers::new(planner.clone()),
            planner,
            planner_thread: Mutex::new(Some(thread)),
            kernels: KernelStore::default(),
            trials,
        })
    }
}

impl Hooks for Services {
    fn evict_caches(&self) -> bool {
        self.replayers.shed_spares()
    }

    fn stop(&self) {
        shielded(|| self.replayers.shed_all());
        self.planner.close();
        self.plans.clear();
        if self.planner_thread.lock().take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the planner thread panicked");
        }
    }

    fn release(&self) {
        self.kernels.clear();
    }
}
