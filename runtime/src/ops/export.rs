//! Gives other CUDA code access to a tensor's memory.
#![allow(unsafe_code, reason = "takes a raw stream from other code")]

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use gpulanes_device::ops::interop::{self, EventReceiver, ExportedEvent};
use gpulanes_device::{Access, LaneKind, PoolMemory, block_on};

use super::{CudaEvent, CudaStream, DevicePointer};
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{Completion, Error, Scope, Tensor};

/// An export of a tensor's memory to other code. See [`Scope::export`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Export {
    scope: Scope,
    tensor: Tensor,
    access: Access,
}

impl Scope {
    /// Gives other code `tensor`'s address, an owner that keeps its memory alive, and an event that
    /// completes after the tasks submitted so far that write it. Nothing is copied.
    ///
    /// The runtime does not see what the other code does, and does not wait for it. So until that
    /// code has finished, keep the [`Exported`] and submit no task that writes the tensor. To
    /// continue without waiting for it, [`import`](Self::import) the memory again, with an event
    /// that the other code records and with the `Exported` as the owner.
    pub fn export(&self, tensor: &Tensor) -> Export {
        Export { scope: self.clone(), tensor: tensor.clone(), access: Access::Read }
    }
}

impl Export {
    /// Lets the other code write the elements. The event then also comes after the tasks that read
    /// them, and the export counts as a write. Until that code has finished, submit no task that
    /// reads the elements either.
    pub fn writable(mut self) -> Self {
        self.access = Access::Update;
        self
    }

    submit_methods!(Exporting);
}

impl Work for Export {
    type Output = Exporting;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Exporting, AttemptError> {
        const OP: &str = "export";
        self.scope.check_usable(OP, "the tensor", &self.tensor)?;
        let borrow =
            Borrow { tensor: self.tensor.clone(), _memory: self.scope.device().keep_memory()? };
        let (op, receiver) = interop::Export::new();
        let body = Body {
            unrecordable: Some("export an output of a replay"),
            ..Body::new(Arc::new(op), LaneKind::Compute, Duration::ZERO)
        };
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.uses("the tensor", &self.tensor, self.access);
        let completion = spec.admit(body, caller)?.completion(&spec);
        Ok(Exporting { receiver, completion, borrow })
    }
}

#[derive(Clone)]
struct Borrow {
    tensor: Tensor,
    _memory: PoolMemory,
}

/// A future that resolves once the export's event has been recorded, or to the error of the task
/// that failed to write the tensor. Like any task, an export may stay on the host until long work
/// ahead of it has finished. Dropping the future only drops a handle on the tensor.
#[must_use = "there is no pointer unless it is awaited or waited for"]
pub struct Exporting {
    receiver: EventReceiver,
    completion: Completion,
    borrow: Borrow,
}

impl Exporting {
    /// Blocks until the event has been recorded. On one of a runtime's own threads it fails rather
    /// than block.
    pub fn wait(self) -> Result<Exported, Error> {
        block_on(self).map_err(Error::would_deadlock)?
    }
}

impl Future for Exporting {
    type Output = Result<Exported, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { receiver, completion, borrow } = &mut *self;
        // The completion is polled first, so that a task that is seen to have succeeded is then
        // also seen to have been issued.
        if let Poll::Ready(Err(error)) = Pin::new(completion).poll(context) {
            return Poll::Ready(Err(error));
        }
        let event = ready!(receiver.poll(context));
        Poll::Ready(Ok(Exported { borrow: borrow.clone(), event }))
    }
}

impl fmt::Debug for Exporting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exporting").field(&self.borrow.tensor).finish()
    }
}

/// Keeps a tensor's memory and an event alive for other code.
///
/// The memory stays valid even after a [shutdown](crate::Runtime::shutdown). The pool is then freed
/// when the last export is dropped.
pub struct Exported {
    borrow: Borrow,
    event: Option<ExportedEvent>,
}

impl Exported {
    /// The address of the first element. [`Tensor::strides`] says where the others are.
    pub fn pointer(&self) -> DevicePointer {
        DevicePointer(self.borrow.tensor.0.view.address)
    }

    /// The event that a stream must wait for before it touches the elements. On the CPU device
    /// there is none, because the elements are ready.
    pub fn event(&self) -> Option<CudaEvent> {
        self.event.as_ref().map(|event| CudaEvent::from_ptr(event.raw()))
    }

    /// Makes later work on `stream` wait for the [`event`](Self::event), if there is one.
    ///
    /// # Safety
    /// `stream` is a live stream of the tensor's GPU, or stands for one of its default streams.
    pub unsafe fn order_stream(&self, stream: CudaStream) -> Result<(), Error> {
        // SAFETY: the caller meets this function's contract.
        let order = |event: &ExportedEvent| unsafe { event.order(stream.as_ptr()) };
        self.event.as_ref().map_or(Ok(()), order).map_err(Error::of_device)
    }

    /// Drops the export once all the work that is on the GPU now has finished, on any code's streams.
    /// This suits other code that frees a tensor while its kernels still use it, as PyTorch does.
    ///
    /// The call does not block. A background thread synchronises the device, which invalidates a stream
    /// capture that other code has in progress then.
    pub fn drop_when_idle(self) {
        if let Some(event) = self.event {
            let core = self.borrow.tensor.0.buffer.core.clone();
            interop::drop_when_idle(&core.device, event, Box::new(self.borrow));
        }
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exported").field(&self.borrow.tensor).finish()
    }
}
