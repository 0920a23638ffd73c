//! Our own kernel for small forward convolutions in 16 bits and channels-last.
//!
//! At a batch of one, cuDNN's tiles are too large to fill a GPU, and it copies a slice of channels
//! before and after its kernel. This one divides the depth of the sum as well, and takes any strides
//! and padding as they are.

mod tiling;

use std::collections::hash_map::{Entry, HashMap};

use parking_lot::Mutex;

use self::tiling::Extents;
pub use self::tiling::Tiling;
use super::{Conv, MAX_ELEMENTS, Pass};
use crate::cuda::{Function, GpuDevice, GpuLane, argument};
use crate::error::DeviceError;
use crate::tensor::{DType, Geometry, Operand, TensorDesc};

/// The channels that a thread loads at once.
const CHUNK: usize = 8;
/// No coordinate and no count, nor a small multiple of one, then overflows 32 bits.
const MAX_EXTENT: usize = 1 << 28;

const MAX_UNTIMED_FLOPS: f64 = 5e8;
const MAX_TIMED_FLOPS: f64 = 8e9;

/// Those that a GPU has loaded.
#[derive(Default)]
pub(crate) struct TiledKernels(Mutex<HashMap<(Tiling, DType), Function>>);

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
    /// Between images, rows and pixels.
    strides: [u32; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Frame {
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
    relu: u32,
}

/// One convolution's launch, but for its addresses.
pub(super) struct Launch {
    kernel: Function,
    frame: Frame,
    blocks: u32,
    threads: u32,
}

/// The tilings that can run `conv` on this GPU, unless it is large enough for cuDNN to be sure to win.
pub(super) fn tilings(conv: &Conv, gpu: &GpuDevice) -> impl Iterator<Item = Tiling> {
    let is_wanted = is_eligible(conv) && conv.flops() <= MAX_TIMED_FLOPS;
    Tiling::ALL.iter().copied().filter(move |tiling| {
        is_wanted
            && gpu.info().capability >= tiling.least_capability()
            && tiling.suits(extents(conv))
    })
}

/// The tiling to use without timing any, if one is likely to beat cuDNN.
pub(super) fn likely_best(conv: &Conv, gpu: &GpuDevice) -> Option<Tiling> {
    let has_gaps = [&conv.x, &conv.y].iter().any(|operand| !operand.geometry.is_dense());
    let most = if has_gaps { 3.0 * MAX_UNTIMED_FLOPS } else { MAX_UNTIMED_FLOPS };
    let time = |tiling: &Tiling| tiling.microseconds(extents(conv), gpu.info().multiprocessors);
    tilings(conv, gpu).filter(|_| conv.flops() <= most).min_by(|a, b| time(a).total_cmp(&time(b)))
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

fn extents(Conv { w, y, .. }: &Conv) -> Extents {
    let columns = w.geometry.dims[0];
    Extents { rows: y.geometry.len() / columns, columns, depth: w.geometry.len() / columns }
}

/// Height and width, from the one or two of `values`.
fn lifted(values: &[usize], neutral: usize) -> [usize; 2] {
    [if values.len() == 2 { values[0] } else { neutral }, values[values.len() - 1]]
}

impl Launch {
    /// `tiling` is among the convolution's [`tilings`].
    pub(super) fn new(conv: &Conv, gpu: &GpuDevice, tiling: Tiling) -> Result<Self, DeviceError> {
        let kernel = match gpu.tiled_convs.0.lock().entry((tiling, conv.dtype)) {
            Entry::Occupied(loaded) => loaded.get().clone(),
            Entry::Vacant(slot) => {
                slot.insert(gpu.compile(&tiling.source(conv.dtype))?.function(c"run")?).clone()
            }
        };

        let (Conv { x, w, y, window, .. }, extents) = (conv, extents(conv));
        let image = |operand: &TensorDesc| {
            let (strides, [row, pixel]) =
                (operand.geometry.strides, lifted(&operand.geometry.strides[2..], 0));
            Image { start: 0, strides: [strides[0], row, pixel].map(|stride| stride as u32) }
        };
        let [input, filter, output] =
            [x, w, y].map(|operand| lifted(&operand.geometry.dims[2..], 1));
        let setting = |values: [usize; 3], neutral| {
            lifted(&values[..x.geometry.dims.len() - 2], neutral).map(|value| value as u32)
        };
        let frame = Frame {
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
            relu: conv.relu.into(),
        };
        let (blocks, threads) = (tiling.blocks(extents) as u32, tiling.threads() as u32);
        Ok(Self { kernel, frame, blocks, threads })
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the `conv` that this was made for.
    pub(super) unsafe fn issue(
        &self,
        conv: &Conv,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (at, mut frame) = (conv.positions(), self.frame);
        [frame.x.start, frame.filter, frame.bias, frame.residual.start, frame.y.start] =
            [Some(0), Some(1), at.bias, at.residual, Some(at.result)]
                .map(|position| position.map_or(0, |position| operands[position].address));
        let (Self { kernel, blocks, threads, .. }, arguments) = (self, &mut [argument(&frame)]);
        // SAFETY: the caller's promise. The kernel checks each coordinate against the frame's extents,
        // follows its predecessors, and reads an element of the residual where it writes it.
        unsafe { kernel.launch_early(lane, *blocks, *threads, arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
