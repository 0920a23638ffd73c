//! Attention without tensor cores, for any dtype and any GPU.

use std::time::Duration;

use super::Attention;
use super::launch::{Launch, header};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::kernel::{KernelSpec, Source};
use crate::plan::{Algorithm, Plan, Target};
use crate::tensor::DType;

/// The warps of a block, as in `kernel.cu`. Each takes one query.
const WARPS: usize = 8;

pub(super) struct Simple;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Spec {
    dtype: DType,
    mask: Option<DType>,
}

impl Algorithm<Attention> for Simple {
    fn name(&self) -> &'static str {
        "simple"
    }

    fn supports(&self, _: &Attention, _: &GpuDevice) -> bool {
        true
    }

    fn estimate(&self, attention: &Attention, _: &GpuDevice) -> Duration {
        Duration::from_secs_f64(5e-6 + attention.flops() / 3e12)
    }

    fn build(&self, attention: &Attention, target: Target<'_>) -> Result<Plan, DeviceError> {
        let spec = Spec { dtype: attention.dtype, mask: attention.mask.map(|(dtype, _)| dtype) };
        let kernel = (self.name().into(), target.gpu.kernels().get(&spec)?);
        Ok(attention.plan(Some(Launch::new(attention, kernel, [WARPS, 32 * WARPS, 0]))))
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let code = header(self.dtype, self.mask) + include_str!("kernel.cu");
        Source::new(format!("attention_simple_{}", self.dtype), &code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn the_kernel_compiles() {
        let cases = [(DType::F16, None), (DType::F64, Some(DType::F32))];
        assert_compiles(cases.map(|(dtype, mask)| (Spec { dtype, mask }, (7, 5))));
    }
}
