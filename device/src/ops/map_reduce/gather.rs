//! Picks slices by index. A negative index counts from the end, and one out of range yields NaN.

use bytemuck::cast_slice_mut;

use super::gpu::{MAX_BLOCKS, THREADS};
use super::{Place, Sink};
use crate::backend::GpuLane;
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::kernel::{Kernel, LaunchConfig, argument};
use crate::ops::elementwise::add;
use crate::tensor::{Geometry, MAX_RANK, Operand, Walk};

pub(super) struct Gather {
    pub(super) x: Place,
    pub(super) axis: usize,
    pub(super) indices: Place,
    pub(super) output: Sink,
}

/// `Params` in `gather.cu` has the same layout.
#[repr(C)]
struct Params {
    addresses: [usize; 3],
    extent: usize,
    stride: usize,
    accumulate: usize,
    count: usize,
    rank: usize,
    /// The axes, innermost first. Each has an extent, and the strides of the output, the source and
    /// the indices.
    axes: [[usize; 4]; MAX_RANK],
}

impl Gather {
    pub(super) fn places(&self) -> [Place; 3] {
        [self.x, self.indices, self.output.place]
    }

    /// Runs the pass on the CPU. `host` must have [`Gather::places`] as its operands.
    pub(super) fn run(&self, mut host: Host<'_>) {
        let (dims, len) = (&self.x.geometry().dims, self.output.place.geometry().len());
        let (extent, inner) = (dims[self.axis], dims[self.axis + 1..].iter().product::<usize>());
        let mut indices = vec![0i64; self.indices.geometry().len()];
        host.gather(1, 0, cast_slice_mut(&mut indices));
        let mut bytes = vec![0; inner * self.x.dtype().size()];
        for (slice, &index) in indices.iter().cycle().enumerate().take(len / inner) {
            let wrapped =
                usize::try_from(if index < 0 { index + extent as i64 } else { index }).ok();
            let first = wrapped
                .filter(|&index| index < extent)
                .map(|index| (slice / indices.len() * extent + index) * inner);
            if let (Some(first), false) = (first, self.output.accumulate) {
                host.gather(0, first, &mut bytes);
                host.scatter(2, slice * inner, &bytes);
                continue;
            }
            let mut values = first.map_or_else(
                || vec![f64::NAN; inner],
                |first| host.load(0, first, inner).into_owned(),
            );
            if self.output.accumulate {
                add(&mut values, &host.load(2, slice * inner, inner));
            }
            host.write(2, slice * inner, &values);
        }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is for its dtype.
    pub(super) unsafe fn issue(
        &self,
        kernel: &Kernel,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let views @ [x, indices, output] = self.places().map(|place| place.locate(operands));
        let (before, after) =
            (&x.geometry.strides[..self.axis], &x.geometry.strides[self.axis + 1..]);
        let zeros = |strides: &[usize]| std::iter::repeat_n(&0, strides.len());
        let own = &indices.geometry.strides;
        let of_x = before.iter().chain(zeros(own)).chain(after).copied().collect();
        let of_indices = zeros(before).chain(own).chain(zeros(after)).copied().collect();
        let dims = output.geometry.dims;
        let (of_x, of_indices) =
            (Geometry { dims, strides: of_x }, Geometry { dims, strides: of_indices });
        let walk = Walk::physical([&output.geometry, &of_x, &of_indices]);
        let mut params = Params {
            addresses: views.map(|view| view.address),
            extent: x.dims()[self.axis],
            stride: x.geometry.strides[self.axis],
            accumulate: self.output.accumulate.into(),
            count: output.geometry.len(),
            rank: walk.axes.len(),
            axes: Default::default(),
        };
        for (words, axis) in params.axes.iter_mut().zip(walk.axes.iter().rev()) {
            *words = [axis.extent, axis.strides[0], axis.strides[1], axis.strides[2]];
        }
        let config = LaunchConfig::linear(params.count.div_ceil(THREADS).min(MAX_BLOCKS), THREADS);
        // SAFETY: the caller meets this function's contract. The kernel checks each index against
        // the extent.
        unsafe { kernel.launch(lane, config.dependent(), &[argument(&params)]) }
    }
}
