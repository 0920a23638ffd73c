//! Events that order a lane's work with that of other CUDA code in the process.

use std::ffi::c_void;
use std::time::Duration;

use super::driver::{Event, check, driver, driver_status, status};
use super::lane::Lane;
use crate::error::DeviceError;

/// An event on a lane's stream that other CUDA code may wait for.
pub struct ExportedEvent(Event);

impl ExportedEvent {
    /// Records an event after all the work that is on `lane` now.
    pub(crate) fn record(lane: &Lane) -> Result<Self, DeviceError> {
        let event = Event::new(&lane.stream().context)?;
        lane.stream().record(&event)?;
        Ok(Self(event))
    }

    /// The `CUevent`.
    pub fn raw(&self) -> *mut c_void {
        self.0.raw.cast()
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
