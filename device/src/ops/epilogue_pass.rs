//! An epilogue or a prologue as a kernel of its own, beside a library's call.

use std::time::Duration;

use smallvec::SmallVec;

use super::Epilogue;
use super::map_reduce::Map;
use crate::backend::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::expr::Expr;
use crate::tensor::{DType, Geometry, Operand};

/// Estimates the time of an element-wise kernel that reads and writes this many bytes.
pub(super) fn pass_time(bytes: usize) -> Duration {
    Duration::from_secs_f64(1.5e-6 + bytes as f64 / 1.5e12)
}

/// An epilogue as a kernel of its own, which runs after a library's call. It also adds up the terms
/// of the result: the library's product, and perhaps a residual and a bias.
pub(super) struct EpiloguePass {
    /// This is `None` if the output is empty.
    map: Option<Map>,
    tensors: usize,
}

impl EpiloguePass {
    /// Compiles the kernel. The up to three `terms` have the output's `dtype`, and broadcast to its
    /// shape.
    pub(super) fn new(
        gpu: &GpuDevice,
        epilogue: &Epilogue,
        dtype: DType,
        terms: &[Geometry],
        output: Geometry,
        accumulate: bool,
    ) -> Result<Self, DeviceError> {
        let sum = (0..terms.len()).map(Expr::variable).reduce(|sum, term| sum + term);
        let expression = epilogue.expression().substitute(|&variable| match variable {
            0 => sum.clone().unwrap_or_else(|| 0.0.into()),
            _ => Expr::variable(terms.len() + variable - 1),
        });
        let tensors = epilogue.tensors.iter().map(|&(dtype, desc)| (dtype, desc.geometry));
        let inputs = Vec::from_iter(terms.iter().map(|&term| (dtype, term)).chain(tensors));
        let map = Map::new(gpu, &expression, &inputs, (dtype, output), accumulate)?;
        Ok(Self { map, tensors: epilogue.tensors.len() })
    }

    /// Enqueues the kernel. The task's output is `operands[output]`, and the epilogue's tensors
    /// come just before it.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and the terms are at these addresses. Each
    /// input is the output itself or disjoint from it.
    pub(super) unsafe fn issue(
        &self,
        lane: &GpuLane,
        terms: impl IntoIterator<Item = usize>,
        operands: &[Operand],
        output: usize,
    ) -> Result<(), DeviceError> {
        let rest = operands[output - self.tensors..=output].iter().map(|operand| operand.address);
        let addresses: SmallVec<[_; 8]> = terms.into_iter().chain(rest).collect();
        // SAFETY: the caller meets this function's contract.
        self.map.as_ref().map_or(Ok(()), |map| unsafe { map.issue(lane, &addresses) })
    }
}
