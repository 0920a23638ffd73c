//! A GPU as a [`Backend`].

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::clock::Anchor;
use super::cudnn;
use super::driver::{Context, Event, GpuInfo, Stream as CudaStream};
use super::lane::{GpuLane, Purpose};
use super::libraries::Libraries;
use super::memory::{self, PagedMemory};
use super::module::Module;
use super::turnstile::Turnstile;
use crate::backend::{Backend, EVENTS_PER_LANE, Lanes, Memory, Role, Stream};
use crate::error::DeviceError;
use crate::ops::conv::TiledKernels;
use crate::ops::elementwise::Kernels;
use crate::ops::rnn::MaskKernels;
use crate::tune::Objective;

/// How a [`GpuDevice`] is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuSettings<'a> {
    /// Libraries in this folder are preferred.
    pub library_folder: Option<&'a Path>,
    /// How many plans each lane keeps. It always keeps its latest.
    pub plan_limit: usize,
    /// What the GPU is tuned for, if it is.
    pub objective: Option<Objective>,
}

/// What all lanes of one [`GpuDevice`] use.
pub(super) struct Common {
    pub(super) context: Arc<Context>,
    pub(super) libraries: &'static Libraries,
    pub(super) kernels: Kernels,
    pub(super) turnstile: Arc<Turnstile>,
    pub(super) plan_limit: usize,
    /// See [`Function::launch_early`](super::Function::launch_early).
    pub(super) starts_early: bool,
    /// What time stamps count from.
    pub(super) origin: Mutex<Option<Arc<Anchor>>>,
}

/// One GPU. It makes the lanes, each a stream with its own cuBLAS and cuDNN handle.
pub struct GpuDevice {
    /// Made with the other lanes.
    planning_lane: Mutex<Option<GpuLane>>,
    common: Arc<Common>,
    page: usize,
    free_at_start: usize,
    library_bytes: AtomicUsize,
    /// Loaded for the first recurrent network that has dropout.
    pub(crate) rnn_masks: Mutex<Option<MaskKernels>>,
    pub(crate) tiled_convs: TiledKernels,
}

impl GpuDevice {
    /// Opens the GPU.
    pub fn open(ordinal: usize, settings: GpuSettings<'_>) -> Result<Self, DeviceError> {
        let GpuSettings { library_folder, plan_limit, objective } = settings;
        let context = Context::retain(ordinal)?;
        let libraries = Libraries::load(library_folder)?;
        libraries.cublas()?;
        let module = Module::build(&context, libraries, Kernels::SOURCE)?;
        Ok(Self {
            planning_lane: Mutex::new(None),
            page: memory::page_size(&context)?,
            free_at_start: context.free_memory()?,
            library_bytes: AtomicUsize::new(0),
            rnn_masks: Mutex::new(None),
            tiled_convs: TiledKernels::default(),
            common: Arc::new(Common {
                kernels: Kernels::load(&module)?,
                turnstile: Turnstile::of(&context)?,
                // It came with Hopper. A kernel that waits holds registers that other work could use.
                starts_early: context.info.capability >= (9, 0)
                    && objective != Some(Objective::Throughput),
                context,
                libraries,
                plan_limit,
                origin: Mutex::new(None),
            }),
        })
    }

    /// Compiles CUDA C for this GPU.
    pub fn compile(&self, source: &str) -> Result<Arc<Module>, DeviceError> {
        let module = Module::build(&self.common.context, self.common.libraries, source);
        super::rearm_exit_hook();
        module
    }

    pub(crate) fn info(&self) -> &GpuInfo {
        &self.common.context.info
    }

    /// Makes the lanes, in the order of their numbers.
    pub fn open_lanes(&self, lanes: Lanes) -> Result<Vec<GpuLane>, DeviceError> {
        let context = &self.common.context;
        let free_before = context.free_memory()?;
        // The driver deals its hardware queues out to streams in turn. Making ours before cuDNN makes
        // its internal ones gives each lane a queue of its own, for as many as there are.
        let streams = (0..=lanes.total()).map(|lane| match lanes.role(lane) {
            Role::Reserved => CudaStream::urgent(context),
            Role::Compute | Role::Copy => CudaStream::new(context),
        });
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let events = (0..lanes.total() * EVENTS_PER_LANE).map(|_| Event::new(context));
        let events = events.collect::<Result<Arc<[_]>, _>>()?;
        let open = |(index, stream)| {
            let purpose = match index {
                _ if index < lanes.for_kernels() => Purpose::Compute,
                _ if index < lanes.total() => Purpose::Copy,
                _ => Purpose::Planning,
            };
            GpuLane::open(self.common.clone(), index, stream, events.clone(), purpose)
        };
        let mut lanes = streams.into_iter().enumerate().map(open).collect::<Result<Vec<_>, _>>()?;
        *self.planning_lane.lock() = lanes.pop();
        let taken = free_before.saturating_sub(context.free_memory()?);
        self.library_bytes.store(taken, Ordering::Relaxed);
        Ok(lanes)
    }

    /// The device memory that making the lanes took.
    pub fn library_bytes(&self) -> usize {
        self.library_bytes.load(Ordering::Relaxed)
    }

    /// Lends the planner's lane, with its context current.
    pub(crate) fn with_planning_lane<T>(
        &self,
        body: impl FnOnce(&mut GpuLane) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let mut lane = self.planning_lane.lock();
        let lane = lane.as_mut().expect("lanes are opened before anything is planned");
        let outcome = self.common.context.with(|| body(lane));
        super::rearm_exit_hook();
        outcome
    }

    /// Lends the planner's cuDNN handle.
    pub(crate) fn plan_with<T>(
        &self,
        plan: impl FnOnce(&cudnn::Handle) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        self.common.libraries.cudnn()?;
        self.with_planning_lane(|lane| plan(lane.cudnn()?))
    }

    pub(crate) fn libraries(&self) -> &'static Libraries {
        self.common.libraries
    }
}

impl Backend for GpuDevice {
    fn name(&self) -> String {
        self.common.context.info.name.clone()
    }

    /// The rest is for the libraries, which load kernels and keep workspaces outside the pool.
    fn default_memory_limit(&self) -> usize {
        self.free_at_start / 5 * 4
    }

    fn page_size(&self) -> usize {
        self.page
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError> {
        Ok(Box::new(PagedMemory::reserve(&self.common.context, bytes, self.page)?))
    }

    fn open_streams(&self, lanes: Lanes) -> Result<Vec<Box<dyn Stream>>, DeviceError> {
        let lanes = self.open_lanes(lanes)?;
        Ok(lanes.into_iter().map(|lane| Box::new(lane) as _).collect())
    }

    fn set_clock(&self) -> Result<(), DeviceError> {
        let origin = self.with_planning_lane(|lane| Anchor::now(lane.stream()))?;
        *self.common.origin.lock() = Some(origin);
        Ok(())
    }

    fn as_gpu(&self) -> Option<&GpuDevice> {
        Some(self)
    }
}
