//! Owners of streams and events.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::call::{check, driver, driver_status, status};
use super::context::Context;
use crate::cuda::ffi::warn_if_not_freed;
use crate::error::DeviceError;

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// A stream that is not ordered with the null stream.
pub(crate) struct Stream {
    pub(crate) raw: sys::CUstream,
    pub(crate) context: Arc<Context>,
}

// SAFETY: the driver lets any number of threads use a stream.
unsafe impl Send for Stream {}
// SAFETY: the reason for `Send` holds for `Sync` too.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one handle.
        context.with(|| unsafe { driver!(cuStreamCreate(&mut raw, NON_BLOCKING)) })?;
        Ok(Self { raw, context: context.clone() })
    }

    /// Makes a stream of the highest priority. The GPU starts its blocks before those of other
    /// streams, but preempts none that are running.
    pub(crate) fn urgent(context: &Arc<Context>) -> Result<Self, DeviceError> {
        let (mut raw, mut lowest, mut highest) = (ptr::null_mut(), 0, 0);
        // SAFETY: the call writes two integers and one handle.
        context.with(|| unsafe {
            driver!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            driver!(cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, highest))
        })?;
        Ok(Self { raw, context: context.clone() })
    }

    pub(crate) fn record(&self, event: &Event) -> Result<(), DeviceError> {
        // SAFETY: the stream and the event are alive.
        unsafe { driver!(cuEventRecord(event.raw, self.raw)) }
    }

    pub(crate) fn wait(&self, event: &Event) -> Result<(), DeviceError> {
        // SAFETY: the stream and the event are alive.
        unsafe { driver!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub(crate) fn synchronize(&self) -> Result<(), DeviceError> {
        // SAFETY: the stream is alive.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    pub(crate) fn is_capturing(&self) -> Result<bool, DeviceError> {
        let mut status = 0;
        // SAFETY: the stream is alive, and the call writes one status.
        unsafe { driver!(cuStreamIsCapturing(self.raw, &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
    }

    /// The context's fatal error, if it has one.
    pub(crate) fn fatal_error(&self) -> Option<DeviceError> {
        // SAFETY: the stream is alive.
        let outcome = unsafe { driver!(cuStreamQuery(self.raw)) };
        outcome.err().filter(|error| matches!(error, DeviceError::Fatal { .. }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream, and the driver lets the work in it finish.
        warn_if_not_freed(self.context.with(|| unsafe { driver!(cuStreamDestroy_v2(self.raw)) }));
    }
}

/// An event, which marks a point on a stream.
pub(crate) struct Event {
    pub(crate) raw: sys::CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver lets any number of threads use an event.
unsafe impl Send for Event {}
// SAFETY: the reason for `Send` holds for `Sync` too.
unsafe impl Sync for Event {}

impl Event {
    /// Makes an event without timing, which is cheaper to record.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(crate) fn timed(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one handle.
        context.with(|| unsafe { driver!(cuEventCreate(&mut raw, flags as u32)) })?;
        let context = context.clone();
        Ok(Self { raw, context })
    }

    /// Returns the time from `earlier` to this event. Both must be timed and must have finished.
    pub(crate) fn seconds_since(&self, earlier: &Self) -> Result<f64, DeviceError> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call writes one number.
        unsafe { driver!(cuEventElapsedTime(&mut milliseconds, earlier.raw, self.raw)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    pub(crate) fn is_finished(&self) -> Result<bool, DeviceError> {
        // SAFETY: the event is alive.
        match unsafe { driver_status!(cuEventQuery(self.raw)) }? {
            status::NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and waits that are already enqueued do not need it.
        warn_if_not_freed(self.context.with(|| unsafe { driver!(cuEventDestroy_v2(self.raw)) }));
    }
}
