//! Convolution on the host: every pass is a product with the matrix of the input's patches.

mod patches;

use std::borrow::Cow;
use std::ops::Range;

use self::patches::Volume;
use super::{Conv, FilterCopy, Pass};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::{Host, Real};
use crate::ops::elementwise::add;
use crate::ops::prologue;
use crate::tensor::Geometry;

/// About this many values are unfolded at once, so that they stay in cache.
const UNFOLDED: usize = 128 << 10;
/// At least this many columns are unfolded at once, which keeps the matrix product efficient.
const MIN_COLUMNS: usize = 16;

/// The part of one image's work that is a single matrix product.
struct Tile {
    /// The offsets at which the tile's group starts in the image's `x`, in `w` and in the image's
    /// `y`.
    x: usize,
    w: usize,
    y: usize,
    outputs: Range<usize>,
}

/// The state for computing a pass one image at a time. No operand of the convolution may be empty.
struct Tiling<T> {
    volume: Volume,
    groups: usize,
    /// The extents of a group's filters, as a matrix.
    filters: usize,
    rows: usize,
    max_columns: usize,
    patches: Vec<T>,
    /// A tile's columns of `y`, without gaps.
    columns: Vec<T>,
}

impl<T: Real> Tiling<T> {
    fn of(conv: &Conv) -> Self {
        let (volume, w) = (Volume::of(conv), &conv.w.geometry.dims);
        let [_, taps, outputs] = volume.sizes();
        let rows = w[1] * taps;
        let max_columns = (UNFOLDED / rows).max(MIN_COLUMNS).min(outputs);
        Self {
            volume,
            groups: conv.groups,
            filters: w[0] / conv.groups,
            rows,
            max_columns,
            patches: vec![T::zero(); rows * max_columns],
            columns: Vec::new(),
        }
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> + use<T> {
        let Self { groups, filters, rows, max_columns, .. } = *self;
        let [inputs, taps, outputs] = self.volume.sizes();
        (0..groups).flat_map(move |group| {
            (0..outputs).step_by(max_columns).map(move |first| Tile {
                x: group * (rows / taps) * inputs,
                w: group * filters * rows,
                y: group * filters * outputs,
                outputs: first..outputs.min(first + max_columns),
            })
        })
    }

    fn unfold(&mut self, x: &[T], tile: &Tile) {
        let patches = &mut self.patches[..self.rows * tile.outputs.len()];
        self.volume.unfold(&x[tile.x..], tile.outputs.clone(), patches);
    }

    fn gather_columns(&mut self, y: &[T], tile: &Tile) {
        self.columns.clear();
        for channel in y[tile.y..].chunks(self.volume.sizes()[2]).take(self.filters) {
            self.columns.extend_from_slice(&channel[tile.outputs.clone()]);
        }
    }

    fn write_output(&mut self, x: &[T], w: &[T], y: &mut [T]) {
        for tile in self.tiles() {
            self.unfold(x, &tile);
            let filters = Matrix::new(&w[tile.w..], self.filters, self.rows);
            let patches = Matrix::new(&self.patches, self.rows, tile.outputs.len());
            let sums = &mut y[tile.y + tile.outputs.start..];
            matmul(T::one(), filters, patches, T::zero(), sums, self.volume.sizes()[2]);
        }
    }

    fn write_data_gradient(&mut self, dy: &[T], w: &[T], dx: &mut [T]) {
        dx.fill(T::zero());
        for tile in self.tiles() {
            self.gather_columns(dy, &tile);
            let width = tile.outputs.len();
            let filters = Matrix::new(&w[tile.w..], self.filters, self.rows).transposed();
            let columns = Matrix::new(&self.columns, self.filters, width);
            let patches = &mut self.patches[..self.rows * width];
            matmul(T::one(), filters, columns, T::zero(), patches, width);
            self.volume.fold(patches, tile.outputs, &mut dx[tile.x..]);
        }
    }

    fn add_filter_gradient(&mut self, x: &[T], dy: &[T], dw: &mut [T]) {
        for tile in self.tiles() {
            self.unfold(x, &tile);
            self.gather_columns(dy, &tile);
            let columns = Matrix::new(&self.columns, self.filters, tile.outputs.len());
            let patches = Matrix::new(&self.patches, self.rows, tile.outputs.len()).transposed();
            matmul(T::one(), columns, patches, T::one(), &mut dw[tile.w..], self.rows);
        }
    }
}

/// Returns the filter copy that the CPU needs, if any. The CPU multiplies by row-major filters.
pub(super) fn filter_copy(conv: &Conv) -> Option<FilterCopy> {
    let w = &conv.w.geometry;
    (conv.pass != Pass::BackwardFilter && conv.has_product() && !w.is_contiguous())
        .then(|| FilterCopy { geometry: Geometry::contiguous(&w.dims), scratch: 0 })
}

pub(super) fn run<T: Real>(conv: &Conv, host: &mut Host<'_>) {
    let [first, second, result] = conv.in_task_order().map(|operand| &operand.geometry);
    if result.is_empty() {
        return;
    }
    let mut tiling = conv.has_product().then(|| Tiling::<T>::of(conv));
    let (batch, image_len) =
        (first.dims[0], |of: &Geometry| of.dims[1..].iter().product::<usize>());
    if conv.pass == Pass::BackwardFilter {
        let mut sums = vec![T::zero(); result.len()];
        if let Some(tiling) = &mut tiling {
            for image in 0..batch {
                let [x, dy] = [(0, image_len(first)), (1, image_len(second))]
                    .map(|(operand, len)| host.load(operand, image * len, len));
                tiling.add_filter_gradient(&x, &dy, &mut sums);
            }
        }
        return finish(conv, host, 0, &mut sums);
    }

    let filter = conv.positions().filter_copy(host.operands()).unwrap_or(1);
    // A filter that had to be gathered or converted is kept for all images. A borrowed filter is
    // not, because the borrow would prevent writing the result.
    let converted = match host.load_all::<T>(filter) {
        Cow::Owned(values) => Some(values),
        Cow::Borrowed(_) => None,
    };
    let (input_len, mut sums) = (image_len(first), vec![T::zero(); image_len(result)]);
    for image in 0..batch {
        if let Some(tiling) = &mut tiling {
            let prologue = (&conv.prologue, conv.positions().prologue);
            let input = prologue::load_on_cpu(host, prologue, image * input_len, input_len);
            let w = converted.as_deref().map_or_else(|| host.load_all(filter), Into::into);
            match conv.pass {
                Pass::Forward => tiling.write_output(&input, &w, &mut sums),
                _ => tiling.write_data_gradient(&input, &w, &mut sums),
            }
        } else {
            sums.fill(T::zero());
        }
        finish(conv, host, image * sums.len(), &mut sums);
    }
}

/// Applies the epilogue to `sums`, and writes them to the result from its `first` element on. With
/// a bias, `sums` must hold exactly one image.
fn finish<T: Real>(conv: &Conv, host: &mut Host<'_>, first: usize, sums: &mut [T]) {
    let (at, len) = (conv.positions(), sums.len());
    if let Some(residual) = at.residual {
        add(sums, &host.load(residual, first, len));
    }
    if let Some(bias) = at.bias {
        let bias = host.load_all::<T>(bias);
        for (channel, &bias) in sums.chunks_mut(len / bias.len()).zip(&*bias) {
            channel.iter_mut().for_each(|sum| *sum += bias);
        }
    }
    let [.., result] = conv.in_task_order();
    conv.epilogue.apply_on_cpu(host, at.tensors, &result.geometry.dims, first, sums);
    if conv.accumulate {
        add(sums, &host.load(at.result, first, len));
    }
    host.write(at.result, first, sums);
}
