//! The tensor-core kernel for small layers.
//!
//! At a batch of one, large tiles cannot fill a GPU. This kernel has small ones, divides the depth of the
//! sum as well, and starts quickly because it stages nothing in shared memory.

use std::fmt;

use super::Layer;
use super::estimate::{Bounds, Counts};
use super::launch::Grid;
use crate::backend::GpuDevice;
use crate::kernel::{LaunchConfig, Source};
use crate::ops::common;

/// The chunks of the depth that a warp processes in one step.
const STEP: usize = 4;

/// The constants of `kernel.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Tiling {
    /// The rows and columns of one warp.
    warp: [usize; 2],
    /// The number of a block's warps along the rows, the columns and the depth.
    warps: [usize; 3],
    blocks_deep: usize,
    stages: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Code {
    tiling: Tiling,
    runs: [usize; 2],
}

const fn tiling(warp: [usize; 2], warps: [usize; 3], blocks_deep: usize, stages: usize) -> Tiling {
    Tiling { warp, warps, blocks_deep, stages }
}

impl Tiling {
    /// Returns the compute capability that the tiling needs. Clusters of blocks need Hopper.
    pub(super) fn min_capability(self) -> (u32, u32) {
        if self.blocks_deep > 1 { (9, 0) } else { (8, 0) }
    }

    /// Returns the number of blocks along the depth, the columns, the groups and the rows.
    fn blocks(self, layer: &Layer) -> [usize; 4] {
        let [rows, columns] = [0, 1].map(|axis| self.warp[axis] * self.warps[axis]);
        [
            self.blocks_deep,
            layer.filters.div_ceil(columns),
            layer.groups.count,
            layer.pixels().div_ceil(rows),
        ]
    }

    fn parts(self) -> usize {
        self.warps[2] * self.blocks_deep
    }

    /// Narrow accesses make long code, and several copies of that would compile slowly.
    fn stages(self, runs: [usize; 2]) -> usize {
        if runs.iter().all(|&run| run >= 4) { self.stages } else { 1 }
    }
}

impl super::Tiling for Tiling {
    const KERNEL: &'static str = "mma";
    const ALL: &'static [Self] = &[
        tiling([16, 32], [2, 2, 1], 1, 2),
        tiling([16, 32], [4, 1, 1], 1, 2),
        tiling([16, 32], [2, 1, 2], 1, 2),
        tiling([16, 32], [1, 1, 4], 1, 3),
        tiling([16, 32], [1, 1, 8], 1, 3),
        tiling([16, 32], [1, 1, 8], 2, 3),
        tiling([32, 32], [4, 1, 1], 1, 1),
        tiling([32, 32], [1, 1, 4], 1, 2),
        tiling([32, 32], [1, 1, 8], 1, 3),
        tiling([32, 64], [2, 1, 2], 1, 2),
        tiling([32, 64], [1, 1, 4], 1, 2),
    ];

    type Code = Code;

    /// Each warp that shares the depth must get a step of it.
    fn suits(self, layer: &Layer, gpu: &GpuDevice) -> bool {
        layer.suits_tensor_cores()
            && gpu.capability() >= self.min_capability()
            && self.parts() <= layer.chunks().div_ceil(STEP)
            && self.blocks(layer).iter().product::<usize>() <= common::MAX_SPAN
    }

    fn bounds(self, layer: &Layer, multiprocessors: usize) -> Bounds {
        let (counts, stages) = (Counts::of(layer), self.stages(self.code(layer).runs));
        let blocks = self.blocks(layer).iter().product::<usize>().div_ceil(multiprocessors);
        let warps = blocks * self.warps.iter().product::<usize>();
        // The sums and the stages take the registers, which limits the warps of a multiprocessor.
        let at_once = if self.warp[0] * self.warp[1] * stages.max(2) > 2048 { 8 } else { 16 };
        let steps = layer.chunks().div_ceil(STEP).div_ceil(self.parts());
        let [rows, columns, steps, parts] =
            [self.warp[0], self.warp[1], steps, self.parts()].map(|it| it as f64);

        let row = counts.x_accesses * (0.97 + 0.29 * counts.has_window)
            + 0.14 * counts.prologue_instructions
            + 1.1 * counts.prologue_tensors;
        let step = rows * row + 0.23 * columns * counts.filter_accesses;
        let element = 0.02 * counts.y_accesses
            + 0.0043 * counts.epilogue_instructions
            + 0.053 * counts.output_tensors;
        let output = rows * columns * (element / parts + if self.parts() > 1 { 0.11 } else { 0.0 });
        let barriers = if self.blocks_deep > 1 { 1600.0 } else { 20.0 };
        let warp = steps * (460.0 / stages as f64 + 4.2 * step) + 1.9 * output + barriers;
        Bounds {
            launch: 710.0,
            work: warps as f64 * (26.0 + steps * step + output),
            latency: warps.div_ceil(at_once) as f64 * warp,
            memory: counts.bytes / 5000.0,
        }
    }

    fn grid(self, layer: &Layer) -> Grid {
        let extents = self.blocks(layer);
        let plain = LaunchConfig::linear(
            extents.iter().product(),
            32 * self.warps.iter().product::<usize>(),
        );
        Grid {
            config: LaunchConfig { cluster: self.blocks_deep as u32, ..plain },
            extents,
            limit: 0,
        }
    }

    fn code(self, layer: &Layer) -> Code {
        let [x, filter, _] = layer.runs(super::layer::CHUNK);
        Code { tiling: self, runs: [x, filter] }
    }
}

impl super::Code for Code {
    fn source(&self, header: String, suffix: &str) -> Source {
        let Tiling { warp: [rows, columns], warps: [down, across, deep], blocks_deep, .. } =
            self.tiling;
        let constants = common::constants(&[
            ("X_RUN", self.runs[0]),
            ("FILTER_RUN", self.runs[1]),
            ("WARP_ROWS", rows),
            ("WARP_COLUMNS", columns),
            ("WARPS_DOWN", down),
            ("WARPS_ACROSS", across),
            ("WARPS_DEEP", deep),
            ("BLOCKS_DEEP", blocks_deep),
            ("STAGES", self.tiling.stages(self.runs)),
        ]);
        let name = format!("mma_{rows}x{columns}_{down}x{across}x{deep}x{blocks_deep}{suffix}");
        Source::new(name, &(header + &constants + include_str!("kernel.cu")))
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { warp: [rows, columns], warps: [down, across, deep], blocks_deep, .. } = self;
        write!(f, "tiles {rows}x{columns} warps {down}x{across}x{deep} blocks {blocks_deep}")
    }
}
