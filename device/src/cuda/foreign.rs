//! Events that cross between a lane and the rest of the process.

use std::ffi::c_void;

use super::GpuLane;
use super::driver::{Event, driver};
use crate::error::DeviceError;

/// A point on a lane's stream that other code may wait for.
pub struct Milestone(Event);

impl Milestone {
    /// Stands for all that is on `lane` now.
    pub(crate) fn record(lane: &GpuLane) -> Result<Self, DeviceError> {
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
pub(crate) unsafe fn wait_for(lane: &GpuLane, event: *mut c_void) -> Result<(), DeviceError> {
    // SAFETY: the caller's promise, and the stream is alive.
    unsafe { driver!(cuStreamWaitEvent(lane.stream().raw, event.cast(), 0)) }
}
