//! Events that cross between a lane and the rest of the process.

use std::ffi::c_void;
use std::time::Duration;

use super::driver::{Event, check, driver, driver_status, status};
use super::lane::Lane;
use crate::error::DeviceError;

/// A point on a lane's stream that other code may wait for.
pub struct ExportedEvent(Event);

impl ExportedEvent {
    /// Stands for all that is on `lane` now.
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

/// Makes later work on `lane` wait for the latest record of someone else's event.
///
/// # Safety
/// `event` is a `CUevent` that is alive.
pub(crate) unsafe fn wait_for(lane: &Lane, event: *mut c_void) -> Result<(), DeviceError> {
    // SAFETY: the caller's promise, and the stream is alive.
    unsafe { driver!(cuStreamWaitEvent(lane.stream().raw, event.cast(), 0)) }
}

/// Blocks until someone else's event has happened, or its context is dead.
///
/// # Safety
/// `event` is a `CUevent` that is alive.
pub(crate) unsafe fn wait_on_host(event: *mut c_void) -> Result<(), DeviceError> {
    loop {
        // SAFETY: the caller's promise.
        match unsafe { driver_status!(cuEventQuery(event.cast())) }? {
            status::NOT_READY => std::thread::sleep(Duration::from_millis(1)),
            status => match check("cuEventQuery", status) {
                Err(DeviceError::Fatal { .. }) => return Ok(()),
                outcome => return outcome,
            },
        }
    }
}
