//! Picks slices by index. A negative index counts from the end, and one out of range yields NaN or zero.

use super::super::gpu::THREADS;
use super::super::{MapReduce, Place, Sink};
use super::{Kind, Launcher, Places, Routine, Spec};
use crate::cpu::Host;
use crate::error::DeviceError;
use crate::ops::elementwise::add;
use crate::tensor::{Geometry, MAX_RANK, View, Walk};

struct Gather {
    x: Place,
    axis: usize,
    indices: Place,
    output: Sink,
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

impl MapReduce {
    /// Picks from `x` along `axis`. The output has the axes of `indices` in place of `axis`.
    pub fn gather(&mut self, x: Place, axis: usize, indices: Place, output: Sink) {
        self.push_routine(Gather { x, axis, indices, output }, output.place.geometry().len());
    }
}

impl Routine for Gather {
    fn places(&self) -> (Places, usize) {
        ([self.x, self.indices, self.output.place][..].into(), 2)
    }

    fn spec(&self) -> Spec {
        Spec(Kind::Gather, self.x.dtype(), self.indices.dtype())
    }

    fn run(&self, mut host: Host<'_>) {
        let (dims, len) = (&self.x.geometry().dims, self.output.place.geometry().len());
        let (extent, inner) = (dims[self.axis], dims[self.axis + 1..].iter().product::<usize>());
        let indices = host.read_integers(1, 0, self.indices.geometry().len());
        let missing = if self.x.dtype().is_float() { f64::NAN } else { 0.0 };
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
                || vec![missing; inner],
                |first| host.load(0, first, inner).into_owned(),
            );
            if self.output.accumulate {
                add(&mut values, &host.load(2, slice * inner, inner));
            }
            host.write(2, slice * inner, &values);
        }
    }

    unsafe fn issue(&self, launcher: Launcher<'_>, views: &[View]) -> Result<(), DeviceError> {
        let views @ [x, indices, output] = [&views[0], &views[1], &views[2]];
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
        // SAFETY: the caller meets this function's contract. The kernel checks each index against
        // the extent.
        unsafe { launcher.launch(params.count.div_ceil(THREADS), THREADS, &params) }
    }
}
