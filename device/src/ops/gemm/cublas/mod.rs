//! Matrix products by cuBLAS, which supports every product without a prologue and so is the fallback.

mod call;

use std::time::Duration;

use self::call::Call;
use super::planned::Launch;
use super::{Factors, Product};
use crate::backend::{GpuDevice, GpuLane, MIN_BLAS_WORKSPACE};
use crate::error::DeviceError;
use crate::kernel::builtin::Sum;
use crate::ops::MAX_CANDIDATES;
use crate::ops::epilogue_pass::{EpiloguePass, pass_time};
use crate::ops::scratch::{Scratch, Temporary};
use crate::plan::{Algorithm, Candidate, Plan, Target};
use crate::tensor::{Geometry, Operand, TensorDesc};

pub(super) struct Cublas;

impl Algorithm<Product> for Cublas {
    fn name(&self) -> &'static str {
        "cuBLAS"
    }

    fn supports(&self, product: &Product, _: &GpuDevice) -> bool {
        product.prologue.is_identity()
    }

    /// The bias and the epilogue are each one more kernel. Without whole packets, cuBLAS uses kernels
    /// for older GPUs.
    fn estimate(&self, product: &Product, _: &GpuDevice) -> Duration {
        let bytes = product.operands.map(|operand| operand.geometry.len() * product.dtype.size());
        let passes = u32::from(product.bias.is_some()) + u32::from(!product.epilogue.is_identity());
        let is_whole = |it: &TensorDesc| {
            it.aligned && it.geometry.strides.iter().all(|&stride| stride == 1 || stride % 8 == 0)
        };
        let [flops_per_second, bytes_per_second] =
            if product.operands.iter().all(is_whole) { [8.4e14, 4.5e12] } else { [1.2e14, 8e11] };
        let moving = bytes.iter().sum::<usize>() as f64 / bytes_per_second;
        let work = (product.flops() / flops_per_second).max(moving);
        passes * pass_time(bytes[2]) + Duration::from_secs_f64(3.4e-6 + work)
    }

    fn build(&self, product: &Product, target: Target<'_>) -> Result<Plan, DeviceError> {
        let call = suggested(product, target, 1)?
            .pop()
            .unwrap_or_else(|| Call::plain(&product.without_epilogue()));
        Ok(product.gpu_plan(CublasLaunch::new(product, call, target.gpu)?))
    }

    fn candidates<'a>(
        &'a self,
        product: &'a Product,
        target: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let candidate = |call: Call| {
            Ok(Candidate::new(call.name()?, move || {
                Ok(product.gpu_plan(CublasLaunch::new(product, call.clone(), target.gpu)?))
            }))
        };
        suggested(product, target, MAX_CANDIDATES)?.into_iter().map(candidate).collect()
    }
}

fn suggested(
    product: &Product,
    target: Target<'_>,
    count: usize,
) -> Result<Vec<Call>, DeviceError> {
    Call::suggested(
        &product.without_epilogue(),
        target.gpu,
        product.workspace_limit(target.memory_limit),
        count,
    )
}

/// A cuBLAS call with its epilogue. A task's scratch block holds the temporary, and then the
/// workspace.
struct CublasLaunch {
    call: Call,
    /// The sums start from the bias. Otherwise the epilogue's kernel adds any bias.
    starts_from_bias: bool,
    /// The kernel that applies the epilogue, or `None` for the identity.
    epilogue: Option<EpiloguePass>,
    /// The temporary that receives the product if the epilogue reads `c`.
    temporary: Option<Temporary>,
    workspace_offset: usize,
}

impl CublasLaunch {
    fn new(product: &Product, call: Call, gpu: &GpuDevice) -> Result<Self, DeviceError> {
        let (mut scratch, result) = (Scratch::default(), product.operands[2].geometry);
        let dense = Geometry::contiguous(&result.dims);
        let temporary = product.in_place.then(|| scratch.temporary(product.dtype, dense));
        let sums = if product.in_place { dense } else { result };
        // In 16 bits it matters where the sum is rounded, and an epilogue must not change that.
        let starts_from_bias =
            product.bias.is_some() && (product.epilogue.is_identity() || product.dtype.size() == 2);
        let bias = product.bias.filter(|_| !starts_from_bias).map(|bias| bias.geometry);
        let terms = Vec::from_iter([sums].into_iter().chain(bias));
        let epilogue = (!product.epilogue.is_identity()).then(|| {
            EpiloguePass::new(gpu, &product.epilogue, product.dtype, &terms, result, false)
        });
        Ok(Self {
            call,
            starts_from_bias,
            epilogue: epilogue.transpose()?,
            temporary,
            workspace_offset: scratch.bytes,
        })
    }
}

impl Launch for CublasLaunch {
    fn algorithm(&self) -> String {
        format!("cuBLAS {}", self.call.name().unwrap_or_default())
    }

    fn scratch(&self) -> usize {
        self.workspace_offset + self.call.workspace()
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
        if operands[output].geometry.is_empty() {
            return Ok(());
        }
        let scratch = operands.get(output + 1).map_or(0, |scratch| scratch.address);
        let sums = self.temporary.as_ref().map_or(operands[output].view, |it| it.at(scratch));
        if self.starts_from_bias {
            let start = Sum { accumulate: factors.beta != 0.0, ..Sum::PLAIN };
            // SAFETY: the caller meets this function's contract, and the bias broadcasts along the
            // rows.
            unsafe { lane.sum(start, bias, &sums) }?;
            factors.beta = 1.0;
        }
        let [a, b] = [0, 1].map(|index| operands[index].address);
        // SAFETY: the caller meets this function's contract. The temporary and the workspace lie in
        // the task's scratch block.
        unsafe {
            if operands[0].geometry.is_empty() && factors.beta == 0.0 {
                lane.sum(Sum::PLAIN, [], &sums)?;
            } else {
                self.call.issue(
                    factors,
                    lane,
                    [a, b, sums.address, scratch + self.workspace_offset],
                )?;
            }
        }
        let Some(epilogue) = &self.epilogue else { return Ok(()) };
        let bias = bias.filter(|_| !self.starts_from_bias).map(|bias| bias.address);
        let terms = [sums.address].into_iter().chain(bias);
        // SAFETY: the caller meets this function's contract. Each input is the result itself or
        // disjoint from it.
        unsafe { epilogue.issue(lane, terms, operands, output) }
    }
}
