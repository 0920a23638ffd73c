//! The tensor-core kernel for Hopper, which multiplies from shared memory while the next steps are
//! copied there.

use std::fmt;

use super::Layer;
use super::estimate::{Bounds, Counts};
use super::launch::Grid;
use crate::backend::GpuDevice;
use crate::kernel::{LaunchConfig, Source};
use crate::ops::common;

/// The chunks of the depth in one step.
const STEP: usize = 8;
/// The bytes of one row of either factor in one step.
const ROW_BYTES: usize = 128;
/// The shared memory of a multiprocessor, and what the driver takes of it for each block.
const SHARED_MEMORY: usize = 228 << 10;
const RESERVED_MEMORY: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Tiling {
    block: Block,
    /// The blocks of a cluster, which share the depth. It is a power of two.
    blocks_deep: usize,
}

/// The constants of `kernel.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Block {
    rows: usize,
    columns: usize,
    stages: usize,
    at_once: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Code {
    block: Block,
    is_split: bool,
    runs: [usize; 2],
    reuse: [bool; 2],
}

const fn tiling(
    [rows, columns]: [usize; 2],
    stages: usize,
    at_once: usize,
    blocks_deep: usize,
) -> Tiling {
    Tiling { block: Block { rows, columns, stages, at_once }, blocks_deep }
}

impl Block {
    /// Returns the bytes for `stages` stages, and for the sums of a cluster of `blocks_deep`.
    fn shared_memory(self, stages: usize, blocks_deep: usize) -> usize {
        let sums =
            if blocks_deep > 1 { 4 * self.rows * self.columns.max(16 * blocks_deep) } else { 0 };
        stages * (self.rows + self.columns) * ROW_BYTES + sums
    }
}

impl Tiling {
    /// Returns the number of blocks along the depth, the columns, the groups and the rows.
    fn blocks(self, layer: &Layer) -> [usize; 4] {
        let Block { rows, columns, .. } = self.block;
        [
            self.blocks_deep,
            layer.filters.div_ceil(columns),
            layer.groups.count,
            layer.pixels().div_ceil(rows),
        ]
    }

    /// Returns the steps of one block.
    fn steps(self, layer: &Layer) -> usize {
        layer.chunks().div_ceil(STEP).div_ceil(self.blocks_deep)
    }

    /// A short sum asks for fewer stages, so that more blocks fit a multiprocessor.
    fn shared_memory(self, layer: &Layer) -> usize {
        self.block.shared_memory(self.block.stages.min(self.steps(layer)), self.blocks_deep)
    }
}

impl super::Tiling for Tiling {
    const KERNEL: &'static str = "wgmma";
    const ALL: &'static [Self] = &[
        tiling([128, 32], 2, 4, 1),
        tiling([128, 32], 3, 3, 1),
        tiling([128, 64], 3, 3, 1),
        tiling([128, 96], 3, 2, 1),
        tiling([128, 128], 3, 2, 1),
        tiling([128, 192], 4, 1, 1),
        tiling([128, 256], 4, 1, 1),
        tiling([64, 32], 3, 6, 1),
        tiling([64, 32], 6, 3, 1),
        tiling([64, 64], 3, 4, 1),
        tiling([64, 64], 6, 2, 1),
        tiling([64, 96], 3, 4, 1),
        tiling([64, 128], 3, 3, 1),
        tiling([64, 128], 4, 2, 1),
        tiling([64, 192], 3, 2, 1),
        tiling([64, 32], 6, 2, 4),
        tiling([64, 32], 6, 2, 8),
        tiling([64, 64], 5, 2, 2),
        tiling([64, 64], 5, 2, 4),
        tiling([64, 64], 5, 2, 8),
    ];

    type Code = Code;

    /// The instructions exist on Hopper alone, and not on later GPUs.
    fn suits(self, layer: &Layer, gpu: &GpuDevice) -> bool {
        layer.suits_tensor_cores()
            && gpu.has_arch_specific((9, 0))
            && self.blocks_deep <= layer.chunks().div_ceil(STEP)
            && self.blocks(layer).iter().product::<usize>() <= common::MAX_SPAN
    }

    fn bounds(self, layer: &Layer, multiprocessors: usize) -> Bounds {
        let (Block { rows, columns, stages, at_once }, counts) = (self.block, Counts::of(layer));
        let blocks = self.blocks(layer).iter().product::<usize>().div_ceil(multiprocessors);
        let at_once = at_once.min(SHARED_MEMORY / (self.shared_memory(layer) + RESERVED_MEMORY));
        let [rows, columns, steps, deep] =
            [rows, columns, self.steps(layer), self.blocks_deep].map(|it| it as f64);
        let waits_for_prologue = counts.prologue_tensors.min(1.0);
        // Single elements cannot be copied asynchronously.
        let waits_for_copies = f64::from(counts.x_accesses.max(counts.filter_accesses) == 8.0);

        let row = counts.x_accesses * (1.1 + 0.74 * counts.has_window)
            + 0.044 * counts.prologue_instructions
            + 4.3 * waits_for_prologue;
        let step = rows * row + columns * (1.2 * counts.filter_accesses + 0.0039 * rows);
        let wait =
            230.0 / (stages - 1) as f64 + 380.0 * waits_for_prologue + 1700.0 * waits_for_copies;
        let element = 0.044 * counts.y_accesses
            + 0.003 * counts.epilogue_instructions
            + 0.025 * counts.output_tensors;
        let exchange = if self.blocks_deep > 1 { 4.2 * columns + 130.0 * deep } else { 0.0 };
        let output = rows * columns / deep * element + exchange;
        Bounds {
            launch: 940.0,
            work: blocks as f64 * (1.9 * rows + steps * step + output),
            latency: blocks.div_ceil(at_once) as f64
                * (37.0 + steps * (wait + 0.59 * step) + 1.2 * output),
            memory: counts.bytes / 7000.0,
        }
    }

    fn grid(self, layer: &Layer) -> Grid {
        let extents = self.blocks(layer);
        let config = LaunchConfig {
            cluster: self.blocks_deep as u32,
            shared_memory: self.shared_memory(layer) as u32,
            ..LaunchConfig::linear(extents.iter().product(), 2 * self.block.rows)
        };
        Grid { config, extents, limit: self.steps(layer) }
    }

    fn code(self, layer: &Layer) -> Code {
        let [x, filter, _] = layer.runs(super::layer::CHUNK);
        // With few channels, a block reads the same pixels for several taps within a few steps.
        let is_x_reused = layer.taps() > 1 && layer.channels <= 64;
        let is_filter_reused = layer.filters * layer.chunks() <= 1024;
        Code {
            block: self.block,
            is_split: self.blocks_deep > 1,
            runs: [x, filter],
            reuse: [is_x_reused, is_filter_reused],
        }
    }
}

/// Defines the function that issues one instruction, whose operands are all the thread's sums.
fn multiply_async(columns: usize) -> String {
    let list = |item: fn(usize) -> String| Vec::from_iter((0..columns / 2).map(item)).join(", ");
    format!(
        "INLINE void multiply_async(float (&sums)[{count}], u64 rows, u64 columns) {{\n\
         asm volatile(\"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.\" DTYPE \".\" DTYPE \
         \" {{{}}}, %{count}, %{}, 1, 1, 1, 0, 0;\" : {} : \"l\"(rows), \"l\"(columns));\n}}\n",
        list(|index| format!("%{index}")),
        columns / 2 + 1,
        list(|index| format!("\"+f\"(sums[{index}])")),
        count = columns / 2,
    )
}

impl super::Code for Code {
    fn source(&self, header: String, suffix: &str) -> Source {
        let Block { rows, columns, stages, at_once } = self.block;
        let constants = common::constants(&[
            ("X_RUN", self.runs[0]),
            ("FILTER_RUN", self.runs[1]),
            ("IS_X_REUSED", self.reuse[0].into()),
            ("IS_FILTER_REUSED", self.reuse[1].into()),
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("STAGES", stages),
            // Where several blocks share a multiprocessor, the others keep the tensor cores busy.
            ("IN_FLIGHT", usize::from(at_once == 1)),
            ("BLOCKS_AT_ONCE", at_once),
            ("IS_SPLIT", self.is_split.into()),
        ]);
        let name = format!(
            "wgmma_{rows}x{columns}x{stages}{}{suffix}",
            if self.is_split { "_split" } else { "" }
        );
        Source::new(
            name,
            &(header + &constants + &multiply_async(columns) + include_str!("kernel.cu")),
        )
        .arch_specific()
        .shared_memory(self.block.shared_memory(stages, if self.is_split { 8 } else { 1 }))
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Block { rows, columns, stages, .. } = self.block;
        write!(f, "tiles {rows}x{columns} stages {stages} blocks {}", self.blocks_deep)
    }
}
