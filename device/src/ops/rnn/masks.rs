//! Dropout between layers. A mask depends only on the seed, the number of runs since seeding, the
//! layer and the index, so every device draws the same masks.
//!
//! cuDNN's own dropout is not used: its state is tied to a descriptor by address, and the call that
//! seeds it does not promise to return without waiting for the device.

use crate::backend::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::kernel::{Kernel, KernelSpec, LaunchConfig, Source, argument};
use crate::tensor::{DType, View};

const THREADS: usize = 256;
const MAX_BLOCKS: usize = 1 << 16;

/// Returns the number at `index` in the SplitMix64 sequence that starts from `key`.
fn splitmix64(key: u64, index: u64) -> u64 {
    let bits = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Increments the run counter of a dropout state, and returns the key of that run's masks.
pub(super) fn draw_key([seed, runs]: &mut [u64; 2]) -> u64 {
    let key = splitmix64(splitmix64(*seed, 0), *runs);
    *runs = runs.wrapping_add(1);
    key
}

/// The probability that a value is dropped, and the scale of the values that are kept.
#[derive(Clone, Copy)]
pub(super) struct DropRate {
    /// The probability as a fraction of 2^63, so that a probability of one fits.
    threshold: u64,
    scale: f64,
}

impl DropRate {
    pub(super) fn new(probability: f64) -> Self {
        Self {
            threshold: (probability * (1u64 << 63) as f64) as u64,
            scale: 1.0 / (1.0 - probability),
        }
    }

    /// Returns the factor for each value of the input of `layer`.
    pub(super) fn factors(self, key: u64, layer: usize) -> impl Iterator<Item = f64> {
        let key = splitmix64(key, layer as u64);
        let is_dropped = move |index| splitmix64(key, index) >> 1 < self.threshold;
        (0..).map(move |index| if is_dropped(index) { 0.0 } else { self.scale })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Spec {
    DrawKey,
    Mask(DType),
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let (name, constants) = match self {
            Self::DrawKey => ("rnn_dropout_key".into(), "#define DRAWS_KEY".into()),
            Self::Mask(dtype) => (format!("rnn_dropout_{dtype}"), format!("typedef {dtype} T;")),
        };
        Source::new(name, &format!("{constants}\n{}", include_str!("masks.cu")))
            .parameters(if *self == Self::DrawKey { 2 } else { 7 })
    }
}

/// The dropout kernels for one dtype.
#[derive(Clone)]
pub(super) struct MaskKernels {
    draw_key: Kernel,
    mask: Kernel,
}

impl MaskKernels {
    pub(super) fn load(gpu: &GpuDevice, dtype: DType) -> Result<Self, DeviceError> {
        let kernels = gpu.kernels();
        kernels.prefetch(&Spec::DrawKey);
        Ok(Self { mask: kernels.get(&Spec::Mask(dtype))?, draw_key: kernels.get(&Spec::DrawKey)? })
    }

    /// Enqueues the equivalent of [`draw_key`] on the device.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), with two words at `state` and one at `key`.
    pub(super) unsafe fn draw_key(
        &self,
        lane: &GpuLane,
        state: usize,
        key: usize,
    ) -> Result<(), DeviceError> {
        let arguments = &[argument(&state), argument(&key)];
        // SAFETY: the caller meets this function's contract.
        unsafe { self.draw_key.launch(lane, LaunchConfig::linear(1, 1), arguments) }
    }

    /// Multiplies `from` by the [`DropRate::factors`] of the key at the address `key`.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu). Both views are contiguous, of one shape
    /// and of the kernels' dtype.
    pub(super) unsafe fn mask(
        &self,
        lane: &GpuLane,
        rate: DropRate,
        key: usize,
        layer: usize,
        [from, to]: [View; 2],
    ) -> Result<(), DeviceError> {
        let count = to.geometry.len();
        let arguments = &[
            argument(&to.address),
            argument(&from.address),
            argument(&count),
            argument(&key),
            argument(&layer),
            argument(&rate.threshold),
            argument(&rate.scale),
        ];
        let blocks = count.div_ceil(THREADS).min(MAX_BLOCKS);
        // SAFETY: the caller meets this function's contract.
        unsafe { self.mask.launch(lane, LaunchConfig::linear(blocks, THREADS), arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn every_kernel_compiles() {
        let masks = [DType::F32, DType::F16, DType::BF16, DType::F64].map(Spec::Mask);
        assert_compiles(masks.into_iter().chain([Spec::DrawKey]).map(|spec| (spec, (7, 5))));
    }
}
