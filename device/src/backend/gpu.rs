//! A GPU as a [`Backend`]: the driver's resources together with the kernel layer.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::gpu_lane::GpuLane;
use super::{Backend, Lanes, Role, Stream};
use crate::cuda::foreign::Handover;
use crate::cuda::{
    self, EVENTS_PER_LANE, Gpu, GpuInfo, HostCopier, Libraries, PinnedPool, PlanningHandles,
    Purpose, driver,
};
use crate::error::DeviceError;
use crate::kernel::KernelCache;
use crate::kernel::builtin::Builtins;
use crate::memory::Memory;

/// How a [`GpuDevice`] is opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuSettings<'a> {
    /// Libraries in this folder are preferred.
    pub library_folder: Option<&'a Path>,
    /// The number of plans that each lane keeps. A lane always keeps its latest plan.
    pub plan_limit: usize,
    /// Algorithms treat the GPU as if its compute capability were at most this.
    pub max_capability: Option<(u32, u32)>,
    /// Kernels in graphs use dependent launch where the GPU has it.
    pub dependent_launch: bool,
    /// The device gets a lane for the tuner's trials.
    pub is_tuned: bool,
}

/// One GPU. It creates the lanes, each a stream with its own cuBLAS and cuDNN handle.
pub struct GpuDevice {
    /// The resources of background threads, which are created together with the lanes.
    background: OnceLock<Background>,
    kernels: Arc<KernelCache>,
    gpu: Arc<Gpu>,
    capability: (u32, u32),
    /// The architecture whose own instructions kernels may use.
    architecture: Option<(u32, u32)>,
    plan_limit: usize,
    dependent_launch: bool,
    is_tuned: bool,
    free_at_start: usize,
}

/// The lanes and library handles that background threads use.
struct Background {
    capture_lane: Mutex<GpuLane>,
    /// The tuner's lane. It is separate from the capture lane, so that no graph waits for a trial.
    trial_lane: Option<Mutex<GpuLane>>,
    handles: PlanningHandles,
    /// The device memory that making all lanes and handles took.
    library_bytes: usize,
}

impl GpuDevice {
    /// Opens the GPU.
    pub fn open(ordinal: usize, settings: GpuSettings<'_>) -> Result<Self, DeviceError> {
        let gpu = Arc::new(Gpu::open(ordinal, settings.library_folder)?);
        let compiler = gpu.libraries.compiler(gpu.info())?;
        let capability = compiler.capability();
        let architecture = compiler.has_arch_specific().then_some(capability);
        let capability = settings.max_capability.map_or(capability, |cap| capability.min(cap));
        let device = Self {
            background: OnceLock::new(),
            free_at_start: gpu.context().free_memory()?,
            kernels: Arc::new(KernelCache::new(&gpu, ordinal, compiler)),
            gpu,
            capability,
            architecture: architecture.filter(|&own| own == capability),
            plan_limit: settings.plan_limit,
            dependent_launch: settings.dependent_launch && capability >= (9, 0),
            is_tuned: settings.is_tuned,
        };
        Builtins::prefetch(&device.kernels);
        Ok(device)
    }

    /// Returns the GPU's kernel cache.
    pub fn kernels(&self) -> &Arc<KernelCache> {
        &self.kernels
    }

    pub(crate) fn copier(&self) -> &Arc<HostCopier> {
        &self.gpu.copier
    }

    pub(crate) fn handover(&self) -> Result<Handover, DeviceError> {
        Handover::new(self.gpu.context())
    }

    pub(crate) fn pinned(&self) -> &Arc<PinnedPool> {
        &self.gpu.pinned
    }

    /// The compute capability that algorithms may rely on. It is below the GPU's own if a setting caps
    /// it, or if the compiler is older than the GPU.
    pub fn capability(&self) -> (u32, u32) {
        self.capability
    }

    /// Returns whether kernels may use the instructions that only this `architecture` has.
    pub(crate) fn has_arch_specific(&self, architecture: (u32, u32)) -> bool {
        self.architecture == Some(architecture)
    }

    /// Returns the GPU's name and size. Algorithms ask [`GpuDevice::capability`] what the GPU can
    /// do.
    pub(crate) fn info(&self) -> &GpuInfo {
        self.gpu.info()
    }

    pub(crate) fn libraries(&self) -> &'static Libraries {
        self.gpu.libraries
    }

    /// Creates the lanes, in the order of their numbers. This may be called only once.
    pub fn open_lanes(&self, lanes: Lanes) -> Result<Vec<GpuLane>, DeviceError> {
        let context = self.gpu.context();
        let free_before = context.free_memory()?;
        let count = lanes.total() + 1 + usize::from(self.is_tuned);
        // The driver assigns its hardware queues to streams round-robin. Creating our streams
        // before cuDNN creates its internal ones gives each lane a queue of its own, as long as
        // there are enough queues.
        let streams = (0..count).map(|lane| match lanes.role(lane) {
            Role::Reserved => driver::Stream::urgent(context),
            Role::Compute | Role::Copy => driver::Stream::new(context),
        });
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let events = (0..lanes.total() * EVENTS_PER_LANE).map(|_| driver::Event::new(context));
        let events = events.collect::<Result<Arc<[_]>, _>>()?;
        let open = |(index, stream)| {
            let purpose = match index {
                _ if index < lanes.for_kernels() => Purpose::Compute,
                _ if index < lanes.total() => Purpose::Copy,
                _ => Purpose::Capture,
            };
            cuda::Lane::open(&self.gpu, index, stream, events.clone(), purpose, self.plan_limit)
        };
        let opened = streams.into_iter().enumerate().map(open).collect::<Result<Vec<_>, _>>()?;
        // With two handles, one slow plan holds up no other. More are made only for the tuner's many
        // plans, because cuDNN 9.14 leaks 38 KiB of host memory for each handle that is destroyed.
        let handles = PlanningHandles::new(&self.gpu, if self.is_tuned { 4 } else { 2 })?;
        let builtins = Arc::new(Builtins::load(&self.kernels)?);

        // Only graphs gain from dependent launch: a stream's kernels come no faster than the host's calls.
        let mut all = opened.into_iter().map(|lane| {
            let dependent_launch = self.dependent_launch && lane.index() >= lanes.total();
            GpuLane::new(lane, builtins.clone(), dependent_launch)
        });
        let for_workers = all.by_ref().take(lanes.total()).collect();
        let background = Background {
            capture_lane: Mutex::new(all.next().expect("the capture lane was opened above")),
            trial_lane: all.next().map(Mutex::new),
            handles,
            library_bytes: free_before.saturating_sub(context.free_memory()?),
        };
        assert!(self.background.set(background).is_ok(), "the lanes were opened twice");
        Ok(for_workers)
    }

    /// The device memory that making the lanes took.
    pub fn library_bytes(&self) -> usize {
        self.background().library_bytes
    }

    /// The library handles for choosing plans.
    pub(crate) fn handles(&self) -> &PlanningHandles {
        &self.background().handles
    }

    /// Runs `body` on the lane on which graphs are captured, with its context current.
    pub(crate) fn with_capture_lane<T>(
        &self,
        body: impl FnOnce(&mut GpuLane) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let mut lane = self.background().capture_lane.lock();
        cuda::call(self.gpu.context(), || body(&mut lane))
    }

    /// Runs `body` on the lane on which the tuner captures and runs its trials, with its context
    /// current. The lane's lock lets one trial run at a time, so trials do not disturb each other's
    /// times.
    pub(crate) fn with_trial_lane<T>(
        &self,
        body: impl FnOnce(&mut GpuLane) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let lane = self.background().trial_lane.as_ref().expect("a tuned device has a trial lane");
        let mut lane = lane.lock();
        let _long_work = self.kernels().load_lock().begin_long_work();
        cuda::call(self.gpu.context(), || body(&mut lane))
    }

    fn background(&self) -> &Background {
        self.background.get().expect("the lanes are opened before anything else happens")
    }
}

impl Drop for GpuDevice {
    fn drop(&mut self) {
        self.kernels.stop();
        self.kernels.clear();
    }
}

impl Backend for GpuDevice {
    fn name(&self) -> String {
        self.info().name.clone()
    }

    /// A fifth of the free memory is left for the libraries, which load kernels and keep workspaces
    /// outside the pool.
    fn default_memory_limit(&self) -> usize {
        self.free_at_start / 5 * 4
    }

    fn page_size(&self) -> usize {
        self.gpu.page_size
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Memory>, DeviceError> {
        self.gpu.reserve(bytes)
    }

    fn open_streams(&self, lanes: Lanes) -> Result<Vec<Box<dyn Stream>>, DeviceError> {
        let lanes = self.open_lanes(lanes)?;
        Ok(lanes.into_iter().map(|lane| Box::new(lane) as _).collect())
    }

    fn can_share_launches(&self) -> bool {
        true
    }

    fn on_this_thread(&self, body: &mut dyn FnMut()) -> Result<(), DeviceError> {
        cuda::install_exit_guard();
        self.gpu.context().with(|| cuda::graph::outside_own_capture(body))
    }

    fn set_clock(&self) -> Result<(), DeviceError> {
        self.with_capture_lane(|lane| self.gpu.set_clock(lane.stream()))
    }

    fn as_gpu(&self) -> Option<&GpuDevice> {
        Some(self)
    }
}
