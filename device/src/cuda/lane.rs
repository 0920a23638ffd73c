//! One stream with the handles, plans and staging memory that only its worker uses.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use lru::LruCache;

use super::clock::Stamps;
use super::cudnn::bindings::BindingsCache;
use super::device::Common;
use super::driver::{self, Event, driver};
use super::staging::Staging;
use super::turnstile::Turnstile;
use super::{cublas, cudnn, freed};
use crate::backend::{EVENTS_PER_LANE, Op, Progress, Stream};
use crate::error::DeviceError;
use crate::ops::elementwise::Kernels;
use crate::tensor::{Operand, View};

pub(crate) type LanePlan = Box<dyn Any + Send>;

/// Names a choice that all lanes share. Each lane builds its own plan from it, because a plan
/// belongs to the cuDNN handle that built it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PlanId(u64);

impl PlanId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What a lane is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Compute,
    Copy,
    /// The planner's: it chooses engines, captures graphs and times them.
    Planning,
}

/// A lane of a [`GpuDevice`](super::GpuDevice). Fields are freed in this order.
pub struct GpuLane {
    plans: LruCache<PlanId, LanePlan>,
    /// A plan may own the code of kernels in flight. It waits here for the next event, and then in
    /// `evicted_before` for that event to finish.
    evicted: Vec<LanePlan>,
    evicted_before: [Vec<LanePlan>; EVENTS_PER_LANE],
    bindings: BindingsCache,
    cudnn: Option<cudnn::Handle>,
    cublas: Option<cublas::Handle>,
    staging: Option<Staging>,
    stamps: Stamps,
    /// Exclusive work has been captured, which takes its turn only when its graph is launched.
    captured_exclusive: Cell<bool>,
    stream: Arc<driver::Stream>,
    /// Those of all lanes, lane by lane.
    events: Arc<[Event]>,
    index: usize,
    purpose: Purpose,
    launches: u64,
    common: Arc<Common>,
}

impl GpuLane {
    pub(super) fn open(
        common: Arc<Common>,
        index: usize,
        stream: driver::Stream,
        events: Arc<[Event]>,
        purpose: Purpose,
    ) -> Result<Self, DeviceError> {
        let (stream, libraries) = (Arc::new(stream), common.libraries);
        let computes = purpose != Purpose::Copy;
        // Without cuDNN, all but convolutions and RNNs still works.
        let cudnn = libraries.cudnn().ok().filter(|_| computes);
        let cublas = libraries.cublas().ok().filter(|_| computes);
        Ok(Self {
            plans: LruCache::sparse(
                NonZeroUsize::new(common.plan_limit).unwrap_or(NonZeroUsize::MIN),
            ),
            evicted: Vec::new(),
            bindings: BindingsCache::new(),
            evicted_before: std::array::from_fn(|_| Vec::new()),
            cudnn: (cudnn.map(|api| cudnn::Handle::new(api, stream.clone()))).transpose()?,
            cublas: (cublas
                .map(|api| cublas::Handle::new(api, stream.clone(), purpose == Purpose::Compute)))
            .transpose()?,
            staging: (!computes).then(|| Staging::new(&common.context)).transpose()?,
            stamps: Stamps::default(),
            captured_exclusive: Cell::new(false),
            stream,
            events,
            index,
            purpose,
            launches: 0,
            common,
        })
    }

    /// The `CUstream`.
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.raw.cast()
    }

    /// The `cublasHandle_t` of a compute lane.
    pub fn raw_cublas(&self) -> Option<*mut c_void> {
        self.cublas.as_ref().map(|handle| handle.raw.cast())
    }

    /// The `cudnnHandle_t` of a compute lane, if cuDNN is installed.
    pub fn raw_cudnn(&self) -> Option<*mut c_void> {
        self.cudnn.as_ref().map(|handle| handle.raw.cast())
    }

    /// Blocks until the stream is empty. Workers never do.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        self.stream.synchronize()
    }

    pub(crate) fn index(&self) -> usize {
        self.index
    }

    /// Only graphs gain from that, since a stream's kernels come no faster than the host sends them.
    pub(super) fn starts_kernels_early(&self) -> bool {
        self.purpose == Purpose::Planning && self.common.starts_early
    }

    pub(super) fn stream(&self) -> &driver::Stream {
        &self.stream
    }

    pub(crate) fn new_turnstile(&self) -> Result<Turnstile, DeviceError> {
        Turnstile::new(&self.common.context)
    }

    /// Orders what `enqueue` puts on the stream after all that has passed `turnstile`.
    pub(crate) fn pass(
        &self,
        turnstile: &Turnstile,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        turnstile.pass(&self.stream, enqueue)
    }

    /// See [`Calls::exclusively`]. The stream is not capturing.
    pub(crate) fn exclusively(
        &self,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.pass(&self.common.turnstile, enqueue)
    }

    /// Whether exclusive work has been captured since the last call.
    pub(crate) fn take_captured_exclusive(&mut self) -> bool {
        self.captured_exclusive.take()
    }

    /// Hands over every plan, for the graph that was captured with them to keep.
    pub(crate) fn take_plans(&mut self) -> Vec<LanePlan> {
        let mut plans = std::mem::take(&mut self.evicted);
        plans.extend(std::iter::from_fn(|| self.plans.pop_lru()).map(|(_, plan)| plan));
        plans
    }

    pub(crate) fn kernels(&self) -> &Kernels {
        &self.common.kernels
    }

    pub(crate) fn cublas(&self) -> Result<&cublas::Handle, DeviceError> {
        self.cublas.as_ref().ok_or_else(|| wrong_lane("cuBLAS"))
    }

    pub(crate) fn cudnn(&self) -> Result<&cudnn::Handle, DeviceError> {
        self.cudnn.as_ref().ok_or_else(|| wrong_lane("cuDNN"))
    }

    pub(crate) fn staging(&mut self) -> Result<&mut Staging, DeviceError> {
        self.staging.as_mut().ok_or_else(|| wrong_lane("staging memory"))
    }

    /// Lends this lane's plan for `id`, which `build` makes if the lane has none.
    pub(crate) fn with_plan<P: Any + Send, T>(
        &mut self,
        id: PlanId,
        build: impl FnOnce(&cudnn::Handle) -> Result<P, DeviceError>,
        body: impl FnOnce(&mut P, Calls<'_>) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let calls = Calls {
            cudnn: self.cudnn.as_ref().ok_or_else(|| wrong_lane("cuDNN"))?,
            bindings: &mut self.bindings,
            captured_exclusive: &self.captured_exclusive,
            stream: &self.stream,
            common: &self.common,
        };
        if let Some(plan) = self.plans.get_mut(&id).and_then(|plan| plan.downcast_mut()) {
            return body(plan, calls);
        }
        let mut plan = Box::new(build(calls.cudnn)?);
        let outcome = body(&mut plan, calls);
        self.evicted.extend(self.plans.push(id, plan).map(|(_, old)| old));
        super::rearm_exit_hook();
        outcome
    }

    /// Enqueues a copy between any two of device memory and staging memory.
    ///
    /// # Safety
    /// As for [`Stream::launch`], with `len` bytes read at `from` and written at `to`.
    pub(crate) unsafe fn copy(
        &self,
        from: usize,
        to: usize,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemcpyAsync(to as u64, from as u64, len, self.stream.raw)) }
    }

    /// Enqueues the setting of `len` bytes from `start` on.
    ///
    /// # Safety
    /// As for [`Stream::launch`], with these bytes written.
    pub(crate) unsafe fn set_bytes(
        &self,
        start: usize,
        len: usize,
        byte: u8,
    ) -> Result<(), DeviceError> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { driver!(cuMemsetD8Async(start as u64, byte, len, self.stream.raw)) }
    }

    fn event(&self, lane: usize, event: usize) -> &Event {
        &self.events[lane * EVENTS_PER_LANE + event]
    }
}

/// What a lane's plan runs with.
pub(crate) struct Calls<'a> {
    pub(crate) bindings: &'a mut BindingsCache,
    pub(crate) cudnn: &'a cudnn::Handle,
    captured_exclusive: &'a Cell<bool>,
    stream: &'a driver::Stream,
    common: &'a Common,
}

impl Calls<'_> {
    /// Keeps what `enqueue` puts on the stream apart from all other exclusive work on this GPU.
    pub(crate) fn exclusively(
        &self,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        match self.stream.is_capturing()? {
            true => enqueue().inspect(|()| self.captured_exclusive.set(true)),
            false => self.common.turnstile.pass(self.stream, enqueue),
        }
    }
}

fn wrong_lane(missing: &str) -> DeviceError {
    DeviceError::Unsupported(format!("this lane has no {missing}"))
}

impl Stream for GpuLane {
    fn attach(&mut self) -> Result<(), DeviceError> {
        self.common.context.bind()
    }

    unsafe fn launch(
        &mut self,
        op: &dyn Op,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { op.issue_on_gpu(self, operands, resume) };
        self.launches += 1;
        if self.launches.is_power_of_two() {
            super::rearm_exit_hook();
        }
        // A library reports an earlier kernel's trap as a failure of this call.
        outcome.map_err(|error| self.stream.fatal_error().unwrap_or(error))
    }

    unsafe fn poison(&mut self, view: &View) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.set_bytes(view.address, view.bytes(), 0xff) }
    }

    fn stamp(&mut self) -> Result<(), DeviceError> {
        self.stamps.push(&self.stream)
    }

    fn take_stamp(&mut self) -> Result<Instant, DeviceError> {
        let origin = self.common.origin.lock().clone();
        self.stamps.pop(&origin.expect("the clock is set before anything is traced"))
    }

    fn record(&mut self, event: usize) -> Result<(), DeviceError> {
        self.evicted_before[event].append(&mut self.evicted);
        if let Some(staging) = &mut self.staging {
            staging.recorded(event);
        }
        self.stream.record(self.event(self.index, event))
    }

    fn wait(&mut self, lane: usize, event: usize) -> Result<(), DeviceError> {
        self.stream.wait(self.event(lane, event))
    }

    fn is_finished(&mut self, event: usize) -> Result<bool, DeviceError> {
        let finished = self.event(self.index, event).is_finished()?;
        if finished {
            self.evicted_before[event].clear();
            if let Some(staging) = &mut self.staging {
                staging.finished(event);
            }
        }
        Ok(finished)
    }
}

impl Drop for GpuLane {
    fn drop(&mut self) {
        freed(self.common.context.with(|| {
            // The stream is empty unless the device was lost, when tasks complete without it.
            let outcome = self.stream.synchronize();
            self.plans.clear();
            self.evicted.clear();
            self.evicted_before.iter_mut().for_each(Vec::clear);
            outcome
        }));
    }
}
