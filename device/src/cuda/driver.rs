//! The driver, its statuses, and owners for its contexts, streams and events.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use super::freed;
use super::libraries::LoadError;
use crate::error::DeviceError;

/// The oldest driver that can run tasks.
const OLDEST_DRIVER: u32 = 12_000;

/// The oldest that also has those of graphs and traces.
const RECENT_DRIVER: u32 = 12_080;
/// Statuses after which the context is unusable until the process ends.
const STICKY: [u32; 17] =
    [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// Makes a driver call, and names it in the error.
macro_rules! driver {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
pub(super) use driver;

pub(super) fn check(call: &'static str, status: CUresult) -> Result<(), DeviceError> {
    let words = || format!("{status:?} ({})", status as u32);
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError::OutOfMemory { call }),
        _ if STICKY.contains(&(status as u32)) => Err(DeviceError::Fatal { call, status: words() }),
        _ => Err(DeviceError::Call { call, status: words() }),
    }
}

/// The newest CUDA that the installed driver supports, as 1000 × major + 10 × minor.
pub fn driver_version() -> Result<u32, DeviceError> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(LoadError::NoDriver.into());
    }
    let mut version = 0;
    // SAFETY: writes one integer, and needs no initialisation.
    unsafe { driver!(cuDriverGetVersion(&mut version)) }?;
    Ok(version.unsigned_abs())
}

pub(super) fn require_recent_driver(feature: &str) -> Result<(), DeviceError> {
    if driver_version()? < RECENT_DRIVER {
        let problem = format!("{feature} need a driver for CUDA 12.8 or later; update the driver");
        return Err(DeviceError::Unsupported(problem));
    }
    Ok(())
}

/// A GPU as the driver describes it.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// Its product name.
    pub name: String,
    /// Its memory in bytes.
    pub memory: usize,
    /// Its compute capability, major and minor.
    pub capability: (u32, u32),
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    handle: sys::CUdevice,
}

/// The GPUs, by ordinal.
pub fn gpus() -> Result<Vec<GpuInfo>, DeviceError> {
    let version = driver_version()?;
    if version < OLDEST_DRIVER {
        return Err(LoadError::OldDriver { version }.into());
    }
    // SAFETY: the driver is present, and the flags must be zero.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(Vec::new()),
        status => check("cuInit", status)?,
    }
    let describe = |ordinal| {
        let handle = result::device::get(ordinal)?;
        // SAFETY: the driver has just given us this handle.
        let attribute = |name| unsafe { result::device::get_attribute(handle, name) };
        Ok(GpuInfo {
            name: result::device::get_name(handle)?,
            // SAFETY: as above.
            memory: unsafe { result::device::total_mem(handle) }?,
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            handle,
        })
    };
    (result::device::get_count().and_then(|count| (0..count).map(describe).collect()))
        .or_else(|DriverError(status)| check("listing the GPUs", status).map(|()| Vec::new()))
}

/// A reference to a GPU's primary context, which the rest of the process may share.
pub(crate) struct Context {
    raw: sys::CUcontext,
    pub(super) info: GpuInfo,
}

// SAFETY: the driver lets any number of threads use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain(ordinal: usize) -> Result<Arc<Self>, DeviceError> {
        let gpus = gpus()?;
        let count = gpus.len();
        let info =
            (gpus.into_iter().nth(ordinal)).ok_or(LoadError::NoSuchGpu { ordinal, count })?;
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is the driver's own.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, info.handle)) }?;
        Ok(Arc::new(Self { raw, info }))
    }

    pub(super) fn device(&self) -> sys::CUdevice {
        self.info.handle
    }

    /// Makes it current for good, on a thread of ours.
    pub(super) fn bind(&self) -> Result<(), DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxSetCurrent(self.raw)) }
    }

    /// Makes it current for `body` alone, so a caller's thread keeps its own context.
    pub(crate) fn with<T>(
        &self,
        body: impl FnOnce() -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw)) }?;
        let outcome = body();
        // SAFETY: undoes the push above.
        let popped = unsafe { driver!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        outcome.and_then(|value| popped.map(|()| value))
    }

    /// The bytes that nobody has taken on the GPU.
    pub(super) fn free_memory(&self) -> Result<usize, DeviceError> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes two integers.
        self.with(|| unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: undoes our one retain. All that was made in the context held an `Arc` of it.
        freed(unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.info.handle)) });
    }
}

/// A stream that is not ordered with the null stream.
pub(crate) struct Stream {
    pub(super) raw: sys::CUstream,
    pub(super) context: Arc<Context>,
}

// SAFETY: the driver lets any number of threads use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: writes one handle.
        context.with(|| unsafe { driver!(cuStreamCreate(&mut raw, NON_BLOCKING)) })?;
        Ok(Self { raw, context: context.clone() })
    }

    /// One whose blocks the GPU starts before those of other streams. It preempts none.
    pub(super) fn urgent(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let (mut raw, mut lowest, mut highest) = (ptr::null_mut(), 0, 0);
        // SAFETY: writes two integers and one handle.
        context.with(|| unsafe {
            driver!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            driver!(cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, highest))
        })?;
        Ok(Self { raw, context: context.clone() })
    }

    pub(super) fn record(&self, event: &Event) -> Result<(), DeviceError> {
        // SAFETY: both are alive.
        unsafe { driver!(cuEventRecord(event.raw, self.raw)) }
    }

    pub(super) fn wait(&self, event: &Event) -> Result<(), DeviceError> {
        // SAFETY: both are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub(super) fn synchronize(&self) -> Result<(), DeviceError> {
        // SAFETY: it is alive.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    pub(super) fn is_capturing(&self) -> Result<bool, DeviceError> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: it is alive, and the call writes one status.
        unsafe { driver!(cuStreamIsCapturing(self.raw, &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// The context's fatal error, if it has one.
    pub(super) fn fatal_error(&self) -> Option<DeviceError> {
        // SAFETY: it is alive.
        let outcome = unsafe { driver!(cuStreamQuery(self.raw)) };
        outcome.err().filter(|error| matches!(error, DeviceError::Fatal { .. }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets work in it finish.
        freed(self.context.with(|| unsafe { driver!(cuStreamDestroy_v2(self.raw)) }));
    }
}

/// A point on a stream.
pub(super) struct Event {
    pub(super) raw: sys::CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver lets any number of threads use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// One without a time stamp, which makes it cheaper.
    pub(super) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(super) fn timed(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: writes one handle.
        context.with(|| unsafe { driver!(cuEventCreate(&mut raw, flags as u32)) })?;
        let context = context.clone();
        Ok(Self { raw, context })
    }

    /// Both are timed and have finished.
    pub(super) fn seconds_since(&self, earlier: &Self) -> Result<f64, DeviceError> {
        let mut milliseconds = 0.0;
        // SAFETY: both are alive, and it writes one number.
        unsafe { driver!(cuEventElapsedTime_v2(&mut milliseconds, earlier.raw, self.raw)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    pub(super) fn is_finished(&self) -> Result<bool, DeviceError> {
        // SAFETY: it is alive.
        match unsafe { sys::cuEventQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and waits that are already enqueued do not need it.
        freed(self.context.with(|| unsafe { driver!(cuEventDestroy_v2(self.raw)) }));
    }
}
