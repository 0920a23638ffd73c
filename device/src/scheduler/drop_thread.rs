//! The thread that drops the owners of imported memory. Freeing device memory can wait for the
//! whole GPU, so it must not happen on a caller's thread, a worker or a thread that makes plans.

use std::mem::ManuallyDrop;

use crossbeam::channel::{self, Sender};

use crate::error::{DeviceError, log_panic};
use crate::sync::Mutex;
use crate::threads;

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts on first use and ends when this is dropped, so it still serves a device that
/// has shut down.
#[derive(Default)]
pub(super) struct DropThread(Mutex<Option<Sender<Job>>>);

impl DropThread {
    /// Runs `job` on the thread. If the thread cannot start, what `job` owns is leaked, because it
    /// may still be in use.
    pub(super) fn run(&self, job: impl FnOnce() + Send + 'static) {
        let job = ManuallyDrop::new(job);
        match self.sender() {
            Ok(sender) => drop(sender.send(Box::new(ManuallyDrop::into_inner(job)))),
            Err(error) => tracing::warn!(%error, "the owner of imported memory is leaked"),
        }
    }

    fn sender(&self) -> Result<Sender<Job>, DeviceError> {
        let mut known = self.0.lock();
        if let Some(sender) = &*known {
            return Ok(sender.clone());
        }
        let (sender, jobs) = channel::unbounded::<Job>();
        threads::spawn("gpulanes-drop".into(), || jobs.into_iter().for_each(log_panic))?;
        Ok(known.insert(sender).clone())
    }
}
