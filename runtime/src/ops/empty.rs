//! Allocates a tensor without submitting a task.

use gpulanes_device::DType;

use crate::shape::Unchecked;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::tensor::Memory;
use crate::{Layout, Scope, Tensor};

/// A tensor for later tasks to write. See [`Scope::empty`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Empty {
    scope: Scope,
    dtype: DType,
    shape: Unchecked,
    layout: Layout,
}

impl Scope {
    /// Allocates a tensor without writing it. Tasks may fill it piece by piece. Reading a part that
    /// no submitted task writes is refused.
    pub fn empty(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Empty {
        Empty { scope: self.clone(), dtype, shape: shape.as_ref().into(), layout: Layout::RowMajor }
    }
}

impl Empty {
    /// Sets the layout of the new tensor.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    submit_methods!(Tensor);
}

impl Work for Empty {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let geometry = self.layout.arrange("empty", &self.shape)?;
        if let Some(recorder) = &self.scope.recorder {
            return Ok(recorder.empty(self.dtype, &geometry)?);
        }
        let bytes = geometry.len() * self.dtype.size();
        // The allocation has no edges, so it gets a block that no task is using.
        let lease = self
            .scope
            .device()
            .admission()?
            .allocate(&[bytes], caller.requester(&self.scope))?
            .remove(0);

        Ok(Tensor::new(&self.scope.core, Memory::Pool(lease), self.dtype, &geometry, None))
    }
}
