//! Convolution on the host: patches of the input are unfolded into columns and multiplied.

use std::ops::Range;

use super::{Conv, Window};
use crate::cpu::Host;
use crate::cpu::matmul::{Matrix, matmul};
use crate::ops::elementwise::{add, relu};

/// About this many values are unfolded at once, so that they stay in cache.
const UNFOLDED: usize = 128 << 10;
/// But never fewer columns than keep the matrix product efficient.
const FEWEST_COLUMNS: usize = 16;

/// A convolution's spatial axes, made three by adding outer axes of extent one.
struct Volume {
    input: [usize; 3],
    filter: [usize; 3],
    output: [usize; 3],
    window: Window,
}

impl Volume {
    fn of(conv: &Conv) -> Self {
        let rank = conv.x.geometry.dims.len() - 2;
        let lift = |values: &[usize], neutral| {
            let mut lifted = [neutral; 3];
            lifted[3 - rank..].copy_from_slice(&values[..rank]);
            lifted
        };
        Self {
            input: lift(&conv.x.geometry.dims[2..], 1),
            filter: lift(&conv.w.geometry.dims[2..], 1),
            output: lift(&conv.y.geometry.dims[2..], 1),
            window: Window {
                padding: lift(&conv.window.padding, 0),
                stride: lift(&conv.window.stride, 1),
                dilation: lift(&conv.window.dilation, 1),
            },
        }
    }

    /// Fills `row` with what one tap of the filter sees of `channel` at each of `outputs`.
    fn unfold(&self, channel: &[f32], tap: usize, outputs: Range<usize>, mut row: &mut [f32]) {
        let tap = coordinates(tap, self.filter);
        let Window { padding, stride, dilation } = self.window;
        let source = |axis: usize, position: usize| {
            let padded = position * stride[axis] + tap[axis] * dilation[axis];
            padded.checked_sub(padding[axis]).filter(|&index| index < self.input[axis])
        };
        while !row.is_empty() {
            let [depth, height, width] = coordinates(outputs.end - row.len(), self.output);
            let run;
            (run, row) = row.split_at_mut((self.output[2] - width).min(row.len()));
            let Some((depth, height)) = source(0, depth).zip(source(1, height)) else {
                run.fill(0.0);
                continue;
            };
            let line = &channel[(depth * self.input[1] + height) * self.input[2]..];
            for (value, width) in run.iter_mut().zip(width..) {
                *value = source(2, width).map_or(0.0, |index| line[index]);
            }
        }
    }
}

fn coordinates(index: usize, [_, height, width]: [usize; 3]) -> [usize; 3] {
    [index / width / height, index / width % height, index % width]
}

/// Writes one image's convolution, `[K, outputs]`, over `sums`.
fn convolve(conv: &Conv, image: &[f32], filters: &[f32], sums: &mut [f32]) {
    let volume = Volume::of(conv);
    let [inputs, taps, outputs] =
        [volume.input, volume.filter, volume.output].map(|dims| dims.iter().product::<usize>());
    let (per_group, channels) = (conv.w.geometry.dims[0] / conv.groups, conv.w.geometry.dims[1]);
    let rows = channels * taps;
    let most_columns = (UNFOLDED / rows.max(1)).max(FEWEST_COLUMNS).min(outputs);
    let mut unfolded = vec![0.0; rows * most_columns];
    for (group, sums) in sums.chunks_mut(per_group * outputs).enumerate() {
        let filters = Matrix::new(&filters[group * per_group * rows..], per_group, rows);
        for first in (0..outputs).step_by(most_columns) {
            let columns = most_columns.min(outputs - first);
            for (index, row) in unfolded.chunks_mut(columns).take(rows).enumerate() {
                let channel = &image[(group * channels + index / taps) * inputs..];
                volume.unfold(channel, index % taps, first..first + columns, row);
            }
            let patches = Matrix::new(&unfolded, rows, columns);
            matmul(1.0, filters, patches, 0.0, &mut sums[first..], outputs);
        }
    }
}

pub(super) fn run(conv: &Conv, host: &mut Host<'_>) {
    let (x, y, at) = (&conv.x.geometry, &conv.y.geometry, conv.positions());
    if y.is_empty() {
        return;
    }
    let (image_len, result_len) = (x.len() / x.dims[0], y.len() / y.dims[0]);
    let mut sums = vec![0.0; result_len];
    for image in 0..x.dims[0] {
        let first = image * result_len;
        convolve(conv, &host.load(0, image * image_len, image_len), &host.load_all(1), &mut sums);
        if let Some(residual) = at.residual {
            add(&mut sums, &host.load(residual, first, result_len));
        }
        if let Some(bias) = at.bias {
            let channels = sums.chunks_mut(result_len / y.dims[1]);
            for (channel, bias) in channels.zip(&*host.load_all::<f32>(bias)) {
                channel.iter_mut().for_each(|sum| *sum += bias);
            }
        }
        if conv.relu {
            relu(&mut sums);
        }
        if conv.accumulate {
            add(&mut sums, &host.load(at.y, first, result_len));
        }
        host.write(at.y, first, &sums);
    }
}
