//! The arguments of the kernel for one convolution.

use smallvec::SmallVec;

use super::spec::{self, Spec};
use super::tiling::{CHUNK, Extents, Tiling};
use crate::backend::{GpuDevice, GpuLane};
use crate::error::DeviceError;
use crate::kernel::{Kernel, LaunchConfig, argument, number_word};
use crate::ops::conv::Conv;
use crate::ops::conv::planned::Launch;
use crate::tensor::{Geometry, Operand, TensorDesc};

/// The number of words in a `Tensor` in `kernel.cu`.
const TENSOR_WORDS: usize = 6;

/// Division by a multiplication, for dividends below 2³¹. `kernel.cu` has these layouts too.
#[derive(Clone, Copy)]
#[repr(C)]
struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self {
            value: value as u32,
            multiplier: (1u64 << shift).div_ceil(value as u64) as u32,
            shift,
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Image {
    start: usize,
    /// The strides between images, rows and pixels.
    strides: [u32; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    x: Image,
    y: Image,
    residual: Image,
    filter: usize,
    bias: usize,
    blocks_across: Divisor,
    output_width: Divisor,
    output_height: Divisor,
    chunks_per_tap: Divisor,
    filter_width: Divisor,
    pixels: u32,
    filters: u32,
    chunks: u32,
    input: [u32; 2],
    stride: [u32; 2],
    dilation: [u32; 2],
    before: [u32; 2],
}

pub(super) struct MmaLaunch {
    tiling: Tiling,
    kernel: Kernel,
    config: LaunchConfig,
    /// The kernel's parameters. The addresses here and in `epilogue` are zero until a task fills
    /// them in.
    params: Params,
    /// The words of the `Epilogue` in `kernel.cu`.
    epilogue: Vec<usize>,
}

impl MmaLaunch {
    /// Compiles the kernel. The algorithm must support `conv`, and `tiling` must suit it.
    pub(super) fn new(conv: &Conv, gpu: &GpuDevice, tiling: Tiling) -> Result<Self, DeviceError> {
        let kernel = gpu.kernels().get(&Spec::new(conv, tiling))?;
        let (Conv { x, w, y, window, .. }, extents) = (conv, Extents::of(conv));
        let image = |operand: &TensorDesc| {
            let (strides, [row, pixel]) =
                (operand.geometry.strides, as_2d(&operand.geometry.strides[2..], 0));
            Image { start: 0, strides: [strides[0], row, pixel].map(|stride| stride as u32) }
        };
        let [input, filter, output] =
            [x, w, y].map(|operand| as_2d(&operand.geometry.dims[2..], 1));
        let setting = |values: [usize; 3], neutral| {
            as_2d(&values[..x.geometry.dims.len() - 2], neutral).map(|value| value as u32)
        };
        let params = Params {
            x: image(x),
            y: image(y),
            residual: conv.residual.as_ref().map(image).unwrap_or_default(),
            filter: 0,
            bias: 0,
            blocks_across: Divisor::new(tiling.blocks_across(extents)),
            output_width: Divisor::new(output[1]),
            output_height: Divisor::new(output[0]),
            chunks_per_tap: Divisor::new(x.geometry.dims[1] / CHUNK),
            filter_width: Divisor::new(filter[1]),
            pixels: extents.rows as u32,
            filters: extents.columns as u32,
            chunks: (extents.depth / CHUNK) as u32,
            input: input.map(|extent| extent as u32),
            stride: setting(window.stride, 1),
            dilation: setting(window.dilation, 1),
            before: setting(window.before, 0),
        };
        Ok(Self {
            tiling,
            kernel,
            config: tiling.config(extents),
            params,
            epilogue: epilogue(conv),
        })
    }
}

impl Launch for MmaLaunch {
    fn algorithm(&self) -> String {
        format!("mma {}", self.tiling)
    }

    unsafe fn issue(
        &self,
        conv: &Conv,
        lane: &mut GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (at, mut params) = (conv.positions(), self.params);
        [params.x.start, params.filter, params.bias, params.residual.start, params.y.start] =
            [Some(0), Some(1), at.bias, at.residual, Some(at.result)]
                .map(|position| position.map_or(0, |position| operands[position].address));
        let mut epilogue = SmallVec::<[_; 32]>::from_slice(&self.epilogue);
        for (index, tensor) in operands[at.tensors..at.result].iter().enumerate() {
            epilogue[index * TENSOR_WORDS] = tensor.address;
        }
        // SAFETY: the caller meets this function's contract. The kernel checks each coordinate
        // against the extents in its parameters, and waits for its predecessors. Of an input that
        // is also the result, each element is read by the thread that then writes it.
        unsafe {
            self.kernel.launch(&*lane, self.config, &[argument(&params), argument(&*epilogue)])
        }
    }
}

/// Encodes the epilogue's tensors and then its numbers. C has no empty arrays, so each list has a
/// spare entry.
fn epilogue(conv: &Conv) -> Vec<usize> {
    let mut words = Vec::new();
    for (_, TensorDesc { geometry, aligned }) in &conv.epilogue.tensors {
        let geometry: Geometry = geometry.broadcast(&conv.y.geometry.dims);
        let (strides, [row, pixel]) = (geometry.strides, as_2d(&geometry.strides[2..], 0));
        let has_chunks = *aligned && geometry.has_channel_packets(CHUNK);
        words.extend([0, strides[0], row, pixel, strides[1], has_chunks.into()]);
    }
    words.extend([0; TENSOR_WORDS]);
    let (_, numbers) = spec::formula(&conv.epilogue);
    words.extend(numbers.into_iter().map(|number| number_word(number, false)).chain([0]));
    words
}

/// Returns a height and a width from one or two `values`. With one value, the height is `neutral`.
fn as_2d(values: &[usize], neutral: usize) -> [usize; 2] {
    [if values.len() == 2 { values[0] } else { neutral }, values[values.len() - 1]]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::conv::mma::MAX_EXTENT;

    #[test]
    fn a_divisor_is_exact_up_to_its_limit() {
        for value in (1..300).chain([12_543, (1 << 20) + 1, MAX_EXTENT - 1, 3 * MAX_EXTENT]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            let last_multiple = i32::MAX as usize / value * value;
            for index in [0, value - 1, value, last_multiple - 1, last_multiple, i32::MAX as usize]
            {
                assert_eq!(
                    (index * multiplier as usize) >> shift,
                    index / value,
                    "{index} / {value}"
                );
            }
        }
    }
}
