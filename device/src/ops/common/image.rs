//! Tensors as the specialised kernels address them. `common.cuh` has the same layouts.

use crate::tensor::{DType, TensorDesc};

/// The most elements that a tensor may span, since offsets have 32 bits.
pub(in crate::ops) const MAX_SPAN: usize = i32::MAX as usize;

/// An address with the strides of a [`Layout`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(in crate::ops) struct Image {
    pub(in crate::ops) start: usize,
    pub(in crate::ops) strides: [u32; 4],
}

/// A tensor as images, rows, columns and channels. A thread accesses neighbouring channels together.
/// Other ops than convolutions map their axes onto these four.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) struct Layout {
    pub(in crate::ops) dtype: DType,
    /// The stride is zero along an axis that the tensor is broadcast over.
    pub(in crate::ops) strides: [usize; 4],
    pub(in crate::ops) aligned: bool,
}

impl Layout {
    /// Broadcasts `desc` to `dims`, and takes each stride from the axis that `axes` names.
    pub(in crate::ops) fn of(
        dtype: DType,
        desc: &TensorDesc,
        dims: &[usize],
        axes: [Option<usize>; 4],
    ) -> Self {
        let strides = desc.geometry.broadcast(dims).strides;
        let strides = axes.map(|axis| axis.map_or(0, |axis| strides[axis]));
        Self { dtype, strides, aligned: desc.aligned }
    }

    /// Returns how many channels one access can cover, when a thread takes `width` of them from
    /// a range of `channels`. It returns zero if all channels are the same element.
    pub(in crate::ops) fn run(&self, channels: usize, width: usize) -> usize {
        let [outer @ .., channel_stride] = self.strides;
        match channel_stride {
            0 => 0,
            1 if self.aligned => {
                let all = outer.into_iter().fold(channels | width, |all, stride| all | stride);
                (1 << all.trailing_zeros()).min(16 / self.dtype.size())
            }
            _ => 1,
        }
    }

    /// Returns the kernel's parameter, whose address a task fills in.
    pub(in crate::ops) fn image(&self) -> Image {
        Image { start: 0, strides: self.strides.map(|stride| stride as u32) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_divides_the_channels_and_every_stride() {
        let run =
            |dtype, strides, aligned, channels| Layout { dtype, strides, aligned }.run(channels, 8);
        assert_eq!(run(DType::F16, [96, 48, 24, 1], true, 24), 8);
        assert_eq!(run(DType::F32, [96, 48, 24, 1], true, 24), 4);
        assert_eq!(run(DType::F16, [96, 48, 24, 1], true, 6), 2);
        assert_eq!(run(DType::F16, [96, 0, 12, 1], true, 8), 4);
        assert_eq!(run(DType::F16, [96, 48, 24, 1], false, 24), 1);
        assert_eq!(run(DType::F16, [96, 2, 1, 4], true, 24), 1);
        assert_eq!(run(DType::F16, [96, 2, 1, 0], true, 24), 0);
    }
}
