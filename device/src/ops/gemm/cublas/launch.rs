//! A cuBLAS call with the kernels around it: the copies, the bias and the epilogue.

use super::call::Call;
use super::staging::Staging;
use crate::backend::{GpuDevice, GpuLane, MIN_BLAS_WORKSPACE};
use crate::error::DeviceError;
use crate::kernel::builtin::Sum;
use crate::ops::epilogue_pass::EpiloguePass;
use crate::ops::gemm::planned::Launch;
use crate::ops::gemm::{Factors, Product};
use crate::ops::scratch::prepare_input;
use crate::tensor::Operand;

/// A task's scratch block holds the temporaries, and then the call's workspace.
pub(super) struct CublasLaunch {
    staging: Staging,
    call: Call,
    /// The sums start from the bias. Otherwise the epilogue's kernel adds any bias.
    starts_from_bias: bool,
    /// The kernel that applies the epilogue, or `None` for the identity.
    epilogue: Option<EpiloguePass>,
}

impl CublasLaunch {
    pub(super) fn new(
        product: &Product,
        staging: Staging,
        call: Call,
        gpu: &GpuDevice,
    ) -> Result<Self, DeviceError> {
        let result = product.operands[2].geometry;
        let sums = staging.copies[2].as_ref().map_or(result, |copy| *copy.geometry());
        // In 16 bits it matters where the sum is rounded, and an epilogue must not change that.
        let starts_from_bias =
            product.bias.is_some() && (product.epilogue.is_identity() || product.dtype.size() == 2);
        let bias = product.bias.filter(|_| !starts_from_bias).map(|bias| bias.geometry);
        let terms = Vec::from_iter([sums].into_iter().chain(bias));
        let epilogue = (!product.epilogue.is_identity()).then(|| {
            EpiloguePass::new(gpu, &product.epilogue, product.dtype, &terms, result, false)
        });
        Ok(Self { staging, call, starts_from_bias, epilogue: epilogue.transpose()? })
    }
}

impl Launch for CublasLaunch {
    fn algorithm(&self) -> String {
        format!("cuBLAS {}", self.staging.name(&self.call).unwrap_or_default())
    }

    fn scratch(&self) -> usize {
        self.staging.bytes + self.call.workspace()
    }

    fn recorded_blas_workspace(&self) -> usize {
        if self.call.is_plain() { MIN_BLAS_WORKSPACE } else { 0 }
    }

    unsafe fn issue(
        &self,
        product: &Product,
        mut factors: Factors,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (output, bias) = (product.output(), product.bias.as_ref().map(|_| &operands[2].view));
        let result = &operands[output].view;
        if result.geometry.is_empty() {
            return Ok(());
        }
        let scratch = operands.get(output + 1).map_or(0, |scratch| scratch.address);
        let [a, b, c] = &self.staging.copies;
        let temporary = c.as_ref().map(|it| it.at(scratch));
        let sums = temporary.as_ref().unwrap_or(result);
        if temporary.is_some() && factors.beta != 0.0 {
            // SAFETY: the caller meets this function's contract, and the temporary has the result's shape.
            unsafe { lane.copy(result, sums) }?;
        }
        if self.starts_from_bias {
            let start = Sum { accumulate: factors.beta != 0.0, ..Sum::PLAIN };
            // SAFETY: the caller meets this function's contract, and the bias broadcasts along the
            // rows.
            unsafe { lane.sum(start, bias, sums) }?;
            factors.beta = 1.0;
        }
        // SAFETY: the caller meets this function's contract. The temporaries and the workspace lie in
        // the task's scratch block.
        unsafe {
            if operands[0].geometry.is_empty() && factors.beta == 0.0 {
                lane.sum(Sum::PLAIN, [], sums)?;
            } else {
                for padding in &self.staging.zeros {
                    lane.sum(Sum::PLAIN, [], &padding.at(scratch))?;
                }
                let a = prepare_input(lane, &operands[0].view, a.as_ref(), scratch)?;
                let b = prepare_input(lane, &operands[1].view, b.as_ref(), scratch)?;
                self.call.issue(
                    factors,
                    lane,
                    [a, b, sums.address, scratch + self.staging.bytes],
                )?;
            }
        }
        let bias = bias.filter(|_| !self.starts_from_bias).map(|bias| bias.address);
        let terms = [sums.address].into_iter().chain(bias);
        match (&self.epilogue, &temporary) {
            // SAFETY: the caller meets this function's contract. Each input is the result itself or
            // disjoint from it.
            (Some(epilogue), _) => unsafe { epilogue.issue(lane, terms, operands, output) },
            // SAFETY: the caller meets this function's contract, and the temporary has the result's shape.
            (None, Some(temporary)) => unsafe { lane.copy(temporary, result) },
            (None, None) => Ok(()),
        }
    }
}
