//! Resamples one or two axes: each output is a weighted sum of the inputs that tables name.

use std::cmp::Reverse;

use bytemuck::cast_slice_mut;

use super::gpu::THREADS;
use super::{Place, Sink};
use crate::backend::GpuLane;
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Divisor, Kernel, KernelSpec, LaunchConfig, Source, argument};
use crate::ops::common;
use crate::ops::elementwise::add;
use crate::tensor::{DType, Dims, MAX_RANK, Operand};

/// Along `axis`, output `i` is the sum over `tap` of `weights[tap, i] · x[indices[tap, i]]`. An index
/// that is out of range yields NaN.
#[derive(Clone, Copy)]
pub struct Resampling {
    /// The axis of the input.
    pub axis: usize,
    /// `[taps, outputs]` in `i64`.
    pub indices: Place,
    /// `[taps, outputs]` in `f32`.
    pub weights: Place,
}

pub(super) struct Resample {
    pub(super) x: Place,
    /// One or two, along distinct axes.
    pub(super) tables: Vec<Resampling>,
    pub(super) output: Sink,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spec {
    dtype: DType,
    constants: [(&'static str, usize); 7],
}

/// `resample.cu` has the same layouts.
#[derive(Default)]
#[repr(C)]
struct Params {
    addresses: [usize; 2],
    tables: [Table; 2],
    count: u32,
    accumulate: u32,
    /// The extent, and the strides of the input and the output, innermost axis first.
    axes: [Axis; MAX_RANK],
}

#[derive(Default)]
#[repr(C)]
struct Axis(Divisor, [u32; 2]);

#[derive(Default)]
#[repr(C)]
struct Table {
    addresses: [usize; 2],
    strides: [[u32; 2]; 2],
    input_extent: u32,
    input_stride: u32,
}

impl Resample {
    /// Returns the input, the indices and the weights of each table, and the output.
    pub(super) fn places(&self) -> impl Iterator<Item = &Place> {
        let tables = self.tables.iter().flat_map(|table| [&table.indices, &table.weights]);
        [&self.x].into_iter().chain(tables).chain([&self.output.place])
    }

    /// Runs the pass on the CPU, one axis at a time. `host` must have [`Resample::places`] as its
    /// operands.
    pub(super) fn run(&self, mut host: Host<'_>) {
        let (mut dims, mut values) = (self.x.geometry().dims, host.load_all::<f64>(0).into_owned());
        // With the axis that grows least first, no step is larger than both the input and the output.
        let mut tables = Vec::from_iter(self.tables.iter().enumerate());
        let growth = |it: &Resampling| it.indices.geometry().dims[1] as f64 / dims[it.axis] as f64;
        tables.sort_by(|(_, a), (_, b)| growth(a).total_cmp(&growth(b)));
        for (number, Resampling { axis, indices: place, .. }) in tables {
            let (len, weights) = (place.geometry().dims[1], host.load_all::<f64>(2 + 2 * number));
            let mut indices = vec![0i64; weights.len()];
            host.gather(1 + 2 * number, 0, cast_slice_mut(&mut indices));
            let (extent, inner) =
                (std::mem::replace(&mut dims[*axis], len), dims[axis + 1..].iter().product());
            let mut sums = vec![0.0; dims.iter().product()];
            for (slice, sums) in sums.chunks_mut(usize::max(inner, 1)).enumerate() {
                for entry in (slice % len..indices.len()).step_by(len) {
                    let index =
                        usize::try_from(indices[entry]).ok().filter(|&index| index < extent);
                    let first = index.map(|index| (slice / len * extent + index) * inner);
                    for (offset, sum) in sums.iter_mut().enumerate() {
                        *sum +=
                            first.map_or(f64::NAN, |first| weights[entry] * values[first + offset]);
                    }
                }
            }
            values = sums;
        }
        let output = 1 + 2 * self.tables.len();
        if self.output.accumulate {
            add(&mut values, &host.load_all(output));
        }
        host.write(output, 0, &values);
    }

    /// Returns the output's axes, innermost first, and how many elements a thread takes along the
    /// first.
    fn order(&self) -> (Dims, usize) {
        let [x, y] = [&self.x, &self.output.place].map(|place| place.desc());
        let mut order: Dims = (0..y.geometry.dims.len()).collect();
        order.sort_by_key(|&axis| {
            (y.geometry.dims[axis] == 1, y.geometry.strides[axis], Reverse(axis))
        });
        let (inner, width) = (order[0], 16 / self.x.dtype().size());
        let has_packets = [x, y].iter().all(|desc| {
            let (dims, strides) = (desc.geometry.dims, desc.geometry.strides);
            let is_whole = |&axis: &usize| dims[axis] == 1 || strides[axis].is_multiple_of(width);
            desc.aligned
                && strides[inner] == 1
                && dims[inner].is_multiple_of(width)
                && order[1..].iter().all(is_whole)
        });
        let is_resampled = self.tables.iter().any(|table| table.axis == inner);
        (order, if has_packets && !is_resampled { width } else { 1 })
    }

    pub(super) fn spec(&self) -> Spec {
        let (order, width) = self.order();
        let [first, second] = [0, 1]
            .map(|index| {
                let table = self.tables.get(index)?;
                Some((
                    order.iter().position(|&axis| axis == table.axis)?,
                    table.indices.geometry().dims[0],
                ))
            })
            .map(|table| table.unwrap_or((0, 1)));
        let constants = [
            ("RANK", order.len()),
            ("WIDTH", width),
            ("TABLES", self.tables.len()),
            ("FIRST_AXIS", first.0),
            ("FIRST_TAPS", first.1),
            ("SECOND_AXIS", second.0),
            ("SECOND_TAPS", second.1),
        ];
        Spec { dtype: self.x.dtype(), constants }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is the spec's. No place
    /// spans more than [`MAX_SPAN`](common::MAX_SPAN) elements.
    pub(super) unsafe fn issue(
        &self,
        kernel: &Kernel,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let ((order, width), mut params) = (self.order(), Params::default());
        let [mut x, y] = [&self.x, &self.output.place].map(|place| place.locate(operands));
        for (words, Resampling { axis, indices, weights }) in
            params.tables.iter_mut().zip(&self.tables)
        {
            let views = [indices, weights].map(|place| place.locate(operands));
            *words = Table {
                addresses: views.map(|view| view.address),
                strides: views.map(|view| [0, 1].map(|axis| view.geometry.strides[axis] as u32)),
                input_extent: x.dims()[*axis] as u32,
                input_stride: std::mem::take(&mut x.geometry.strides[*axis]) as u32,
            };
        }
        for (words, &axis) in params.axes.iter_mut().zip(&order) {
            let step = if axis == order[0] { width } else { 1 };
            let strides = [x, y].map(|view| (view.geometry.strides[axis] * step) as u32);
            *words = Axis(Divisor::new(y.dims()[axis] / step), strides);
        }
        let count = y.geometry.len() / width;
        (params.addresses, params.count) = ([x.address, y.address], count as u32);
        params.accumulate = self.output.accumulate.into();
        let config = LaunchConfig::linear(count.div_ceil(THREADS), THREADS).dependent();
        // SAFETY: the caller meets this function's contract. The kernel checks each index against the
        // input's extent.
        unsafe { kernel.launch(lane, config, &[argument(&params)]) }
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let (dtype, constants) = (self.dtype, common::constants(&self.constants));
        let code = format!(
            "{}typedef {dtype} T;\n{constants}{}",
            common::HEADER,
            include_str!("resample.cu")
        );
        Source::new(format!("resample_{dtype}"), &code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;
    use crate::tensor::Geometry;

    #[test]
    fn the_kernel_compiles() {
        assert_compiles([(DType::F16, 2..4), (DType::F64, 1..2)].map(|(dtype, axes)| {
            let x = Place::operand(0, dtype, Geometry::channels_last(&[2, 8, 3, 3])).aligned(true);
            let tables = axes.map(|axis| Resampling { axis, indices: x, weights: x }).collect();
            (Resample { x, tables, output: x.sink() }.spec(), (7, 5))
        }));
    }
}
