//! Ops at the border to other code: waiting for its event, giving it one, and keeping its memory.

use std::any::Any;
use std::ffi::c_void;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::backend::{Op, Progress};
use crate::cpu::Host;
pub use crate::cuda::foreign::Milestone;
use crate::cuda::{GpuLane, foreign};
use crate::dispatch::Timing;
use crate::error::DeviceError;
use crate::view::Operand;

/// Stands for other code's writing of its one operand.
pub struct Import {
    event: Option<usize>,
}

impl Import {
    /// # Safety
    /// `event` is a `CUevent` that lives until the task has completed.
    pub unsafe fn new(event: Option<*mut c_void>) -> Self {
        Self { event: event.map(<*mut c_void>::expose_provenance) }
    }
}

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
        if let Some(event) = self.event {
            // SAFETY: `new` was promised that.
            unsafe { foreign::wait_for(lane, std::ptr::with_exposed_provenance_mut(event)) }?;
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
    pub owners: Vec<Arc<dyn Any + Send + Sync>>,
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
