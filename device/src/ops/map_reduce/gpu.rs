//! Launches a formula's kernel. How work is divided depends on shapes alone, so results are
//! reproducible.

use smallvec::SmallVec;

use super::loop_nest::{Arithmetic, Axis, LoopNest};
use super::{Place, Source, source};
use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::kernel::{Kernel, LaunchConfig, argument, number_word};
use crate::ops::formula::MAX_OPERANDS;
use crate::tensor::{MAX_RANK, View};

pub(super) const THREADS: usize = 256;
/// A grid has at most this many blocks. Beyond that, each block loops.
pub(super) const MAX_BLOCKS: usize = 1 << 20;
/// A reduction with fewer blocks than this is split if each thread has at least `MIN_LOADS` loads.
/// After the split, each thread of a large reduction still has that many. In a small reduction only
/// latency counts, so each thread has a single load.
const ENOUGH_BLOCKS: usize = 2048;
const MIN_LOADS: usize = 8;
/// These are the values of `Phase` in `template.cu`.
const WHOLE: usize = 0;
const PARTS: usize = 1;
const JOIN: usize = 2;
/// The positions of `lanes` and `phase` in the `Params` of `template.cu`.
const LANES_WORD: usize = 5;
const PHASE_WORD: usize = 7;

/// The arrangement of the threads that run a loop nest.
pub(super) struct Grid {
    width: usize,
    inner_is_reduced: bool,
    inner_len: usize,
    /// The number of packets along the inner axes, and of elements along the outer axes.
    counts: [usize; 2],
    lanes: usize,
    parts: usize,
    pub(super) partial_bytes: usize,
}

impl Grid {
    pub(super) fn of(nest: &LoopNest) -> Self {
        let width = source::width(nest);
        let (inner_len, inner_is_reduced) =
            (nest.axes.first().map_or(1, |axis| axis.extent), nest.is_along_rows());
        let packets = nest.count(inner_is_reduced).checked_div(inner_len).unwrap_or(0)
            * inner_len.div_ceil(width);
        let counts = [packets, nest.count(!inner_is_reduced)];
        let mut grid = Self {
            width,
            inner_is_reduced,
            inner_len,
            counts,
            lanes: THREADS,
            parts: 1,
            partial_bytes: 0,
        };
        if !nest.formula.reduces() {
            return grid;
        }

        let (kept, reduced) = grid.kept_and_reduced();
        let is_large = kept.saturating_mul(reduced) > ENOUGH_BLOCKS * THREADS;
        let team =
            (reduced / if is_large { MIN_LOADS } else { 1 }).clamp(1, THREADS).next_power_of_two();
        grid.lanes = match inner_is_reduced {
            true => team,
            // Neighbouring threads must read neighbouring packets.
            false => {
                (THREADS / team).max(kept.min(if is_large { 32 } else { 4 }).next_power_of_two())
            }
        };
        let team = grid.team(grid.lanes);
        let loads = reduced / team;
        let max_parts = if is_large || loads < MIN_LOADS { loads / MIN_LOADS } else { loads };
        grid.parts = (ENOUGH_BLOCKS / kept.div_ceil(THREADS / team)).min(max_parts).max(1);
        if grid.parts > 1 {
            let live = if inner_is_reduced { 1 } else { width };
            grid.partial_bytes =
                kept * grid.parts * live * nest.formula.terms.len() * size_of::<f64>();
        }
        grid
    }

    fn kept_and_reduced(&self) -> (usize, usize) {
        let [inner, outer] = self.counts;
        if self.inner_is_reduced { (outer, inner) } else { (inner, outer) }
    }

    /// Returns the number of a block's threads that share a total. The function is its own inverse,
    /// so it also converts a team's size to lanes.
    fn team(&self, lanes: usize) -> usize {
        if self.inner_is_reduced { lanes } else { THREADS / lanes }
    }

    fn blocks(&self, lanes: usize, parts: usize) -> usize {
        self.kept_and_reduced().0.div_ceil(THREADS / self.team(lanes)).min(MAX_BLOCKS) * parts
    }
}

/// Returns the words of the template's `Params`.
fn encode_params(
    nest: &LoopNest,
    grid: &Grid,
    address: impl Fn(&Place) -> usize,
) -> SmallVec<[usize; 192]> {
    let along = |reduced| nest.axes.iter().filter(move |axis| axis.is_reduced == reduced).copied();
    let mut axes: SmallVec<[Axis; MAX_RANK + 1]> = along(grid.inner_is_reduced).collect();
    if axes.is_empty() {
        axes.push(Axis { extent: 1, is_reduced: false, strides: [0; MAX_OPERANDS] });
    }
    let split = axes.len();
    axes.extend(along(!grid.inner_is_reduced));
    axes[0].extent = grid.inner_len.div_ceil(grid.width);

    let (mut packed, mut accumulates, mut addresses) =
        (0, 0, SmallVec::<[usize; MAX_OPERANDS]>::new());
    for (index, place) in nest.places().enumerate() {
        addresses.push(
            match (
                place.map(|place| View { address: address(place), ..place.view }),
                nest.inputs.get(index),
            ) {
                (Some(view), _) => {
                    let is_aligned =
                        |axis: &Axis| (axis.strides[index] * view.dtype.size()).is_multiple_of(16);
                    packed |= usize::from(
                        axes[0].strides[index] == 1
                            && view.is_aligned()
                            && axes[1..].iter().all(is_aligned),
                    ) << index;
                    view.address
                }
                (None, Some(Source::Constant(value))) => value.to_bits() as usize,
                (None, _) => 0,
            },
        );
    }
    for (index, sink) in (nest.inputs.len()..).zip(&nest.outputs) {
        accumulates |= usize::from(sink.is_some_and(|sink| sink.accumulate)) << index;
    }

    let partials = nest.partials.as_ref().map_or(0, address);
    let mut words = SmallVec::new();
    words.extend([split, axes.len(), grid.inner_len, grid.counts[0], grid.counts[1]]);
    words.extend([grid.lanes, grid.parts, WHOLE, partials, packed, accumulates]);
    words.extend_from_slice(&addresses);
    let len = words.len() + (MAX_RANK + 1) * (1 + addresses.len());
    for axis in &axes {
        words.push(axis.extent);
        words.extend_from_slice(&axis.strides[..addresses.len()]);
    }
    words.resize(len, 0);
    words.extend(nest.numbers.iter().map(|&number| match nest.arithmetic() {
        Arithmetic::I64 | Arithmetic::U64 => number as i64 as usize,
        float => number_word(number, float == Arithmetic::F64),
    }));
    words.push(0);
    words
}

/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is the loop nest's. `address`
/// says where each of its places is.
pub(super) unsafe fn issue(
    nest: &LoopNest,
    kernel: &Kernel,
    lane: &GpuLane,
    address: impl Fn(&Place) -> usize,
) -> Result<(), DeviceError> {
    let grid = Grid::of(nest);
    let mut words = encode_params(nest, &grid, address);
    let mut launch = |phase, lanes, parts| {
        (words[PHASE_WORD], words[LANES_WORD]) = (phase, lanes);
        let config = LaunchConfig::linear(grid.blocks(lanes, parts), THREADS).dependent();
        // SAFETY: the caller meets this function's contract, and the parameters describe exactly
        // the places' elements.
        unsafe { kernel.launch(lane, config, &[argument(&words[..])]) }
    };
    if grid.parts == 1 {
        return launch(WHOLE, grid.lanes, 1);
    }
    launch(PARTS, grid.lanes, grid.parts)?;
    launch(JOIN, grid.team(grid.parts.min(THREADS).next_power_of_two()), 1)
}
