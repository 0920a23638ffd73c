//! The ways to divide a convolution among warps and blocks.

use std::fmt;

use crate::kernel::LaunchConfig;
use crate::ops::conv::Conv;

/// The number of channels that a thread loads at once.
pub(super) const CHUNK: usize = 8;
/// The part of the depth that a warp processes in one step.
const STEP: usize = 32;

/// The constants of `kernel.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and columns of one warp.
    warp: [usize; 2],
    /// The number of a block's warps along the rows, the columns and the depth.
    warps: [usize; 3],
    blocks_deep: usize,
    stages: usize,
}

/// A convolution as a matrix product.
#[derive(Clone, Copy)]
pub(super) struct Extents {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
}

impl Extents {
    pub(super) fn of(Conv { w, y, .. }: &Conv) -> Self {
        let columns = w.geometry.dims[0];
        Self { rows: y.geometry.len() / columns, columns, depth: w.geometry.len() / columns }
    }
}

const fn tiling(warp: [usize; 2], warps: [usize; 3], blocks_deep: usize, stages: usize) -> Tiling {
    Tiling { warp, warps, blocks_deep, stages }
}

impl Tiling {
    /// All tilings. Each is compiled as a separate kernel.
    pub const ALL: &[Self] = &[
        tiling([16, 32], [2, 2, 1], 1, 2),
        tiling([16, 32], [2, 1, 2], 1, 2),
        tiling([16, 32], [1, 1, 4], 1, 3),
        tiling([16, 32], [1, 1, 8], 1, 3),
        tiling([16, 32], [1, 1, 8], 2, 3),
        tiling([32, 32], [2, 2, 1], 1, 2),
        tiling([32, 32], [1, 1, 4], 1, 2),
        tiling([32, 32], [1, 1, 8], 1, 3),
        tiling([32, 64], [2, 1, 2], 1, 2),
        tiling([32, 64], [1, 1, 4], 1, 2),
        tiling([64, 64], [1, 1, 2], 1, 1),
    ];

    /// Returns the compute capability that the tiling needs. Clusters of blocks need Hopper.
    pub(super) fn min_capability(self) -> (u32, u32) {
        if self.blocks_deep > 1 { (9, 0) } else { (8, 0) }
    }

    fn threads(self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub(super) fn blocks_across(self, extents: Extents) -> usize {
        extents.columns.div_ceil(self.warp[1] * self.warps[1])
    }

    fn blocks(self, extents: Extents) -> usize {
        let down = extents.rows.div_ceil(self.warp[0] * self.warps[0]);
        down * self.blocks_across(extents) * self.blocks_deep
    }

    pub(super) fn config(self, extents: Extents) -> LaunchConfig {
        let plain = LaunchConfig::linear(self.blocks(extents), self.threads());
        LaunchConfig { cluster: self.blocks_deep as u32, ..plain.dependent() }
    }

    /// Returns whether each warp that shares the depth gets a step of it.
    pub(super) fn suits(self, extents: Extents) -> bool {
        self.warps[2] * self.blocks_deep <= extents.depth.div_ceil(STEP)
    }

    /// Estimates how long the tiling takes with the GPU to itself, from the busiest
    /// multiprocessor's loads and results, the steps that follow each other, and a cluster's
    /// barriers. The weights are a fit to the times of a hundred layers of image classifiers on
    /// Hopper.
    pub(super) fn microseconds(self, extents: Extents, multiprocessors: usize) -> f64 {
        let [rows, columns] = self.warp;
        let warps = self.blocks(extents).div_ceil(multiprocessors) * self.threads() / 32;
        let steps = extents.depth.div_ceil(STEP).div_ceil(self.warps[2] * self.blocks_deep);
        let (loads, results) = (warps * steps * (rows + columns), warps * rows * columns);
        let start = if self.blocks_deep > 1 { 1.7 } else { 0.75 };
        start + loads as f64 / 2000.0 + results as f64 / 6000.0 + steps as f64 / 5.0
    }

    /// Returns the tiling's definitions for `kernel.cu`.
    pub(super) fn constants(self) -> String {
        let Self { warp: [rows, columns], warps: [down, across, deep], blocks_deep, stages } = self;
        format!(
            "#define BLOCKS_DEEP {blocks_deep}\n\
             constexpr int WARP_ROWS = {rows}, WARP_COLUMNS = {columns}, STAGES = {stages};\n\
             constexpr int WARPS_DOWN = {down}, WARPS_ACROSS = {across}, WARPS_DEEP = {deep};\n"
        )
    }

    /// Returns the tiling's part of the kernel's name.
    pub(super) fn identifier(self) -> String {
        let Self { warp: [rows, columns], warps: [down, across, deep], blocks_deep, .. } = self;
        format!("{rows}x{columns}_{down}x{across}x{deep}x{blocks_deep}")
    }
}

/// Writes the name that the tuning cache stores for the tiling.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { warp: [rows, columns], warps: [down, across, deep], blocks_deep, .. } = self;
        write!(f, "tiles {rows}x{columns} warps {down}x{across}x{deep} blocks {blocks_deep}")
    }
}
