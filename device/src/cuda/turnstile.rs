//! Keeps pieces of work apart on the device, whichever lane or runtime they come from.
//!
//! Each GPU has a turnstile for persistent kernels. Such a kernel synchronises across its blocks, so
//! all must be resident. Two that each hold part of the card would wait for each other for ever.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::driver::{Context, Event, Stream};
use crate::error::DeviceError;

/// Holds an event that follows the last work let through.
pub(crate) struct Turnstile(Mutex<Event>);

impl Turnstile {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Ok(Self(Mutex::new(Event::new(context)?)))
    }

    /// Whether all that has passed is known to have finished. An error shows again at the next pass.
    pub(crate) fn is_clear(&self) -> bool {
        self.0.lock().is_finished().unwrap_or(false)
    }

    /// The one for this GPU's persistent kernels.
    pub(super) fn of(context: &Arc<Context>) -> Result<Arc<Self>, DeviceError> {
        static BY_GPU: Mutex<BTreeMap<i32, Weak<Turnstile>>> = Mutex::new(BTreeMap::new());
        let mut by_gpu = BY_GPU.lock();
        let known = by_gpu.entry(context.device()).or_default();
        if let Some(turnstile) = known.upgrade() {
            return Ok(turnstile);
        }
        let turnstile = Arc::new(Self::new(context)?);
        *known = Arc::downgrade(&turnstile);
        Ok(turnstile)
    }

    /// Orders what `enqueue` puts on `stream` after all that passed before. Only the device waits.
    pub(super) fn pass(
        &self,
        stream: &Stream,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let last = self.0.lock();
        stream.wait(&last)?;
        // Even a call that fails may have enqueued the kernel.
        let outcome = enqueue();
        stream.record(&last).and(outcome)
    }
}
