//! Lends a tensor's memory to other code.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use gpulanes_device::ops::interop::{self, Issuance, Milestone};
use gpulanes_device::{Access, LaneKind, PoolMemory, block_on};

use super::{CudaEvent, DevicePointer};
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{Completion, Error, Scope, Tensor};

/// The handing over of a tensor's memory. See [`Scope::export`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Export {
    scope: Scope,
    tensor: Tensor,
    access: Access,
}

impl Scope {
    /// Gives other code `tensor`'s address, an event that follows the tasks submitted so far to write
    /// it, and an owner for its memory. Nothing is copied.
    ///
    /// The runtime does not see what that code does, and waits for none of it. So until it has finished,
    /// keep the [`Exported`] and submit no task that writes the tensor. To carry on without waiting for
    /// it, [`import`](Self::import) the memory with an event of that code's, and the `Exported` as owner.
    pub fn export(&self, tensor: &Tensor) -> Export {
        Export { scope: self.clone(), tensor: tensor.clone(), access: Access::Read }
    }
}

impl Export {
    /// Lets the other code write the elements: the event follows their readers too, and this counts
    /// as a write. Until that code has finished, submit no task that reads them either.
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
        let (op, issuance) = interop::Export::new();
        let body = Body {
            unrecordable: Some("export an output of a replay"),
            ..Body::new(Arc::new(op), LaneKind::Compute, Duration::ZERO)
        };
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.uses("the tensor", &self.tensor, self.access);
        let completion = spec.admit(body, caller)?.completion(&spec);
        Ok(Exporting { issuance, completion, borrow })
    }
}

#[derive(Clone)]
struct Borrow {
    tensor: Tensor,
    _memory: PoolMemory,
}

/// Resolves once the event has been recorded, or to the error that marks the tensor. Like any task, an
/// export may stay on the host until long work ahead of it has finished. Dropping this only drops a handle
/// on the tensor.
#[must_use = "there is no pointer unless it is awaited or waited for"]
pub struct Exporting {
    issuance: Issuance,
    completion: Completion,
    borrow: Borrow,
}

impl Exporting {
    /// Blocks until it resolves. On a thread of a runtime, it fails rather than block.
    pub fn wait(self) -> Result<Exported, Error> {
        block_on(self).map_err(Error::would_deadlock)?
    }
}

impl Future for Exporting {
    type Output = Result<Exported, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { issuance, completion, borrow } = &mut *self;
        // In this order, a task that is seen to have succeeded is then seen to have been issued.
        if let Poll::Ready(Err(error)) = Pin::new(completion).poll(context) {
            return Poll::Ready(Err(error));
        }
        let milestone = ready!(issuance.poll(context));
        Poll::Ready(Ok(Exported { borrow: borrow.clone(), milestone }))
    }
}

impl fmt::Debug for Exporting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exporting").field(&self.borrow.tensor).finish()
    }
}

/// Keeps a tensor's memory and an event alive for other code.
///
/// That holds past a [shutdown](crate::Runtime::shutdown), when dropping the last one frees the pool.
pub struct Exported {
    borrow: Borrow,
    milestone: Option<Milestone>,
}

impl Exported {
    /// The first element. [`Tensor::strides`] says where the others are.
    pub fn pointer(&self) -> DevicePointer {
        DevicePointer(self.borrow.tensor.0.view.address)
    }

    /// What a stream must wait for before it touches the elements. On the CPU device there is none,
    /// and they are ready.
    pub fn event(&self) -> Option<CudaEvent> {
        self.milestone.as_ref().map(|milestone| CudaEvent::from_ptr(milestone.raw()))
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exported").field(&self.borrow.tensor).finish()
    }
}
