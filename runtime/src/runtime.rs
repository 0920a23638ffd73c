//! The runtime: its health, its unused memory and its shutdown.

use std::ops::Deref;
use std::time::Instant;

use gpulanes_device::may_block;

use crate::{Error, RuntimeBuilder, Scope};

/// One or more devices, each with its lanes, its workers and its memory pool. It dereferences to
/// its outermost [`Scope`], which has the ops and submits to the first device.
///
/// A device stays open until the last runtime, scope, tensor and future on it is dropped. It then
/// finishes its queue and frees everything in the background. [`Runtime::shutdown`] waits for that.
#[derive(Clone, Debug)]
pub struct Runtime(pub(crate) Scope);

impl Runtime {
    /// A builder with the default settings.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// How many devices the runtime was built with. [`Scope::on`] chooses one.
    pub fn devices(&self) -> usize {
        self.options.devices.numbered().len()
    }

    /// Fails if the runtime has been shut down or cancelled, or any device is lost. It does not
    /// block. [`Scope::device_health`] checks a single device.
    pub fn health(&self) -> Result<(), Error> {
        self.core.check_process()?;
        self.options.devices.all().try_for_each(|core| Scope::bare(core).device_health())?;
        self.check_can_submit()
    }

    /// Drops the spare instances of graphs, the cached copies of tensors and the idle pinned memory. It gives the
    /// pools' unused pages back to the system, and returns their bytes. It blocks until they are unmapped.
    pub fn trim(&self) -> Result<usize, Error> {
        self.core.check_process()?;
        self.options.devices.all().try_fold(0, |bytes, core| {
            core.evict_copies();
            let unmapped = core.device.trim().map_err(Error::would_deadlock)?;
            core.device.pinned().into_iter().for_each(|pool| pool.trim());
            Ok(bytes + unmapped)
        })
    }

    /// Refuses new tasks, finishes the queued ones, joins the workers and frees all device resources,
    /// blocking until that is done. Handles that remain are safe to use.
    ///
    /// At the `deadline`, if there is one, it cancels the tasks that have not been issued and
    /// returns [`Error::ShutdownLate`]. Nothing can stop a running task, so the shutdown then
    /// continues in the background, and another call can wait for it.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = gpulanes::Runtime::builder().build()?;
    /// rt.shutdown(Instant::now() + Duration::from_secs(30))?; // Or `None`, for as long as it takes.
    /// assert!(rt.health().is_err());
    /// # Ok(()) }
    /// ```
    pub fn shutdown(&self, deadline: impl Into<Option<Instant>>) -> Result<(), Error> {
        self.core.check_process()?;
        may_block().map_err(Error::would_deadlock)?;
        let (devices, deadline) = (&self.options.devices, deadline.into());
        devices.close();
        if devices.all().all(|core| core.device.wait_for_end(deadline)) {
            return Ok(());
        }
        let unfinished =
            devices.all().map(|core| core.device.stats().scheduler.pending_tasks).sum();
        self.cancel();
        Err(Error::ShutdownLate { unfinished })
    }
}

impl Deref for Runtime {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.0
    }
}
