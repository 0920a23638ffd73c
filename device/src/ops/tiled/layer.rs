//! The one form of a convolution or a matrix product that the built-in kernels take.

use crate::ops::common::{Inline, Layout};
use crate::tensor::DType;

/// The number of channels that a thread of the tensor-core kernels accesses together.
pub(super) const CHUNK: usize = 8;

/// `y = epilogue(alpha · prologue(x) ⋆ filter + beta · residual + bias)` in two spatial axes. As a
/// matrix product, its rows are the output's pixels, its columns are a group's filters, and its
/// depth runs over the taps and a group's channels. No extent is zero, and all offsets fit 31 bits.
#[derive(Clone)]
pub(in crate::ops) struct Layer {
    pub(in crate::ops) x: Layout,
    /// Its images are the filters, and its pixels are the taps.
    pub(in crate::ops) filter: Layout,
    pub(in crate::ops) y: Layout,
    pub(in crate::ops) bias: Option<Layout>,
    pub(in crate::ops) residual: Option<Layout>,
    pub(in crate::ops) prologue: Inline,
    pub(in crate::ops) epilogue: Inline,
    /// The images, rows and columns of the output.
    pub(in crate::ops) output: [usize; 3],
    /// The channels of the input and of the output, in each group.
    pub(in crate::ops) channels: usize,
    pub(in crate::ops) filters: usize,
    pub(in crate::ops) groups: Groups,
    pub(in crate::ops) window: Window,
    /// The number of elements from the filter's start on that are worth prefetching.
    pub(in crate::ops) dense_filter: usize,
}

/// The independent products of a layer.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Groups {
    pub(in crate::ops) count: usize,
    /// Each group is an image, as in a batched product, and not a range of channels.
    pub(in crate::ops) are_images: bool,
    /// The stride from one group's filters to the next's.
    pub(in crate::ops) filter_stride: usize,
}

/// Each field has a height and a width.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Window {
    pub(in crate::ops) input: [usize; 2],
    pub(in crate::ops) taps: [usize; 2],
    pub(in crate::ops) stride: [usize; 2],
    pub(in crate::ops) dilation: [usize; 2],
    pub(in crate::ops) before: [usize; 2],
}

impl Layer {
    pub(super) fn dtype(&self) -> DType {
        self.x.dtype
    }

    pub(super) fn pixels(&self) -> usize {
        self.output.iter().product()
    }

    pub(super) fn taps(&self) -> usize {
        self.window.taps.iter().product()
    }

    /// Returns whether each output reads one input, which is never padding.
    pub(super) fn is_pointwise(&self) -> bool {
        let Window { input, stride, before, .. } = self.window;
        let stays_inside = |axis: usize| (self.output[1 + axis] - 1) * stride[axis] < input[axis];
        self.taps() == 1 && before == [0; 2] && (0..2).all(stays_inside)
    }

    /// Returns whether the operands before the product, and those after it, each have one stride from
    /// every row of the product to the next.
    pub(super) fn flatness(&self) -> [bool; 2] {
        let [images, rows, columns] = self.output;
        let is_flat = |layout: &Layout| {
            let [image, row, column, _] = layout.strides;
            (rows == 1 || row == columns * column)
                && (images == 1 || image == rows * columns * column)
        };
        let is_one_to_one = self.is_pointwise() && self.window.stride == [1; 2];
        [
            is_one_to_one && self.prologue.tensors().iter().chain([&self.x]).all(is_flat),
            self.epilogue.tensors().iter().chain(&self.residual).chain([&self.y]).all(is_flat),
        ]
    }

    /// Returns the depth in chunks. The last chunk of each tap may be filled up with zeros.
    pub(super) fn chunks(&self) -> usize {
        self.taps() * self.channels.div_ceil(CHUNK)
    }

    /// Returns whether the tensor cores can run the layer, and its chunks can be counted in 31 bits.
    pub(super) fn suits_tensor_cores(&self) -> bool {
        self.dtype().size() == 2 && self.chunks() < 1 << 27
    }

    /// Returns the [`Layout::run`] of the input, of the filter, and of the output with the bias and
    /// the residual, for a kernel whose chunks run along the depth.
    pub(super) fn runs(&self, width: usize) -> [usize; 3] {
        let filter = self.filter.run(self.channels | self.groups.filter_stride, width);
        [self.x.run(self.channels, width), filter, self.output_run(self.filters, width)]
            .map(|run| run.max(1))
    }

    /// Returns the run that the output, the bias and the residual all have.
    pub(super) fn output_run(&self, channels: usize, width: usize) -> usize {
        let layouts = [self.bias, self.residual].into_iter().flatten().chain([self.y]);
        layouts.map(|layout| layout.run(channels, width)).fold(width, usize::min).max(1)
    }
}
