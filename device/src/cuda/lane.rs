//! One stream with the handles, plans and staging memory that only its worker uses.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::clock::Stamps;
use super::cudnn::bindings::BindingsCache;
use super::device::Gpu;
use super::driver::{self, Event, driver};
use super::exit::rearm_exit_hook;
use super::plan_id::PlanId;
use super::staging::Staging;
use super::{EVENTS_PER_LANE, cublas, cudnn, freed};
use crate::error::DeviceError;

pub(crate) type LanePlan = Box<dyn Any + Send>;

/// What a lane is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Compute,
    Copy,
    /// Background threads capture graphs on it.
    Capture,
}

/// The driver and library resources of one lane. Fields are freed in this order.
pub struct Lane {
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
    /// Exclusive work has been captured, which must take the GPU's mutex when its graph is launched.
    captured_exclusive: Cell<bool>,
    stream: Arc<driver::Stream>,
    /// Those of all lanes, lane by lane.
    events: Arc<[Event]>,
    index: usize,
    gpu: Arc<Gpu>,
}

impl Lane {
    /// The lane keeps `plan_limit` plans, and at least its latest.
    pub(crate) fn open(
        gpu: &Arc<Gpu>,
        index: usize,
        stream: driver::Stream,
        events: Arc<[Event]>,
        purpose: Purpose,
        plan_limit: usize,
    ) -> Result<Self, DeviceError> {
        let (stream, libraries) = (Arc::new(stream), gpu.libraries);
        let computes = purpose != Purpose::Copy;
        // Without cuDNN, all but convolutions and RNNs still works.
        let cudnn = libraries.cudnn().ok().filter(|_| computes);
        let cublas = libraries.cublas().ok().filter(|_| computes);
        Ok(Self {
            plans: LruCache::sparse(NonZeroUsize::new(plan_limit).unwrap_or(NonZeroUsize::MIN)),
            evicted: Vec::new(),
            bindings: BindingsCache::new(),
            evicted_before: std::array::from_fn(|_| Vec::new()),
            cudnn: (cudnn.map(|api| cudnn::Handle::new(api, stream.clone()))).transpose()?,
            cublas: (cublas
                .map(|api| cublas::Handle::new(api, stream.clone(), purpose == Purpose::Compute)))
            .transpose()?,
            staging: (!computes).then(|| Staging::new(gpu.context())).transpose()?,
            stamps: Stamps::default(),
            captured_exclusive: Cell::new(false),
            stream,
            events,
            index,
            gpu: gpu.clone(),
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

    pub(crate) fn stream(&self) -> &Arc<driver::Stream> {
        &self.stream
    }

    /// See [`Calls::exclusively`]. The stream is not capturing.
    pub(crate) fn exclusively(
        &self,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.gpu.persistent_kernels.run(&self.stream, enqueue)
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
            gpu: &self.gpu,
        };
        if let Some(plan) = self.plans.get_mut(&id).and_then(|plan| plan.downcast_mut()) {
            return body(plan, calls);
        }
        let mut plan = Box::new(build(calls.cudnn)?);
        let outcome = body(&mut plan, calls);
        self.evicted.extend(self.plans.push(id, plan).map(|(_, old)| old));
        rearm_exit_hook();
        outcome
    }

    /// Enqueues a copy between any two of device memory and staging memory.
    ///
    /// # Safety
    /// Until it has finished, the copy may read `len` bytes at `from` and write as many at `to`.
    pub(crate) unsafe fn copy_bytes(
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
    /// Until it has finished, the work may write these bytes.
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

    /// Runs what `enqueue` puts on the stream once to warm up and then `runs` times, and returns the
    /// shortest of those. It blocks until the stream is empty, even if it fails.
    pub(crate) fn time(
        &self,
        runs: usize,
        enqueue: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<Duration, DeviceError> {
        self.time_after(&enqueue, runs, &enqueue)
    }

    /// The same for work that may run only once. Its time includes part of its launch.
    pub(crate) fn time_once(
        &self,
        enqueue: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<Duration, DeviceError> {
        self.time_after(|| Ok(()), 1, enqueue)
    }

    fn time_after(
        &self,
        warm_up: impl FnOnce() -> Result<(), DeviceError>,
        runs: usize,
        enqueue: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<Duration, DeviceError> {
        let events = (0..=runs).map(|_| Event::timed(self.gpu.context()));
        let events = events.collect::<Result<Vec<_>, _>>()?;
        // The runs are enqueued back to back, so that the host's launches overlap the GPU's work.
        let enqueued = warm_up().and_then(|()| {
            self.stream.record(&events[0])?;
            events[1..].iter().try_for_each(|end| enqueue().and_then(|()| self.stream.record(end)))
        });
        self.synchronize().and(enqueued)?;
        let mut times = events.windows(2).map(|pair| pair[1].seconds_since(&pair[0]));
        let least = times.try_fold(f64::MAX, |least, time| time.map(|time| time.min(least)))?;
        Ok(Duration::try_from_secs_f64(least).unwrap_or_default())
    }

    /// Has the GPU note the time at which it gets to this point.
    pub(crate) fn push_stamp(&mut self) -> Result<(), DeviceError> {
        self.stamps.push(&self.stream)
    }

    /// The oldest time noted and not yet taken, which the GPU has got to.
    pub(crate) fn pop_stamp(&mut self) -> Result<Instant, DeviceError> {
        let origin = self.gpu.clock_origin.lock().clone();
        self.stamps.pop(&origin.expect("the clock is set before anything is traced"))
    }

    /// Makes this lane's `event` stand for all that is on the stream now.
    pub(crate) fn record_event(&mut self, event: usize) -> Result<(), DeviceError> {
        self.evicted_before[event].append(&mut self.evicted);
        if let Some(staging) = &mut self.staging {
            staging.recorded(event);
        }
        self.stream.record(self.event(self.index, event))
    }

    /// Makes later work on this stream wait for another lane's `event`.
    pub(crate) fn wait_for_event(&self, lane: usize, event: usize) -> Result<(), DeviceError> {
        self.stream.wait(self.event(lane, event))
    }

    /// Whether this lane's `event` has finished. If so, it frees what the work before it used.
    pub(crate) fn poll_event(&mut self, event: usize) -> Result<bool, DeviceError> {
        let finished = self.event(self.index, event).is_finished()?;
        if finished {
            self.evicted_before[event].clear();
            if let Some(staging) = &mut self.staging {
                staging.finished(event);
            }
        }
        Ok(finished)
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
    gpu: &'a Gpu,
}

impl Calls<'_> {
    /// Keeps what `enqueue` puts on the stream apart from all other exclusive work on this GPU.
    pub(crate) fn exclusively(
        &self,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        match self.stream.is_capturing()? {
            true => enqueue().inspect(|()| self.captured_exclusive.set(true)),
            false => self.gpu.persistent_kernels.run(self.stream, enqueue),
        }
    }
}

fn wrong_lane(missing: &str) -> DeviceError {
    DeviceError::Unsupported(format!("this lane has no {missing}"))
}

impl Drop for Lane {
    fn drop(&mut self) {
        freed(self.gpu.context().with(|| {
            // The stream is empty unless the device was lost, when tasks complete without it.
            let outcome = self.stream.synchronize();
            self.plans.clear();
            self.evicted.clear();
            self.evicted_before.iter_mut().for_each(Vec::clear);
            outcome
        }));
    }
}
