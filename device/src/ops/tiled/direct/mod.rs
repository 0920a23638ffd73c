//! The kernel for depthwise convolutions and other narrow groups, which uses no tensor cores.

use std::fmt;

use super::Layer;
use super::launch::Grid;
use crate::backend::GpuDevice;
use crate::kernel::{LaunchConfig, Source};
use crate::ops::common::{self, Layout};

/// `kernel.cu` has the same number.
const THREADS: usize = 128;
/// The kernel's code grows with the window's width.
const MAX_TAPS: usize = 63;
/// Wider groups are matrix products, which other algorithms are better at.
const MAX_CHANNELS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Tiling {
    /// The most channels, and the pixels, of one thread.
    width: usize,
    columns: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Code {
    width: usize,
    columns: usize,
    constants: [(&'static str, usize); 8],
}

const fn tiling(width: usize, columns: usize) -> Tiling {
    Tiling { width, columns }
}

/// Returns whether each group has one channel and one filter, so that a thread takes several groups.
fn is_one_to_one(layer: &Layer) -> bool {
    (layer.channels, layer.filters) == (1, 1)
}

fn filter_range(layer: &Layer) -> usize {
    if is_one_to_one(layer) { layer.groups.count } else { layer.filters }
}

fn is_channels_first(layer: &Layer) -> bool {
    layer.x.strides[3] != 1 && layer.y.strides[3] != 1
}

impl Tiling {
    fn width(self, layer: &Layer) -> usize {
        // In channels-first, only filters that share their input gain from sharing a thread.
        let range = if is_channels_first(layer) { layer.filters } else { filter_range(layer) };
        (1 << range.trailing_zeros()).min(self.width).min(16 / layer.dtype().size())
    }

    /// Returns the taps from one window to the next, if a thread's windows overlap in whole taps.
    fn step(layer: &Layer) -> Option<usize> {
        let [stride, dilation] = [layer.window.stride[1], layer.window.dilation[1]];
        (stride.is_multiple_of(dilation) && stride / dilation <= layer.window.taps[1].min(4))
            .then_some(stride / dilation)
    }

    fn threads(self, layer: &Layer) -> usize {
        let [images, rows, columns] = layer.output;
        images
            * rows
            * columns.div_ceil(self.columns)
            * (layer.groups.count * layer.filters / self.width(layer))
    }

    /// Returns the rows of the window that are unrolled. A thread with few pixels is chosen for its
    /// latency, and has the registers for more loads.
    fn unrolled_rows(self, layer: &Layer) -> usize {
        let limit = if self.columns <= 2 { 49 } else { 9 };
        if layer.taps() <= limit && layer.channels == 1 { layer.window.taps[0] } else { 1 }
    }
}

impl super::Tiling for Tiling {
    const KERNEL: &'static str = "direct";
    const ALL: &'static [Self] = &[
        tiling(2, 1),
        tiling(4, 1),
        tiling(8, 1),
        tiling(2, 2),
        tiling(4, 2),
        tiling(8, 2),
        tiling(4, 4),
        tiling(8, 4),
        tiling(2, 7),
        tiling(4, 7),
        tiling(8, 7),
        tiling(4, 8),
    ];

    type Code = Code;

    fn suits(self, layer: &Layer, _: &GpuDevice) -> bool {
        layer.groups.count > 1
            && !layer.groups.are_images
            && layer.channels <= MAX_CHANNELS
            && layer.window.taps[1] <= MAX_TAPS
            && layer.prologue.is_identity()
            && (self.columns == 1 || Self::step(layer).is_some())
    }

    fn microseconds(self, layer: &Layer, multiprocessors: usize) -> f64 {
        let (width, columns, [rows, taps]) = (self.width(layer), self.columns, layer.window.taps);
        let loads = (columns - 1) * Self::step(layer).unwrap_or(1) + 2 * taps;
        let row = loads * (width + 4) + columns * taps * width;
        let instructions = 100
            + layer.channels * rows * row
            + columns * width * (4 + layer.epilogue.instructions());
        let blocks = self.threads(layer).div_ceil(THREADS).div_ceil(multiprocessors);
        let waits = layer.channels * rows / self.unrolled_rows(layer);
        1.6 + waits as f64 * 0.3
            + (((blocks + 1) * instructions) as f64 / 1400.0).max(layer.memory_microseconds())
    }

    /// The extents are a slab's packets, a row's tiles, the slabs, and a group's filters.
    fn grid(self, layer: &Layer) -> Grid {
        let (width, threads) = (self.width(layer), self.threads(layer));
        let (packets, bytes) =
            (layer.groups.count * layer.filters / width, width * layer.dtype().size());
        let slab = if is_channels_first(layer) { 1 } else { common::slab(packets, bytes) };
        let extents = [slab, layer.output[2].div_ceil(self.columns), packets / slab, layer.filters];
        Grid {
            config: LaunchConfig::linear(threads.div_ceil(THREADS), THREADS),
            extents,
            limit: threads,
        }
    }

    fn code(self, layer: &Layer) -> Code {
        let (width, range) = (self.width(layer), filter_range(layer));
        let [filters, rows, columns, channels] = layer.filter.strides;
        let filter = Layout { strides: [channels, rows, columns, filters], ..layer.filter };
        let constants = [
            ("X_RUN", if is_one_to_one(layer) { layer.x.run(range, width) } else { 0 }),
            ("FILTER_RUN", filter.run(range, width)),
            ("TAP_ROWS", layer.window.taps[0]),
            ("TAP_COLUMNS", layer.window.taps[1]),
            ("STEP", Self::step(layer).filter(|_| self.columns > 1).unwrap_or(1)),
            ("UNROLLED_ROWS", self.unrolled_rows(layer)),
            ("IS_DEPTHWISE", (layer.channels == 1).into()),
            ("IS_CHANNELS_FIRST", is_channels_first(layer).into()),
        ];
        Code { width, columns: self.columns, constants }
    }
}

impl super::Code for Code {
    fn width(&self) -> usize {
        self.width
    }

    fn filter_range(&self, layer: &Layer) -> usize {
        filter_range(layer)
    }

    fn source(&self, header: String, suffix: &str) -> Source {
        let Self { width, columns, constants } = self;
        let constants = common::constants(constants) + &common::constants(&[("COLUMNS", *columns)]);
        Source::new(
            format!("direct_{width}x{columns}{suffix}"),
            &(header + &constants + include_str!("kernel.cu")),
        )
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channels {} pixels {}", self.width, self.columns)
    }
}
