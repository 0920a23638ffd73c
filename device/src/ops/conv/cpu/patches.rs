//! Unfolds an image into a matrix (im2col), which has a row for each filter tap and a column for
//! each output.

use std::ops::Range;

use crate::cpu::Real;
use crate::ops::conv::{Conv, Window};

/// A convolution's spatial axes, extended to three by adding outer axes of extent one.
pub(super) struct Volume {
    input: [usize; 3],
    filter: [usize; 3],
    output: [usize; 3],
    window: Window,
}

impl Volume {
    pub(super) fn of(conv: &Conv) -> Self {
        let rank = conv.x.geometry.dims.len() - 2;
        let as_3d = |values: &[usize], neutral| {
            let mut extended = [neutral; 3];
            extended[3 - rank..].copy_from_slice(&values[..rank]);
            extended
        };
        Self {
            input: as_3d(&conv.x.geometry.dims[2..], 1),
            filter: as_3d(&conv.w.geometry.dims[2..], 1),
            output: as_3d(&conv.y.geometry.dims[2..], 1),
            window: Window {
                before: as_3d(&conv.window.before, 0),
                after: as_3d(&conv.window.after, 0),
                stride: as_3d(&conv.window.stride, 1),
                dilation: as_3d(&conv.window.dilation, 1),
                flipped: conv.window.flipped,
            },
        }
    }

    /// Returns the number of elements in one channel of the input, the filter and the output.
    pub(super) fn sizes(&self) -> [usize; 3] {
        [self.input, self.filter, self.output].map(|dims| dims.iter().product())
    }

    /// Fills `patches`, which has a row for each tap of each of `channels`.
    pub(super) fn unfold<T: Real>(&self, channels: &[T], outputs: Range<usize>, patches: &mut [T]) {
        patches.fill(T::zero());
        let (stride, len) = (self.window.stride[2], patches.len());
        self.for_each_run(outputs, len, |run, start| match stride {
            1 => patches[run.clone()].copy_from_slice(&channels[start..start + run.len()]),
            _ => (patches[run].iter_mut().zip(channels[start..].iter().step_by(stride)))
                .for_each(|(patch, value)| *patch = *value),
        });
    }

    /// Adds each element of `patches` to the one that [`Volume::unfold`] would take it from.
    pub(super) fn fold<T: Real>(&self, patches: &[T], outputs: Range<usize>, channels: &mut [T]) {
        let stride = self.window.stride[2];
        self.for_each_run(outputs, patches.len(), |run, start| match stride {
            1 => crate::ops::elementwise::add(&mut channels[start..], &patches[run]),
            _ => (channels[start..].iter_mut().step_by(stride).zip(&patches[run]))
                .for_each(|(sum, patch)| *sum += *patch),
        });
    }

    /// Visits each run of elements, in a matrix of `len` elements, that comes from one line of the
    /// input and not from padding. `visit` also gets the index in the input of the run's first
    /// element.
    fn for_each_run(
        &self,
        outputs: Range<usize>,
        len: usize,
        mut visit: impl FnMut(Range<usize>, usize),
    ) {
        let ([inputs, taps, _], columns) = (self.sizes(), outputs.len());
        let Window { before, stride, dilation, flipped, .. } = self.window;
        for tap in 0..taps {
            let place = coordinates(if flipped { taps - 1 - tap } else { tap }, self.filter);
            let shift = [0, 1, 2].map(|axis| place[axis] * dilation[axis]);
            let [depths, heights, widths] = [0, 1, 2].map(|axis| {
                let first_at =
                    |index: usize| index.saturating_sub(shift[axis]).div_ceil(stride[axis]);
                first_at(before[axis])..first_at(before[axis] + self.input[axis])
            });
            let source = |axis: usize, at: usize| at * stride[axis] + shift[axis] - before[axis];
            let mut column = 0;
            while column < columns {
                let [depth, height, width] = coordinates(outputs.start + column, self.output);
                let line_end = self.output[2].min(width + columns - column);
                let inside = width.max(widths.start)..line_end.min(widths.end);
                if depths.contains(&depth) && heights.contains(&height) && !inside.is_empty() {
                    let line = source(0, depth) * self.input[1] + source(1, height);
                    let start = line * self.input[2] + source(2, inside.start);
                    let first = tap * columns + column + inside.start - width;
                    for (channel, first) in (first..len).step_by(taps * columns).enumerate() {
                        visit(first..first + inside.len(), channel * inputs + start);
                    }
                }
                column += line_end - width;
            }
        }
    }
}

fn coordinates(index: usize, [_, height, width]: [usize; 3]) -> [usize; 3] {
    [index / width / height, index / width % height, index % width]
}
