//! The handle that tasks are submitted through. Each op adds its own method, in [`crate::ops`].

use std::fmt;
use std::sync::Arc;

use gpulanes_device::{Device, Group};

use crate::error::Error;
use crate::futures::Completion;
use crate::graph::Tape;
use crate::runtime::Core;
use crate::tensor::{Memory, Tensor};

/// A cheap handle for submitting tasks that are flushed together, such as those of one request.
///
/// A [`Runtime`](crate::Runtime) dereferences to its outermost scope. Scopes do not affect the order
/// of tasks, and tensors pass freely between them.
#[derive(Clone)]
pub struct Scope {
    pub(crate) core: Arc<Core>,
    pub(crate) group: Arc<Group>,
    /// Where its tasks go if it records them.
    pub(crate) tape: Option<Arc<Tape>>,
}

impl Scope {
    pub(crate) fn root(core: Arc<Core>) -> Self {
        let group = core.everything.clone();
        Self { core, group, tape: None }
    }

    /// A new scope inside this one.
    pub fn scope(&self) -> Self {
        Self { group: self.group.child(), ..self.clone() }
    }

    /// Resolves when all tasks submitted so far through this scope, and those inside it, have
    /// finished. It reports the first failure among them that no flush of this scope has covered.
    #[must_use = "nothing waits unless it is awaited or waited for"]
    pub fn flush(&self) -> Completion {
        match self.tape {
            None => Completion::flush(self.device(), &self.group),
            Some(_) => Completion::refused(Error::waiting_for_recording("flush")),
        }
    }

    /// Grows by one with each write to `tensor`'s buffer that this scope's tasks are ordered with.
    pub(crate) fn version_of(&self, tensor: &Tensor) -> u64 {
        self.tape.as_ref().map_or_else(|| tensor.version(), |tape| tape.writes(tensor))
    }

    /// Refuses an `operand` of `op` that belongs to another runtime or recording.
    #[inline]
    pub(crate) fn check_usable(
        &self,
        op: &str,
        operand: impl fmt::Display,
        tensor: &Tensor,
    ) -> Result<(), Error> {
        let buffer = &tensor.0.buffer;
        if !Arc::ptr_eq(&buffer.core, &self.core) {
            return Err(Error::ForeignTensor { op: op.into(), operand: operand.to_string() });
        }
        match buffer.memory {
            Memory::Recorded { recording, .. }
                if self.tape.as_ref().is_none_or(|tape| tape.id != recording) =>
            {
                Err(Error::outside_recording(op, operand))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.core.device
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("device", &self.device().name()).finish_non_exhaustive()
    }
}
