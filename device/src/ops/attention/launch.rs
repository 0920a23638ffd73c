//! The parameters that both attention kernels take. `params.cuh` has the same layouts.

use super::{Attention, Extents, MAX_BATCH_AXES};
use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::kernel::{Divisor, Kernel, LaunchConfig, argument};
use crate::ops::common::{self, Image, Layout};
use crate::tensor::{DType, Operand, TensorDesc};

/// The matrices of all heads: an image whose three outer axes are the batch, and the stride between
/// the rows of a matrix.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrices {
    image: Image,
    row_stride: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    /// The queries, the keys, the values, the mask and the output.
    operands: [Matrices; 5],
    scale: f64,
    /// The blocks of a head, and the extents of the two inner batch axes.
    divisors: [Divisor; 3],
    queries: u32,
    keys: u32,
    key_size: u32,
    value_size: u32,
    is_causal: u32,
}

pub(super) struct Launch {
    pub(super) algorithm: String,
    kernel: Kernel,
    config: LaunchConfig,
    params: Params,
}

/// Returns the layout and the row stride of each operand, in the order of [`Params::operands`].
pub(super) fn layouts(attention: &Attention) -> [Option<(Layout, usize)>; 5] {
    let (rank, [q, k, v, scores]) = (attention.output.geometry.dims.len(), attention.full_shapes());
    let axes = [rank.checked_sub(5), rank.checked_sub(4), rank.checked_sub(3), Some(rank - 1)];
    let layout = |dtype, desc: &TensorDesc, dims: &[usize]| {
        (Layout::of(dtype, desc, dims, axes), desc.geometry.broadcast(dims).strides[rank - 2])
    };
    let own = |desc, dims: &[usize]| Some(layout(attention.dtype, desc, dims));
    let ([queries, keys, values], output) = (&attention.inputs, &attention.output);
    let mask = attention.mask.map(|(dtype, desc)| layout(dtype, &desc, &scores));
    [own(queries, &q), own(keys, &k), own(values, &v), mask, own(output, &output.geometry.dims)]
}

/// Returns what a kernel's code starts with.
pub(super) fn header(dtype: DType, mask: Option<DType>) -> String {
    format!(
        "{}typedef {dtype} T;\ntypedef {} Mask;\nconstexpr bool HAS_MASK = {};\n{}",
        common::HEADER,
        mask.unwrap_or(dtype),
        mask.is_some(),
        include_str!("params.cuh"),
    )
}

impl Launch {
    /// Each block of `kernel` has `threads` threads, and takes `block_queries` queries of one head.
    pub(super) fn new(
        attention: &Attention,
        (algorithm, kernel): (String, Kernel),
        [block_queries, threads, shared_memory]: [usize; 3],
    ) -> Self {
        let Extents { heads, queries, key_size, value_size, .. } = attention.extents();
        let batch = [&[1; MAX_BATCH_AXES], attention.batch()].concat();
        let blocks = if value_size == 0 { 0 } else { queries.div_ceil(block_queries) };
        let matrices = |(layout, stride): (Layout, usize)| Matrices {
            image: layout.image(),
            row_stride: stride as u32,
        };
        let params = Params {
            operands: layouts(attention).map(|layout| layout.map(matrices).unwrap_or_default()),
            scale: f64::from_bits(attention.scale),
            divisors: [blocks, batch[batch.len() - 1], batch[batch.len() - 2]]
                .map(|it| Divisor::new(it.clamp(1, common::MAX_SPAN))),
            queries: queries as u32,
            keys: attention.seen_keys() as u32,
            key_size: key_size as u32,
            value_size: value_size as u32,
            is_causal: attention.is_causal.into(),
        };
        let plain = LaunchConfig::linear(heads * blocks, threads).dependent();
        let config = LaunchConfig { shared_memory: shared_memory as u32, ..plain };
        Self { algorithm, kernel, config, params }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), for the problem that this was built for.
    pub(super) unsafe fn issue(
        &self,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let mut params = self.params;
        // Without a mask, the output's address also fills the mask's place, which is then never read.
        for (index, matrices) in params.operands.iter_mut().enumerate() {
            matrices.image.start = operands[index.min(operands.len() - 1)].address;
        }
        // SAFETY: the caller meets this function's contract. The kernels check each index against the
        // extents, and wait for their predecessors.
        unsafe { self.kernel.launch(lane, self.config, &[argument(&params)]) }
    }
}
