//! Attention on tensor cores, in 16 bits.

use std::time::Duration;

use super::launch::{Launch, header, layouts};
use super::{Attention, Extents};
use crate::backend::GpuDevice;
use crate::error::DeviceError;
use crate::kernel::{KernelSpec, Source};
use crate::ops::common::{self, Layout};
use crate::plan::{Algorithm, Candidate, Plan, Target};
use crate::tensor::DType;

/// These are the same in `kernel.cu`.
const WARPS: usize = 4;
const WARP_QUERIES: usize = 16;

pub(super) struct Mma;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Spec {
    dtype: DType,
    mask: Option<DType>,
    /// The sizes of a key and of a value, rounded up to whole products.
    sizes: [usize; 2],
    /// The elements that one access covers in the inputs, and in the output.
    runs: [usize; 2],
    /// A block's warps share their queries and divide the keys, in place of the reverse.
    splits_keys: bool,
}

impl Spec {
    fn new(attention: &Attention, gpu: &GpuDevice) -> Self {
        let Extents { heads, queries, keys, key_size, value_size } = attention.extents();
        let run = |layout: Option<(Layout, usize)>, size: usize| {
            layout.map_or(1, |(layout, row_stride)| layout.run(size | row_stride, 8).max(1))
        };
        let [q, k, v, _, output] = layouts(attention);
        let spec = Self {
            dtype: attention.dtype,
            mask: attention.mask.map(|(dtype, _)| dtype),
            sizes: [key_size, value_size].map(|size| size.max(1).next_multiple_of(16)),
            runs: [
                run(q, key_size).min(run(k, key_size)).min(run(v, value_size)),
                run(output, value_size),
            ],
            splits_keys: true,
        };
        // With few queries, dividing the keys is the only way to keep the GPU's warps busy.
        let is_small = queries <= WARP_QUERIES
            || heads * queries.div_ceil(WARP_QUERIES) <= 2 * gpu.info().multiprocessors;
        let splits_keys =
            is_small && keys > 32 && spec.shared_memory() <= gpu.info().max_shared_memory;
        Self { splits_keys, ..spec }
    }

    fn plan(self, attention: &Attention, gpu: &GpuDevice) -> Result<Plan, DeviceError> {
        let name = if self.splits_keys { "mma, split keys" } else { "mma" };
        let block = [self.block_queries(), 32 * WARPS, self.shared_memory()];
        let kernel = gpu.kernels().get(&self)?;
        Ok(attention.plan(Some(Launch::new(attention, (name.into(), kernel), block))))
    }

    /// Returns the warps that divide the keys, and the keys that each takes at a time.
    fn keys(self) -> [usize; 2] {
        if self.splits_keys { [WARPS, 32] } else { [1, 64] }
    }

    fn block_queries(self) -> usize {
        WARPS / self.keys()[0] * WARP_QUERIES
    }

    /// Returns the bytes for the queries, and for two stages of keys and values. The warps' results
    /// later take less of the same memory.
    fn shared_memory(self) -> usize {
        let [key_pitch, value_pitch] = self.sizes.map(|size| 2 * (size + 8));
        let keys: usize = self.keys().iter().product();
        self.block_queries() * key_pitch + 2 * keys * (key_pitch + value_pitch)
    }
}

impl Algorithm<Attention> for Mma {
    fn name(&self) -> &'static str {
        "mma"
    }

    fn supports(&self, attention: &Attention, gpu: &GpuDevice) -> bool {
        attention.dtype.size() == 2 && gpu.capability() >= (8, 0)
    }

    fn estimate(&self, attention: &Attention, _: &GpuDevice) -> Duration {
        Duration::from_secs_f64(3e-6 + attention.flops() / 2e14)
    }

    fn build(
        &self,
        attention: &Attention,
        Target { gpu, .. }: Target<'_>,
    ) -> Result<Plan, DeviceError> {
        Spec::new(attention, gpu).plan(attention, gpu)
    }

    fn loaded<'a>(
        &'a self,
        attention: &'a Attention,
        gpu: &'a GpuDevice,
    ) -> Option<(Duration, Candidate<'a>)> {
        let best = Spec::new(attention, gpu);
        let both = [best, Spec { splits_keys: !best.splits_keys, ..best }];
        let spec = both.into_iter().find(|spec| gpu.kernels().is_loaded(spec))?;
        let variant = Candidate::new(self.name(), move || spec.plan(attention, gpu));
        Some((self.estimate(attention, gpu), variant))
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let ([key_size, value_size], [warps_deep, warp_keys]) = (self.sizes, self.keys());
        let constants = common::constants(&[
            ("KEY_SIZE", key_size),
            ("VALUE_SIZE", value_size),
            ("INPUT_RUN", self.runs[0]),
            ("OUTPUT_RUN", self.runs[1]),
            ("WARPS_DEEP", warps_deep),
            ("WARP_KEYS", warp_keys),
        ]);
        let code = header(self.dtype, self.mask) + &constants + include_str!("kernel.cu");
        let name = format!("attention_mma_{key_size}x{value_size}_{warps_deep}_{}", self.dtype);
        Source::new(name, &code).shared_memory(self.shared_memory())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn the_kernel_compiles() {
        let plain = Spec {
            dtype: DType::F16,
            mask: None,
            sizes: [64, 64],
            runs: [8, 8],
            splits_keys: false,
        };
        let odd = Spec {
            dtype: DType::BF16,
            mask: Some(DType::F32),
            sizes: [48, 16],
            runs: [2, 1],
            splits_keys: true,
        };
        assert_compiles([plain, odd].map(|spec| (spec, (8, 0))));
    }
}
