//! The tensor-core kernel for small layers.
//!
//! At a batch of one, large tiles cannot fill a GPU. This kernel has small ones, divides the depth of the
//! sum as well, and starts quickly because it stages nothing in shared memory.

use std::fmt;

use super::Layer;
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
        tiling([32, 32], [2, 2, 1], 1, 2),
        tiling([32, 32], [4, 1, 1], 1, 1),
        tiling([32, 32], [1, 1, 4], 1, 2),
        tiling([32, 32], [1, 1, 8], 1, 3),
        tiling([32, 64], [2, 1, 2], 1, 2),
        tiling([32, 64], [1, 1, 4], 1, 2),
        tiling([64, 64], [1, 1, 2], 1, 1),
    ];

    type Code = Code;

    /// Each warp that shares the depth must get a step of it.
    fn suits(self, layer: &Layer, gpu: &GpuDevice) -> bool {
        layer.suits_tensor_cores()
            && gpu.capability() >= self.min_capability()
            && self.parts() <= layer.chunks().div_ceil(STEP)
            && self.blocks(layer).iter().product::<usize>() <= common::MAX_SPAN
    }

    /// The terms are the busiest multiprocessor's loads and results, the steps that follow each other,
    /// and a cluster's barriers.
    fn microseconds(self, layer: &Layer, multiprocessors: usize) -> f64 {
        let ([rows, columns], [x, filter, y]) = (self.warp.map(|it| it as f64), layer.accesses());
        let blocks = self.blocks(layer).iter().product::<usize>().div_ceil(multiprocessors);
        let warps = (blocks * self.warps.iter().product::<usize>()) as f64;
        let steps = layer.chunks().div_ceil(STEP).div_ceil(self.parts()) as f64;
        let loads = warps
            * steps
            * (rows * (x + layer.prologue.instructions() as f64 / 4.0) + columns * filter);
        let start = if self.blocks_deep > 1 { 2.5 } else { 1.55 };
        start
            + (loads / 2000.0 + warps * rows * columns * y / 6000.0)
                .max(layer.memory_microseconds())
            + steps / 5.0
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
        let Tiling { warp: [rows, columns], warps: [down, across, deep], blocks_deep, stages } =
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
            // Narrow accesses make long code, and several copies of that would compile slowly.
            ("STAGES", if self.runs.iter().all(|&run| run >= 4) { stages } else { 1 }),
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
