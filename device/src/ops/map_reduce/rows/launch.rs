//! Maps a row function onto the four axes of its single kernel, and launches that.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::super::Place;
use super::teams::{Extents, Teams};
use super::{Pointwise, RowFunction, Rows};
use crate::backend::GpuLane;
use crate::error::DeviceError;
use crate::kernel::{Divisor, Kernel, KernelCache, KernelSpec, Source, argument};
use crate::ops::common::{self, Image, Inline, InlineParams, InlineSpec, Layout, MAX_SPAN};
use crate::tensor::{DType, Dims, Operand};

/// A thread keeps at most this many packets in its registers from one statistic to the next.
const MAX_HELD: usize = 4;

/// `kernel.cu` has the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    x: Image,
    y: Image,
    extents: [Divisor; 4],
    kept: u32,
    reduced: u32,
    lane_bits: u32,
    block_bits: u32,
    divisor: f32,
    epsilon: f32,
}

/// The part of a kernel's code that depends on the number and the length of the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Loops {
    /// The packets that a thread loads at once, and whether that is all of them.
    batch: usize,
    is_held: bool,
    is_clustered: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in super::super) struct Spec {
    function: RowFunction,
    /// The dtypes of the input and of the output.
    dtypes: [DType; 2],
    constants: [(&'static str, usize); 5],
    loops: Loops,
    prologue: InlineSpec,
    epilogue: InlineSpec,
}

pub(in super::super) struct RowsLaunch {
    pub(in super::super) spec: Spec,
    teams: Teams,
    params: Params,
    x: Place,
    output: Place,
    /// The prologue and the epilogue.
    pointwise: [(InlineParams, Vec<Place>); 2],
}

/// A run of a tensor's axes that all operands step through as one.
#[derive(Clone, Copy)]
struct Axis {
    /// The innermost of those axes, or `None` for an axis that only fills up the four.
    index: Option<usize>,
    extent: usize,
    is_reduced: bool,
}

/// Returns the kernel's axes: those that are kept, those that are reduced, and the innermost.
fn four_axes(rows: &Rows) -> Option<[Axis; 4]> {
    let (dims, places) =
        (rows.dims(), [&rows.x, &rows.output.place].into_iter().chain(rows.tensors()));
    let strides = Vec::from_iter(places.map(|place| place.geometry().broadcast(dims).strides));
    let mut order: Dims = (0..dims.len()).filter(|&axis| dims[axis] > 1).collect();
    order.sort_by_key(|&axis| Reverse(strides[0][axis]));
    let mut axes = SmallVec::<[Axis; 8]>::new();
    for index in order {
        let axis = Axis {
            index: Some(index),
            extent: dims[index],
            is_reduced: rows.axes.contains(&index),
        };
        let continues = |outer: &mut Axis| {
            let is_next =
                |own: &Dims| outer.index.map(|it| own[it]) == Some(own[index] * axis.extent);
            outer.is_reduced == axis.is_reduced && strides.iter().all(is_next)
        };
        let outer = axes.last_mut().is_some_and(continues).then(|| axes.pop()).flatten();
        axes.push(Axis { extent: axis.extent * outer.map_or(1, |it| it.extent), ..axis });
    }
    let inner = axes.pop()?;
    axes.sort_by_key(|axis| axis.is_reduced);
    let filler = Axis { index: None, extent: 1, is_reduced: false };
    axes.insert_many(0, vec![filler; 3usize.checked_sub(axes.len())?]);
    Some([axes[0], axes[1], axes[2], inner])
}

impl RowsLaunch {
    /// Returns `None` if the single kernel cannot run `rows`, or would be slower than several passes.
    pub(in super::super) fn new(rows: &Rows, has_clusters: bool) -> Option<Self> {
        let (Rows { function, x, output, .. }, dtype) = (rows, rows.x.dtype());
        let spans = [x, &output.place].map(|place| place.geometry().span());
        if dtype.is_wide()
            || !dtype.is_float()
            || output.accumulate
            || spans.iter().any(|it| !(1..=MAX_SPAN).contains(it))
        {
            return None;
        }
        let mut axes = four_axes(rows)?;
        let layout = |place: &Place| {
            Layout::of(place.dtype(), &place.desc(), rows.dims(), axes.map(|it| it.index))
        };
        let inline = |(expression, places): &Pointwise| {
            let mut places = places.iter();
            Inline::new(expression, |_, _| layout(places.next().expect("each tensor has a place")))
        };
        let (prologue, epilogue) = (inline(&rows.prologue)?, inline(&rows.epilogue)?);
        let (from, to) = (layout(x), layout(&output.place));

        let Axis { extent: channels, is_reduced: along_rows, .. } = axes[3];
        let width = (1 << channels.trailing_zeros()).min(16 / dtype.size());
        axes[3].extent /= width;
        let count = |reduced| {
            axes.iter().filter(|it| it.is_reduced == reduced).map(|it| it.extent).product()
        };
        let (kept, reduced) = (count(false), count(true));
        let extents = Extents { kept, reduced, packet_bytes: width * dtype.size(), along_rows };
        let teams = Teams::of(extents, has_clusters)?;
        let is_held = !function.is_reduction() && teams.packets <= MAX_HELD;
        let batch = match function.is_reduction() {
            true => teams.packets.next_power_of_two().clamp(4, 8),
            false => teams.packets.min(MAX_HELD),
        };
        let constants = [
            ("WIDTH", width),
            ("X_RUN", from.run(channels, width)),
            ("Y_RUN", to.run(channels, width).max(1)),
            ("KEPT_AXES", axes[..3].iter().filter(|axis| !axis.is_reduced).count()),
            ("ALONG_ROWS", along_rows.into()),
        ];
        let loops = Loops { batch, is_held, is_clustered: teams.blocks > 1 };
        let is_sum = matches!(function, RowFunction::Sum | RowFunction::SumOfSquares);
        let params = Params {
            x: from.image(),
            y: to.image(),
            extents: axes.map(|axis| Divisor::new(axis.extent)),
            kept: kept as u32,
            reduced: reduced as u32,
            lane_bits: teams.lanes.ilog2(),
            block_bits: teams.blocks.ilog2(),
            divisor: if is_sum { 1.0 } else { rows.row_len() as f32 },
            epsilon: rows.epsilon as f32,
        };
        let function = if *function == RowFunction::Mean { RowFunction::Sum } else { *function };
        let pointwise = [(&prologue, &rows.prologue), (&epilogue, &rows.epilogue)]
            .map(|(inline, (_, places))| (inline.params(), places.clone()));
        let [prologue, epilogue] = [prologue, epilogue].map(|it| it.spec(channels, width));
        let spec =
            Spec { function, dtypes: [dtype, to.dtype], constants, loops, prologue, epilogue };
        Some(Self { spec, teams, params, x: *x, output: output.place, pointwise })
    }

    /// Changes to loops that can run these rows and whose kernel is loaded, if there are any.
    pub(in super::super) fn prefer_loaded(&mut self, kernels: &KernelCache) {
        if kernels.is_loaded(&self.spec) {
            return;
        }
        for teams in self.teams.alternatives() {
            let held = (teams.packets..=MAX_HELD).map(|batch| (batch, true));
            for (batch, is_held) in held.chain([(4, false), (8, false)]) {
                let loops = Loops { batch, is_held, is_clustered: teams.blocks > 1 };
                let spec = Spec { loops, ..self.spec.clone() };
                if kernels.is_loaded(&spec) {
                    (self.spec, self.teams, self.params.block_bits) =
                        (spec, teams, teams.blocks.ilog2());
                    return;
                }
            }
        }
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and `kernel` is the spec's.
    pub(in super::super) unsafe fn issue(
        &self,
        kernel: &Kernel,
        lane: &GpuLane,
        operands: &[Operand],
    ) -> Result<(), DeviceError> {
        let (address, mut params) = (|place: &Place| place.locate(operands).address, self.params);
        (params.x.start, params.y.start) = (address(&self.x), address(&self.output));
        let [prologue, epilogue] = self
            .pointwise
            .each_ref()
            .map(|(params, places)| params.bound(places.iter().map(address)));
        let arguments = [argument(&params), argument(&*prologue), argument(&*epilogue)];
        // SAFETY: the caller meets this function's contract, and the parameters describe exactly the
        // places' elements. If an input is the output, a team has read all of its row before it writes.
        unsafe { kernel.launch(lane, self.teams.config(), &arguments) }
    }
}

impl KernelSpec for Spec {
    fn source(&self) -> Source {
        let Self { function, dtypes: [dtype, output], constants, loops, prologue, epilogue } = self;
        let loops = [
            ("BATCH", loops.batch),
            ("IS_HELD", loops.is_held.into()),
            ("IS_CLUSTERED", loops.is_clustered.into()),
        ];
        let name = match function {
            RowFunction::Sum | RowFunction::Mean => "sum",
            RowFunction::SumOfSquares => "sum_of_squares",
            RowFunction::Max => "max",
            RowFunction::LayerNorm => "layer_norm",
            RowFunction::RmsNorm => "rms_norm",
            RowFunction::Softmax => "softmax",
            RowFunction::LogSoftmax => "log_softmax",
        };
        let code = format!(
            "{}typedef {dtype} T;\ntypedef {output} Y;\n#define FUNCTION {}\n{}{}{}{}",
            common::HEADER,
            name.to_uppercase(),
            common::constants(&[&constants[..], &loops].concat()),
            prologue.define("Prologue", DType::F32),
            epilogue.define("Epilogue", *dtype),
            include_str!("kernel.cu"),
        );
        Source::new(format!("rows{}_{name}{}_{dtype}", prologue.suffix(), epilogue.suffix()), &code)
            .parameters(3)
            .tables()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::expr::Expr;
    use crate::kernel::testing::assert_compiles;
    use crate::ops::Epilogue;
    use crate::tensor::Geometry;

    #[test]
    fn every_function_compiles() {
        let cases: [(_, _, &[usize], &[usize]); 9] = [
            (RowFunction::SumOfSquares, DType::F16, &[2, 300, 64], &[1]),
            (RowFunction::Mean, DType::F16, &[1, 9000, 32], &[1]),
            (RowFunction::Max, DType::F32, &[5, 7], &[1]),
            (RowFunction::LayerNorm, DType::F16, &[5, 384], &[1]),
            (RowFunction::LayerNorm, DType::BF16, &[2, 9000, 4, 2], &[1, 3]),
            (RowFunction::RmsNorm, DType::F32, &[2, 30, 8], &[1]),
            (RowFunction::Softmax, DType::F16, &[2, 197], &[1]),
            (RowFunction::LogSoftmax, DType::BF16, &[2, 300, 64], &[1]),
            (RowFunction::LogSoftmax, DType::F32, &[2, 50_000], &[1]),
        ];
        assert_compiles(cases.map(|(function, dtype, dims, axes)| {
            let x = Place::operand(0, dtype, Geometry::contiguous(dims)).aligned(true);
            let output = if function == RowFunction::SumOfSquares { DType::F32 } else { dtype };
            let y = Place::operand(1, output, *x.geometry()).aligned(true);
            let mut rows = Rows::plain(function, x, axes, y.sink());
            if function == RowFunction::LayerNorm {
                let [value, tensor] = [0, 1].map(Expr::variable);
                let sum = Epilogue::new((value + tensor).exp(), vec![(dtype, x.desc())]);
                (rows.prologue, rows.epilogue) = ((sum.clone(), vec![x]), (sum, vec![x]));
            }
            let launch = RowsLaunch::new(&rows, true).unwrap();
            (launch.spec, if launch.teams.blocks > 1 { (9, 0) } else { (7, 5) })
        }));
    }
}
