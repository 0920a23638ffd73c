//! The built-in tensor-core kernel for small forward convolutions in 16 bits and channels-last.
//!
//! At a batch of one, cuDNN's tiles are too large to fill a GPU, and it copies a slice of channels
//! before and after its kernel. This kernel divides the depth of the sum as well, and takes any
//! strides and padding as they are.

mod launch;
mod spec;
mod tiling;

use std::time::Duration;

use self::launch::MmaLaunch;
use self::spec::Spec;
pub use self::tiling::Tiling;
use self::tiling::{CHUNK, Extents};
use super::{Conv, MAX_ELEMENTS, Pass};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::plan::{Algorithm, Candidate, Plan, Target};
use crate::tensor::{DType, Geometry, TensorDesc};

/// With extents up to this limit, no coordinate or count overflows 32 bits, and neither does a
/// small multiple of one.
const MAX_EXTENT: usize = 1 << 28;
/// The kernel has up to 64 copies of the epilogue, so a longer one would take too long to compile.
const MAX_EPILOGUE_NODES: usize = 48;

pub(super) struct Mma;

impl Algorithm<Conv> for Mma {
    fn name(&self) -> &'static str {
        "mma"
    }

    fn supports(&self, conv: &Conv, gpu: &GpuDevice) -> bool {
        conv.prologue.is_identity()
            && is_eligible(conv)
            && can_apply_epilogue(conv)
            && !tilings(conv, gpu).is_empty()
    }

    /// The kernel starts quickly, but without staging in shared memory it reaches only a part of
    /// the peak.
    fn estimate(&self, conv: &Conv, _: &GpuDevice) -> Duration {
        Duration::from_secs_f64(2e-6 + conv.flops() / 1e14)
    }

    fn build(&self, conv: &Conv, Target { gpu, .. }: Target<'_>) -> Result<Plan, DeviceError> {
        Ok(conv.gpu_plan(MmaLaunch::new(conv, gpu, tilings(conv, gpu)[0])?))
    }

    fn candidates<'a>(
        &'a self,
        conv: &'a Conv,
        Target { gpu, .. }: Target<'a>,
    ) -> Result<Vec<Candidate<'a>>, DeviceError> {
        let candidate = |tiling: Tiling| {
            let build = move || Ok(conv.gpu_plan(MmaLaunch::new(conv, gpu, tiling)?));
            Candidate::new(tiling.to_string(), build)
                .with_prefetch(move || gpu.kernels().prefetch(&Spec::new(conv, tiling)))
        };
        Ok(tilings(conv, gpu).into_iter().map(candidate).collect())
    }
}

/// Returns the tilings that can run `conv` on this GPU, the most promising first.
fn tilings(conv: &Conv, gpu: &GpuDevice) -> Vec<Tiling> {
    let (extents, mut tilings) = (Extents::of(conv), Tiling::ALL.to_vec());
    tilings.retain(|tiling| gpu.capability() >= tiling.min_capability() && tiling.suits(extents));
    let time = |tiling: &Tiling| tiling.microseconds(extents, gpu.info().multiprocessors);
    tilings.sort_by(|a, b| time(a).total_cmp(&time(b)));
    tilings
}

fn is_eligible(conv: &Conv) -> bool {
    let Conv { x, w, y, window, .. } = conv;
    let has_whole_chunks = |it: &TensorDesc| it.aligned && it.geometry.has_channel_packets(CHUNK);
    let numbers = [window.before, window.after, window.stride, window.dilation];
    (conv.pass, conv.groups, conv.accumulate, window.flipped) == (Pass::Forward, 1, false, false)
        && matches!(conv.dtype, DType::F16 | DType::BF16)
        && x.geometry.dims.len() <= 4
        && conv.has_product()
        && [x, w, y].into_iter().chain(&conv.residual).all(has_whole_chunks)
        && w.geometry.same_order(&Geometry::channels_last(&w.geometry.dims))
        && conv.bias.is_none_or(|bias| bias.aligned && bias.geometry.strides[0] == 1)
        && numbers.as_flattened().iter().chain(&x.geometry.dims).all(|&it| it <= MAX_EXTENT)
        && conv.residual.is_none_or(|residual| residual.geometry.span() <= MAX_ELEMENTS)
}

/// The kernel computes in `f32`, and indexes with 32 bits.
fn can_apply_epilogue(Conv { epilogue, .. }: &Conv) -> bool {
    epilogue.formula.outputs.node_count() <= MAX_EPILOGUE_NODES
        && !epilogue.reads_wide_tensors()
        && epilogue.tensors.iter().all(|(_, tensor)| tensor.geometry.span() <= MAX_ELEMENTS)
}
