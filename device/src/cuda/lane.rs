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
use super::exit::register_exit_handler;
use super::plan_id::PlanId;
use super::staging::{COMPUTE_LANE_BYTES, COPY_LANE_BYTES, Staging};
use super::{EVENTS_PER_LANE, cublas, cudnn, warn_if_not_freed};
use crate::error::DeviceError;

pub(crate) type LanePlan = Box<dyn Any + Send>;

/// What a lane is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Compute,
    Copy,
    /// Background threads capture graphs on this lane.
    Capture,
}

/// The driver and library resources of one lane. Fields are freed in this order.
pub struct Lane {
    plans: LruCache<PlanId, LanePlan>,
    /// The plans that were evicted since the last event. A plan may own the code of kernels in
    /// flight, so it moves to `evicted_before` at the next event, and is freed when that event has
    /// finished.
    evicted: Vec<LanePlan>,
    evicted_before: [Vec<LanePlan>; EVENTS_PER_LANE],
    bindings: BindingsCache,
    cudnn: Option<cudnn::Handle>,
    cublas: Option<cublas::Handle>,
    staging: Option<Staging>,
    stamps: Stamps,
    /// Whether exclusive work has been captured. The graph must then take the GPU's mutex when it
    /// is launched.
    captured_exclusive: Cell<bool>,
    stream: Arc<driver::Stream>,
    /// The events of all lanes, in the order of the lanes.
    events: Arc<[Event]>,
    index: usize,
    gpu: Arc<Gpu>,
}

impl Lane {
    /// Opens a lane that caches up to `plan_limit` plans, and always at least one.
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
        // Without cuDNN, everything except convolutions and RNNs still works.
        let cudnn = libraries.cudnn().ok().filter(|_| computes);
        let cublas = libraries.cublas().ok().filter(|_| computes);
        let staging_bytes = match purpose {
            Purpose::Compute => Some(COMPUTE_LANE_BYTES),
            Purpose::Copy => Some(COPY_LANE_BYTES),
            Purpose::Capture => None,
        };
        Ok(Self {
            plans: LruCache::sparse(NonZeroUsize::new(plan_limit).unwrap_or(NonZeroUsize::MIN)),
            evicted: Vec::new(),
            bindings: BindingsCache::new(),
            evicted_before: std::array::from_fn(|_| Vec::new()),
            cudnn: (cudnn.map(|api| cudnn::Handle::new(api, stream.clone()))).transpose()?,
            cublas: (cublas
                .map(|api| cublas::Handle::new(api, stream.clone(), purpose == Purpose::Compute)))
            .transpose()?,
            staging: staging_bytes.map(|bytes| Staging::new(gpu, bytes)).transpose()?,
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

    /// Blocks until the stream is empty. Workers must not call this.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        self.stream.synchronize()
    }

    pub(crate) fn index(&self) -> usize {
        self.index
    }

    pub(crate) fn stream(&self) -> &Arc<driver::Stream> {
        &self.stream
    }

    /// Like [`Calls::exclusively`], for a stream that is not capturing.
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

    /// Removes and returns every plan, so that the graph that was captured with them can keep them
    /// alive.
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

    /// Returns the address at which the GPU can read `bytes` as elements of this `size`, if they are pinned.
    pub(crate) fn pinned_address(&self, bytes: &[u8], size: usize) -> Option<usize> {
        self.gpu.pinned.address_of(bytes, size)
    }

    /// Calls `body` with this lane's plan for `id`. If the lane has none, `build` makes it first.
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
        register_exit_handler();
        outcome
    }

    /// Enqueues a copy. Each end may be in device memory or in pinned memory.
    ///
    /// # Safety
    /// Until it has finished, the copy may read `len` bytes at `from` and write as many at `to`.
    pub(crate) unsafe fn copy_bytes(
        &self,
        from: usize,
        to: usize,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller meets this function's contract.
        unsafe { driver!(cuMemcpyAsync(to as u64, from as u64, len, self.stream.raw)) }
    }

    /// Enqueues work that sets `len` bytes from `start` on to `byte`.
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
        // SAFETY: the caller meets this function's contract.
        unsafe { driver!(cuMemsetD8Async(start as u64, byte, len, self.stream.raw)) }
    }

    /// Runs the work that `enqueue` puts on the stream once to warm up and then `runs` times, and
    /// returns the shortest time. It blocks until the stream is empty, even if it fails.
    pub(crate) fn time(
        &self,
        runs: usize,
        enqueue: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<Duration, DeviceError> {
        self.time_after(&enqueue, runs, &enqueue)
    }

    /// Like [`Lane::time`], for work that may run only once. The time then includes part of the
    /// launch.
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

    /// Enqueues a time stamp, which records when the GPU reaches this point of the stream.
    pub(crate) fn push_stamp(&mut self) -> Result<(), DeviceError> {
        self.stamps.push(&self.stream)
    }

    /// Removes the oldest time stamp, which the GPU must have reached, and returns its time.
    pub(crate) fn pop_stamp(&mut self) -> Result<Instant, DeviceError> {
        let origin = self.gpu.clock_origin.lock().clone();
        self.stamps.pop(&origin.expect("the clock is set before anything is traced"))
    }

    /// Records this lane's `event` after all the work that is on the stream now.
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

/// The parts of a lane that a cuDNN plan needs in order to run.
pub(crate) struct Calls<'a> {
    pub(crate) bindings: &'a mut BindingsCache,
    pub(crate) cudnn: &'a cudnn::Handle,
    captured_exclusive: &'a Cell<bool>,
    stream: &'a driver::Stream,
    gpu: &'a Gpu,
}

impl Calls<'_> {
    /// Keeps the work that `enqueue` puts on the stream from overlapping any other exclusive work
    /// on this GPU.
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
        warn_if_not_freed(self.gpu.context().with(|| {
            // The stream is already empty unless the device was lost, in which case tasks complete
            // without waiting for it.
            let outcome = self.stream.synchronize();
            self.plans.clear();
            self.evicted.clear();
            self.evicted_before.iter_mut().for_each(Vec::clear);
            outcome
        }));
    }
}
