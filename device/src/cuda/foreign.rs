//! Events that order a lane's work with that of other CUDA code in the process.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Context, Event, Stream, check, driver, driver_status, status};
use super::graph::between_captures;
use super::lane::Lane;
use crate::error::DeviceError;

/// An event on a lane's stream that other CUDA code may wait for.
pub struct ExportedEvent {
    event: Event,
    context: Arc<Context>,
}

impl ExportedEvent {
    /// Records an event after all the work that is on `lane` now.
    pub(crate) fn record(lane: &Lane) -> Result<Self, DeviceError> {
        let context = lane.stream().context.clone();
        let event = Event::new(&context)?;
        lane.stream().record(&event)?;
        Ok(Self { event, context })
    }

    /// The `CUevent`.
    pub fn raw(&self) -> *mut c_void {
        self.event.raw.cast()
    }

    /// Makes later work on other code's `stream` wait for the event.
    ///
    /// # Safety
    /// `stream` is a `CUstream` that is alive, or one of the two default streams.
    pub unsafe fn order(&self, stream: *mut c_void) -> Result<(), DeviceError> {
        // The current context says whose default stream is meant.
        // SAFETY: the caller meets this function's contract, and the event is alive.
        self.context
            .with(|| unsafe { driver!(cuStreamWaitEvent(stream.cast(), self.event.raw, 0)) })
    }

    /// Whether both events are on one GPU.
    pub(crate) fn shares_gpu_with(&self, other: &Self) -> bool {
        self.context.device() == other.context.device()
    }

    /// Blocks until the work that any code has put on any stream of the event's GPU has finished, or can
    /// no longer run after a fatal error.
    pub(crate) fn wait_for_all_streams(&self) -> Result<(), DeviceError> {
        // SAFETY: the call has no arguments, and the context is current.
        match between_captures(|| self.context.with(|| unsafe { driver!(cuCtxSynchronize()) })) {
            Err(DeviceError::Fatal { .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

/// A stream that other CUDA code makes wait for its own work, and an event that follows that wait.
pub struct Handover {
    stream: Stream,
    event: Event,
}

impl Handover {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Ok(Self { stream: Stream::new(context)?, event: Event::new(context)? })
    }

    /// The `CUstream`.
    pub fn stream(&self) -> *mut c_void {
        self.stream.raw.cast()
    }

    /// Records the event after all the work that is on the stream now, and returns its `CUevent`.
    pub fn record(&self) -> Result<*mut c_void, DeviceError> {
        self.stream.context.with(|| self.stream.record(&self.event))?;
        Ok(self.event.raw.cast())
    }
}

/// Makes later work on `lane` wait for the most recent record of an event that other code owns.
///
/// # Safety
/// `event` is a `CUevent` that is alive.
pub(crate) unsafe fn wait_for(lane: &Lane, event: *mut c_void) -> Result<(), DeviceError> {
    // SAFETY: the caller meets this function's contract, and the stream is alive.
    unsafe { driver!(cuStreamWaitEvent(lane.stream().raw, event.cast(), 0)) }
}

/// Blocks until an event that other code owns has finished, or its context has had a fatal error.
///
/// # Safety
/// `event` is a `CUevent` that is alive.
pub(crate) unsafe fn wait_on_host(event: *mut c_void) -> Result<(), DeviceError> {
    loop {
        // SAFETY: the caller meets this function's contract.
        match unsafe { driver_status!(cuEventQuery(event.cast())) }? {
            status::NOT_READY => std::thread::sleep(Duration::from_millis(1)),
            status => match check("cuEventQuery", status) {
                Err(DeviceError::Fatal { .. }) => return Ok(()),
                outcome => return outcome,
            },
        }
    }
}
