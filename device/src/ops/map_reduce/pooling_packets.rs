//! Forward pooling in channels-last, which moves 16 bytes at a time and has the window compiled in.

use super::pooling::{Pool, THREADS, as_5d};
use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::kernel::{Divisor, Kernel, KernelSpec, LaunchConfig, Source, argument};
use crate::ops::common::{self, Image};
use crate::tensor::{DType, Operand};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spec {
    dtype: DType,
    window: [usize; 3],
    statistic: usize,
}

/// `pooling_packets.cu` has the same layouts.
#[repr(C)]
struct Params {
    images: [Image; 2],
    depth_strides: [u32; 2],
    count: u32,
    slabs: [Divisor; 2],
    axes: [Axis; 3],
}

/// The kernel visits every tap, those in the padding too, so a window far beyond its input would take
/// almost for ever.
const MAX_TAPS: usize = 1 << 16;

#[repr(C)]
struct Axis(Divisor, [u32; 5]);

/// A pass that [`Pool::has_packets`].
pub(super) struct PacketPool(pub(super) Pool);

impl Pool {
    pub(super) fn has_packets(&self) -> bool {
        let (size, places) = (self.x.dtype().size(), [self.x.desc(), self.output.place.desc()]);
        let is_plain =
            self.gradient.is_none() && !self.output.accumulate && size <= 4 && self.is_small();
        is_plain
            && self.pooling.taps() <= MAX_TAPS
            && places
                .iter()
                .all(|desc| desc.aligned && desc.geometry.has_channel_packets(16 / size))
    }
}

impl PacketPool {
    pub(super) fn spec(&self) -> Spec {
        let Pool { pooling, x, .. } = &self.0;
        Spec { dtype: x.dtype(), window: pooling.window, statistic: pooling.statistic as usize }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is the spec's.
    pub(super) unsafe fn issue(
        &self,
        kernel: &Kernel,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let Pool { pooling, x, output, .. } = &self.0;
        let (views, width) =
            ([x, &output.place].map(|place| place.locate(operands)), 16 / x.dtype().size());
        let shapes @ [[input, _], [pooled, _]] = views.map(|view| as_5d(&view.geometry));
        let image = |index: usize| {
            let strides = [0, 3, 4, 1].map(|axis| shapes[index][1][axis] as u32);
            Image { start: views[index].address, strides }
        };
        let axis = |axis: usize| {
            let extent = input[2 + axis];
            let numbers = [
                extent,
                extent + pooling.after[axis],
                pooling.stride[axis],
                pooling.dilation[axis],
                pooling.before[axis],
            ];
            Axis(Divisor::new(pooled[2 + axis]), numbers.map(|number| number as u32))
        };
        let (packets, count) = (input[1] / width, views[1].geometry.len() / width);
        let slab = common::slab(packets, 16);
        let params = Params {
            images: [0, 1].map(image),
            depth_strides: shapes.map(|[_, strides]| strides[2] as u32),
            count: count as u32,
            slabs: [slab, packets / slab].map(Divisor::new),
            axes: [0, 1, 2].map(axis),
        };
        let config = LaunchConfig::linear(count.div_ceil(THREADS), THREADS).dependent();
        // SAFETY: the caller meets this function's contract, and the parameters describe the places.
        unsafe { kernel.launch(lane, config, &[argument(&params)]) }
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let Self { dtype, window: [depth, height, columns], statistic } = *self;
        let constants = common::constants(&[
            ("WIDTH", 16 / dtype.size()),
            ("DEPTH", depth),
            ("HEIGHT", height),
            ("COLUMNS", columns),
            ("STATISTIC", statistic),
        ]);
        let code = format!(
            "{}typedef {dtype} T;\n{constants}{}",
            common::HEADER,
            include_str!("pooling_packets.cu")
        );
        Source::new(format!("pool_{depth}x{height}x{columns}_{dtype}"), &code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testing::assert_compiles;

    #[test]
    fn the_kernel_compiles() {
        let cases =
            [(DType::F16, [1, 3, 3], 0), (DType::F32, [2, 7, 30], 0), (DType::BF16, [1, 1, 2], 1)];
        assert_compiles(
            cases.map(|(dtype, window, statistic)| (Spec { dtype, window, statistic }, (7, 5))),
        );
    }
}
