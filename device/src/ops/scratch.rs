//! Divides a task's scratch block between a library's workspace and copies of operands that the
//! library cannot use where they are.

use gpulanes_pool::ALIGNMENT;

use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, View};

#[derive(Clone, Default)]
pub(super) struct Scratch {
    pub(super) bytes: usize,
}

impl Scratch {
    /// Reserves `bytes` and returns their offset.
    pub(super) fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        offset
    }

    /// Reserves room for a dense tensor.
    pub(super) fn temporary(&mut self, dtype: DType, geometry: Geometry) -> Temporary {
        Temporary(View { address: self.reserve(geometry.len() * dtype.size()), dtype, geometry })
    }
}

/// A buffer in scratch memory, which replaces an operand that a library cannot use where it is.
#[derive(Clone)]
pub(super) struct Temporary(View);

impl Temporary {
    pub(super) fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }

    /// See [`View::narrow`].
    pub(super) fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        Self(self.0.narrow(axis, start, len))
    }

    /// Returns the temporary's view in the scratch block that starts at `scratch`.
    pub(super) fn at(&self, scratch: usize) -> View {
        View { address: scratch + self.0.address, ..self.0 }
    }
}

/// Copies `input` to its temporary if it has one, and returns the address that the library should
/// read.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu). `scratch` is the task's scratch block.
pub(super) unsafe fn prepare_input(
    lane: &GpuLane,
    input: &View,
    temporary: Option<&Temporary>,
    scratch: usize,
) -> Result<usize, DeviceError> {
    let Some(copy) = temporary.map(|temporary| temporary.at(scratch)) else {
        return Ok(input.address);
    };
    // SAFETY: the caller meets this function's contract, and the temporary has the input's shape.
    unsafe { lane.copy(input, &copy) }?;
    Ok(copy.address)
}
