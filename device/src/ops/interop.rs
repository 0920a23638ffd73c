//! Ops at the border to other code: waiting for its event, giving it one, and keeping its memory.

use std::ffi::c_void;
use std::pin::Pin;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::backend::{GpuLane, Op, Progress, Timing};
use crate::cpu::Host;
use crate::cuda::foreign;
pub use crate::cuda::foreign::Milestone;
use crate::cuda::graph::between_captures;
use crate::error::DeviceError;
use crate::scheduler::Scheduler;
use crate::tensor::Operand;

/// What keeps imported memory alive. The buffer and each task on it have a handle.
pub struct Owner {
    value: Mutex<Option<Box<dyn Send>>>,
    /// The event after which the memory is the runtime's, until a lane has waited for it.
    ready: Mutex<Option<usize>>,
    scheduler: Scheduler,
}

impl Owner {
    /// # Safety
    /// `ready` is a `CUevent` that lives as long as `value`.
    pub unsafe fn new(
        scheduler: &Scheduler,
        value: Box<dyn Send>,
        ready: Option<*mut c_void>,
    ) -> Self {
        let ready = ready.filter(|_| scheduler.is_gpu()).map(<*mut c_void>::expose_provenance);
        Self {
            value: Mutex::new(Some(value)),
            ready: Mutex::new(ready),
            scheduler: scheduler.clone(),
        }
    }
}

impl Drop for Owner {
    /// If the import was refused, other code may still be writing the memory.
    fn drop(&mut self) {
        let (value, ready) = (self.value.get_mut().take(), *self.ready.get_mut());
        let is_gpu = self.scheduler.is_gpu();
        self.scheduler.dispose(move || {
            // SAFETY: `new` was promised that the event lives as long as the value.
            let outwait = |event| unsafe { foreign::outwait(with_exposed_provenance_mut(event)) };
            match ready.map_or(Ok(()), outwait) {
                Ok(()) if is_gpu => between_captures(|| drop(value)),
                Ok(()) => drop(value),
                Err(error) => {
                    tracing::warn!(%error, "the owner of imported memory is leaked");
                    std::mem::forget(value);
                }
            }
        });
    }
}

/// Stands for other code's writing of its one operand, which lies in this owner's memory.
pub struct Import(pub Arc<Owner>);

impl Op for Import {
    fn name(&self) -> &str {
        "import"
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        _: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        let mut ready = self.0.ready.lock();
        if let Some(event) = *ready {
            // SAFETY: the owner keeps the event alive.
            unsafe { foreign::wait_for(lane, with_exposed_provenance_mut(event)) }?;
            // This task keeps the owner until it has completed, which is after the event.
            *ready = None;
        }
        Ok(Progress::Issued)
    }
}

/// Touches nothing, and tells its [`Issuance`] that it has been issued.
pub struct Export(Mutex<Option<oneshot::Sender<Option<Milestone>>>>);

/// Hears from an [`Export`].
pub struct Issuance(Option<oneshot::Receiver<Option<Milestone>>>);

impl Export {
    /// For one task.
    pub fn new() -> (Self, Issuance) {
        let (sender, receiver) = oneshot::channel();
        (Self(Mutex::new(Some(sender))), Issuance(Some(receiver)))
    }

    fn tell(&self, milestone: Option<Milestone>) {
        let sender = self.0.lock().take();
        // Nobody may be listening any more.
        drop(sender.map(|sender| sender.send(milestone)));
    }
}

impl Issuance {
    /// Gives, once, an event that follows the task, or `None` on a device where it has finished. It
    /// stays pending if the task does not run.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Milestone>> {
        let Some(Poll::Ready(heard)) = self.0.as_mut().map(|from| Pin::new(from).poll(context))
        else {
            return Poll::Pending;
        };
        self.0 = None;
        heard.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Op for Export {
    fn name(&self) -> &str {
        "export"
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        self.tell(None);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        _: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        self.tell(Some(Milestone::record(lane)?));
        Ok(Progress::Issued)
    }
}

/// Another op, with the owners of its operands that lie outside the pool.
pub struct Keeping {
    /// What runs.
    pub op: Arc<dyn Op>,
    /// What lives until the task has completed.
    pub owners: Vec<Arc<Owner>>,
}

impl Op for Keeping {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn run_on_cpu(&self, host: Host<'_>) -> Result<(), DeviceError> {
        self.op.run_on_cpu(host)
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        resume: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.op.issue_on_gpu(lane, operands, resume) }
    }

    fn timing(&self) -> Option<&Timing> {
        self.op.timing()
    }
}
