//! Keeps pieces of work from overlapping on the GPU, whichever lane or runtime they come from.
//!
//! Each GPU has one such mutex for persistent kernels. A persistent kernel synchronises across its
//! blocks, so all of them must be resident. Two that each held part of the card would wait for each
//! other for ever.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::driver::{Context, Event, Stream};
use crate::error::DeviceError;

/// A mutex that streams wait for, without blocking the host. Its event is recorded after the last
/// work that ran under it.
pub(crate) struct GpuMutex(Mutex<Event>);

impl GpuMutex {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Ok(Self(Mutex::new(Event::new(context)?)))
    }

    /// Returns the mutex for this GPU's persistent kernels.
    pub(super) fn for_persistent_kernels(context: &Arc<Context>) -> Result<Arc<Self>, DeviceError> {
        static BY_GPU: Mutex<BTreeMap<i32, Weak<GpuMutex>>> = Mutex::new(BTreeMap::new());
        let mut by_gpu = BY_GPU.lock();
        let known = by_gpu.entry(context.device()).or_default();
        if let Some(mutex) = known.upgrade() {
            return Ok(mutex);
        }
        let mutex = Arc::new(Self::new(context)?);
        *known = Arc::downgrade(&mutex);
        Ok(mutex)
    }

    /// Whether all work under the mutex is known to have finished. An error counts as unfinished,
    /// and is reported at the next use.
    pub(crate) fn is_idle(&self) -> bool {
        self.0.lock().is_finished().unwrap_or(false)
    }

    /// Orders what `enqueue` puts on `stream` after all earlier work under this mutex.
    pub(crate) fn run(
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
