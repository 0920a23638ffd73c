//! The kernel for depthwise convolutions and other narrow groups, which uses no tensor cores.

use std::fmt;

use super::Layer;
use super::estimate::{Bounds, Counts};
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
/// A thread has this many registers for its sums and for the values that it has loaded.
const REGISTERS: usize = 208;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Tiling {
    /// The most channels, and the pixels, of one thread.
    width: usize,
    columns: usize,
    /// A thread loads its whole window at once, and not a row at a time. It then waits for memory only
    /// once, but fewer threads fit a multiprocessor.
    loads_window: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Code {
    width: usize,
    columns: usize,
    constants: [(&'static str, usize); 8],
}

const fn by_window(width: usize, columns: usize) -> Tiling {
    Tiling { width, columns, loads_window: true }
}

const fn by_row(width: usize, columns: usize) -> Tiling {
    Tiling { width, columns, loads_window: false }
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

    /// Returns the columns of the input that a thread reads.
    fn span(self, layer: &Layer) -> usize {
        (self.columns - 1) * Self::step(layer).unwrap_or(1) + layer.window.taps[1]
    }

    /// Returns the registers for a thread's sums and for this many `rows` of its loads.
    fn registers(self, layer: &Layer, rows: usize) -> usize {
        let words = (self.width(layer) * layer.dtype().size()).div_ceil(4);
        self.columns * self.width(layer) + rows * (self.span(layer) + layer.window.taps[1]) * words
    }

    /// Returns the rows of the window that a thread loads at once, or zero if they do not fit.
    fn loaded_rows(self, layer: &Layer) -> usize {
        let rows = if self.loads_window { layer.window.taps[0] } else { 1 };
        if self.registers(layer, rows) <= REGISTERS { rows } else { 0 }
    }
}

impl super::Tiling for Tiling {
    const KERNEL: &'static str = "direct";
    const ALL: &'static [Self] = &[
        by_window(2, 1),
        by_window(4, 1),
        by_window(2, 2),
        by_window(4, 2),
        by_window(2, 4),
        by_window(4, 4),
        by_window(4, 7),
        by_row(2, 1),
        by_row(8, 1),
        by_row(4, 4),
        by_row(2, 7),
        by_row(4, 7),
        by_row(8, 7),
    ];

    type Code = Code;

    fn suits(self, layer: &Layer, _: &GpuDevice) -> bool {
        layer.groups.count > 1
            && !layer.groups.are_images
            && layer.channels <= MAX_CHANNELS
            && layer.window.taps[1] <= MAX_TAPS
            && layer.prologue.is_identity()
            && (self.columns == 1 || Self::step(layer).is_some())
            && (!self.loads_window || self.loaded_rows(layer) > 1)
    }

    fn bounds(self, layer: &Layer, multiprocessors: usize) -> Bounds {
        let (counts, [rows, taps]) = (Counts::of(layer), layer.window.taps);
        let blocks = self.threads(layer).div_ceil(THREADS).div_ceil(multiprocessors) as f64;
        let loaded_rows = self.loaded_rows(layer).max(1);
        let registers = self.registers(layer, loaded_rows) as f64;
        let [rows, taps, span, width, columns] =
            [layer.channels * rows, taps, self.span(layer), self.width(layer), self.columns]
                .map(|it| it as f64);

        // In channels-first, the loads of neighbouring threads lie as far apart as their pixels.
        let spread = if is_channels_first(layer) { 1.6 * columns } else { 0.0 };
        let input = 3.8 + spread + if is_one_to_one(layer) { 1.2 * width } else { 0.0 };
        let row = span * input + taps * (3.8 + width * (1.2 + 0.6 * columns));
        let block =
            7.4 + rows * row + columns * (2.9 + 0.71 * width * counts.epilogue_instructions);
        let waves = (blocks * (0.15 + 0.006 * registers)).max(1.0);
        Bounds {
            launch: 820.0,
            work: blocks * block,
            latency: waves * (210.0 * rows / loaded_rows as f64 + 0.93 * block),
            memory: counts.bytes / 4500.0,
        }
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
            ("LOADED_ROWS", self.loaded_rows(layer)),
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
        let unit = if self.loads_window { "window" } else { "row" };
        write!(f, "channels {} pixels {} by {unit}", self.width, self.columns)
    }
}
