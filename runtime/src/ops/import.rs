//! Tensors in memory that other code owns.
#![allow(unsafe_code, reason = "declares the contract of lending memory to the runtime")]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpulanes_device::ops::interop::{self, Owner};
use gpulanes_device::{Access, LaneKind};

use super::{CudaEvent, CudaStream, DevicePointer};
use crate::shape::Unchecked;
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::tensor::Memory;
use crate::{DType, Error, Layout, Scope, Tensor};

/// A tensor in other code's memory. See [`Scope::import`].
#[must_use = "it does nothing until it is submitted"]
pub struct Import {
    scope: Scope,
    pointer: DevicePointer,
    dtype: DType,
    shape: Unchecked,
    layout: Layout,
    ready: Option<CudaEvent>,
    owner: Arc<Owner>,
}

impl Scope {
    /// Makes a tensor of the dense elements at `pointer`, without a copy. They do not count towards the
    /// memory limit. Views of the tensor give other strides.
    ///
    /// Tasks on the tensor wait for the `ready` event on the device, which occupies a lane until
    /// the event has completed. The import itself uses none of the scope's tokens, and cannot be
    /// cancelled once it is submitted.
    ///
    /// `owner` is dropped on a background thread, with no CUDA context current, once the tensor has
    /// no handle left and its last task has finished. If the import is refused or never submitted,
    /// `owner` is dropped once `ready` has completed.
    ///
    /// # Safety
    /// Until `owner` is dropped:
    /// - the elements lie in memory of this scope's device, which on a GPU belongs to its primary
    ///   context. The memory is writable if any task writes the tensor;
    /// - the elements are initialised by the time that `ready` completes, or already if there is no
    ///   event;
    /// - `ready` is a live event that has been recorded, and it is not recorded again;
    /// - after that event, nothing else writes the elements, or reads those that a task writes, except
    ///   through [`Scope::export`]. That includes another tensor in the same memory.
    pub unsafe fn import(
        &self,
        pointer: DevicePointer,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        ready: Option<CudaEvent>,
        owner: impl Send + 'static,
    ) -> Import {
        // SAFETY: the caller of `import` guarantees that `ready` is a live event.
        let owner =
            unsafe { Owner::new(self.device(), Box::new(owner), ready.map(CudaEvent::as_ptr)) };
        Import {
            scope: self.clone(),
            pointer,
            dtype,
            shape: shape.as_ref().into(),
            layout: Layout::RowMajor,
            ready,
            owner: Arc::new(owner),
        }
    }
}

/// A stream for code that hands its memory over by making the receiver's stream wait, as DLPack does.
/// See [`Scope::handover`].
pub struct Handover(interop::Handover);

impl Scope {
    /// Makes a new stream on this scope's GPU, or returns `None` on the CPU device. Let the other code make
    /// it wait, and then pass [`Handover::record`]'s event to [`import`](Self::import), with the
    /// `Handover` as a part of the owner.
    pub fn handover(&self) -> Result<Option<Handover>, Error> {
        self.device_health()?;
        Ok(self.device().handover().map_err(Error::of_device)?.map(Handover))
    }
}

impl Handover {
    /// The stream, which lives as long as `self`.
    pub fn stream(&self) -> CudaStream {
        CudaStream::from_ptr(self.0.stream())
    }

    /// Records an event after all that the stream waits for now. It lives as long as `self`, and each call
    /// records the same event again.
    pub fn record(&self) -> Result<CudaEvent, Error> {
        self.0.record().map(CudaEvent::from_ptr).map_err(Error::of_device)
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handover").field(&self.stream()).finish()
    }
}

const OP: &str = "import";

impl Import {
    /// Sets the layout of the elements in memory. The default is row-major.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    submit_methods!(Tensor);

    fn check(&self, bytes: usize) -> Result<(), Error> {
        let (address, dtype) = (self.pointer.0, self.dtype);
        if address == 0
            || !address.is_multiple_of(dtype.size())
            || address.checked_add(bytes).is_none()
        {
            let problem =
                format_args!("{address:#x} cannot be the address of {bytes} bytes of {dtype}");
            return Err(Error::setting(OP, problem));
        }
        if self.ready.is_some() && !self.scope.device().is_gpu() {
            return Err(Error::setting(OP, "the CPU device cannot wait for a CUDA event"));
        }
        Ok(())
    }
}

impl Work for Import {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let geometry = self.layout.arrange(OP, &self.shape)?;
        self.check(geometry.len() * self.dtype.size())?;
        let memory = Memory::Imported { address: self.pointer.0, owner: self.owner.clone() };
        let tensor = Tensor::new(&self.scope.core, memory, self.dtype, &geometry, None);
        let op = interop::Import(self.owner.clone());
        // The time until the event completes is unknown. The wait must not be cancelled, because an
        // overwrite could then race with the other code.
        let cost = self.ready.is_none().then_some(Duration::ZERO);
        let body = Body {
            unrecordable: Some("import it before the recording"),
            ..Body::new(Arc::new(op), LaneKind::Compute, cost).auxiliary()
        };
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.uses("the tensor", &tensor, Access::Overwrite);
        spec.admit(body, caller)?;
        Ok(tensor.clone())
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} {:?} at {:#x})", self.dtype, self.shape, self.pointer.0)
    }
}
