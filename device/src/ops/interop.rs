//! The ops that import and export memory. They wait for other code's event, record one for it, and
//! keep its memory alive.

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
pub use crate::cuda::foreign::{ExportedEvent, Handover};
use crate::cuda::graph::between_captures;
use crate::error::DeviceError;
use crate::scheduler::Scheduler;
use crate::tensor::Operand;

/// Keeps imported memory alive. The buffer and each task on it have a handle.
pub struct Owner {
    value: Mutex<Option<Box<dyn Send>>>,
    /// The event after which the runtime may use the memory. This becomes `None` once a lane has
    /// waited for it.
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
    /// If the import was refused, other code may still be writing the memory, so this waits for the
    /// event first.
    fn drop(&mut self) {
        let (value, ready) = (self.value.get_mut().take(), *self.ready.get_mut());
        let is_gpu = self.scheduler.is_gpu();
        self.scheduler.dispose(move || {
            // SAFETY: the caller of `new` guaranteed that the event lives as long as the value.
            let wait_on_host =
                |event| unsafe { foreign::wait_on_host(with_exposed_provenance_mut(event)) };
            match ready.map_or(Ok(()), wait_on_host) {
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

/// Waits until other code has written the task's one operand, which lies in this owner's memory.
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

/// Records an event and sends it to an [`EventReceiver`]. It touches no memory.
pub struct Export(Mutex<Option<oneshot::Sender<Option<ExportedEvent>>>>);

/// Receives the event of an [`Export`] once its task has been issued.
pub struct EventReceiver(Option<oneshot::Receiver<Option<ExportedEvent>>>);

impl Export {
    /// Creates an op for one task, with the receiver of its event.
    pub fn new() -> (Self, EventReceiver) {
        let (sender, receiver) = oneshot::channel();
        (Self(Mutex::new(Some(sender))), EventReceiver(Some(receiver)))
    }

    fn send_event(&self, event: Option<ExportedEvent>) {
        let sender = self.0.lock().take();
        // The receiver may have been dropped, and then needs no event.
        drop(sender.map(|sender| sender.send(event)));
    }
}

impl EventReceiver {
    /// Yields an event that follows the task, or `None` on a device where the task has already
    /// finished. It yields only once, and stays pending if the task does not run.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<ExportedEvent>> {
        let Some(Poll::Ready(received)) = self.0.as_mut().map(|from| Pin::new(from).poll(context))
        else {
            return Poll::Pending;
        };
        self.0 = None;
        received.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Op for Export {
    fn name(&self) -> &str {
        "export"
    }

    fn run_on_cpu(&self, _: Host<'_>) -> Result<(), DeviceError> {
        self.send_event(None);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        _: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        self.send_event(Some(ExportedEvent::record(lane)?));
        Ok(Progress::Issued)
    }
}

/// Drops `export` once all the work that is on `event`'s GPU now has finished, on any code's streams.
pub fn drop_when_idle(scheduler: &Scheduler, event: ExportedEvent, export: Box<dyn Send>) {
    /// One wait releases all that are listed before it, so the list stays short however busy the GPU is.
    static WAITING: Mutex<Vec<(ExportedEvent, Box<dyn Send>)>> = Mutex::new(Vec::new());
    if scheduler.check_process().is_err() {
        return;
    }
    WAITING.lock().push((event, export));
    scheduler.dispose(|| {
        let mut waiting = std::mem::take(&mut *WAITING.lock());
        while let Some(last) = waiting.pop() {
            let others = Vec::from_iter(waiting.extract_if(.., |it| it.0.shares_gpu_with(&last.0)));
            if let Err(error) = last.0.wait_for_all_streams() {
                tracing::warn!(%error, "exported memory is leaked");
                std::mem::forget((last, others));
            }
        }
    });
}

/// Another op, with the owners of its operands that lie outside the pool.
pub struct WithOwners {
    /// The op that the task runs.
    pub op: Arc<dyn Op>,
    /// The owners, which live until the task has completed.
    pub owners: Vec<Arc<Owner>>,
}

impl Op for WithOwners {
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
        // SAFETY: the caller meets this function's contract.
        unsafe { self.op.issue_on_gpu(lane, operands, resume) }
    }

    fn share_key(&self, operands: &[Operand]) -> Option<u64> {
        self.op.share_key(operands)
    }

    fn needs_worker(&self) -> bool {
        self.op.needs_worker()
    }

    fn timing(&self) -> Option<&Timing> {
        self.op.timing()
    }
}
