//! Divides a task's scratch block between a library's workspace and copies of awkward operands.

use gpulanes_pool::ALIGNMENT;

use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, View};

#[derive(Clone, Default)]
pub(super) struct Scratch {
    pub(super) bytes: usize,
}

impl Scratch {
    /// Sets `bytes` aside and returns their offset.
    pub(super) fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        offset
    }

    /// Sets room aside for a dense tensor.
    pub(super) fn stand_in(&mut self, dtype: DType, geometry: Geometry) -> StandIn {
        StandIn(View { address: self.reserve(geometry.len() * dtype.size()), dtype, geometry })
    }
}

/// A place in scratch memory for an operand that a library cannot use where it is.
#[derive(Clone)]
pub(super) struct StandIn(View);

impl StandIn {
    pub(super) fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }

    /// Its place in the scratch block at `scratch`.
    pub(super) fn at(&self, scratch: usize) -> View {
        View { address: scratch + self.0.address, ..self.0 }
    }
}

/// The address at which a library finds `input`, after a copy to its stand-in if it has one.
///
/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu). `scratch` is the task's scratch block.
pub(super) unsafe fn present(
    lane: &GpuLane,
    input: &View,
    stand_in: Option<&StandIn>,
    scratch: usize,
) -> Result<usize, DeviceError> {
    let Some(copy) = stand_in.map(|stand_in| stand_in.at(scratch)) else {
        return Ok(input.address);
    };
    // SAFETY: the caller's promise, and the stand-in has the input's shape.
    unsafe { lane.copy(input, &copy) }?;
    Ok(copy.address)
}
