//! Decides which operands must be copied, and where to, before cuDNN can run a convolution as one
//! call.

use super::batches;
use super::call::Call;
use crate::ops::conv::{Conv, Pass, Window};
use crate::ops::scratch::{Scratch, Temporary};
use crate::tensor::{DType, Geometry, TensorDesc, View};

/// One way to pass a convolution to cuDNN.
#[derive(Clone, Copy)]
pub(super) struct Strategy {
    /// cuDNN adds the bias and the residual, and applies the epilogue if that is ReLU.
    fused: bool,
    /// Channel slices of channels-last tensors are used where they are.
    slices: bool,
    /// The call uses the other layout than the input has: channels-last instead of channels-first,
    /// or the reverse.
    transposed: bool,
}

const STRATEGIES: [Strategy; 5] = {
    const fn strategy(fused: bool, slices: bool, transposed: bool) -> Strategy {
        Strategy { fused, slices, transposed }
    }
    [
        strategy(true, true, false),
        strategy(true, false, false),
        strategy(false, true, false),
        strategy(false, false, false),
        strategy(false, false, true),
    ]
};

impl Strategy {
    /// Returns the strategies that suit `conv`, best first. The last two suit every convolution.
    pub(super) fn all_for(conv: &Conv) -> impl Iterator<Item = Self> {
        // Fused values pass through `f32`, and only forward engines are known to respect gaps.
        let plain_only = conv.pass != Pass::Forward || conv.dtype == DType::F64;
        // cuDNN's ReLU turns NaN into zero, so a built-in kernel applies it, and adds the other terms.
        let may_fuse = !conv.epilogue.is_relu();
        let suits = move |it: &Self| (!plain_only || it.is_plain()) && (may_fuse || !it.fused);
        STRATEGIES.into_iter().filter(suits)
    }

    /// Returns the strategy in which cuDNN does everything, its own ReLU included.
    pub(super) fn fused() -> Self {
        STRATEGIES[0]
    }

    pub(super) fn is_plain(self) -> bool {
        !self.fused && !self.slices
    }
}

/// A call, and the temporaries of the operands that it cannot use where they are.
#[derive(Clone)]
pub(super) struct Staging {
    /// The call for one part of the batch.
    pub(super) call: Call,
    pub(super) x: Option<Temporary>,
    pub(super) y: Option<Temporary>,
    /// The temporary for a filter's gradient.
    pub(super) w: Option<Temporary>,
    pub(super) bias: Option<Temporary>,
    pub(super) residual: Option<Temporary>,
    /// The filter is read, and must first be copied to the call's layout. That copy is not among the
    /// temporaries, because a task may bring its own.
    pub(super) copies_filter: bool,
    /// Where `x` starts along each spatial axis, if its temporary has zeros around it.
    pub(super) margins: Option<[usize; 3]>,
    /// A built-in kernel applies the bias, the residual and the epilogue.
    pub(super) own_epilogue: bool,
    /// The number of bytes that the temporaries take.
    pub(super) bytes: usize,
}

impl Staging {
    pub(super) fn new(conv: &Conv, strategy: Strategy) -> Self {
        let channels_last =
            conv.in_task_order()[0].geometry.has_innermost_channels() != strategy.transposed;
        let packed =
            |operand: &TensorDesc| Geometry::packed_as(&operand.geometry.dims, channels_last);
        let is_usable = |operand: &TensorDesc, may_be_slice: bool| {
            let is_slice = || may_be_slice && channels_last && is_slice(&operand.geometry, conv);
            operand.aligned && (operand.geometry.same_order(&packed(operand)) || is_slice())
        };
        let (bias, residual) = match strategy.fused {
            true => (conv.bias.as_ref(), conv.residual.as_ref()),
            false => (None, None),
        };
        let (window, padded) = symmetric_padding(conv);
        let has_margins = padded.geometry.dims != conv.x.geometry.dims;
        let [x_is_kept, w_is_kept, y_is_kept] =
            conv.pass.conv_order([false, false, conv.accumulate || conv.in_place]);
        let moves_w = w_is_kept || !is_usable(&conv.w, false);
        let writes_w = conv.pass == Pass::BackwardFilter;
        // cuDNN reads the residual by the output's strides, whatever its own are.
        let y_may_be_slice = strategy.slices && residual.is_none();

        let mut scratch = Scratch::default();
        let mut place = |operand: &TensorDesc, moves: bool| {
            moves.then(|| scratch.temporary(conv.dtype, packed(operand)))
        };
        let x = place(&padded, x_is_kept || has_margins || !is_usable(&conv.x, strategy.slices));
        let y = place(&conv.y, y_is_kept || !is_usable(&conv.y, y_may_be_slice));
        let w = place(&conv.w, moves_w && writes_w);
        let [bias_temporary, residual_temporary] =
            [bias, residual].map(|term| term.and_then(|term| place(term, !is_usable(term, false))));

        let for_call = |temporary: &Option<Temporary>, operand: &TensorDesc| {
            let mut part = *temporary.as_ref().map_or(&operand.geometry, Temporary::geometry);
            part.dims[0] = batches::part_size(part.dims[0]);
            part
        };
        let has_epilogue =
            conv.bias.is_some() || conv.residual.is_some() || !conv.epilogue.is_identity();
        Self {
            call: Call {
                pass: conv.pass,
                dtype: conv.dtype,
                channels_last,
                x: for_call(&x, &conv.x),
                w: if moves_w { packed(&conv.w) } else { conv.w.geometry },
                bias: bias.is_some(),
                residual: residual.map(|residual| for_call(&residual_temporary, residual)),
                relu: conv.epilogue.is_relu() && strategy.fused,
                y: for_call(&y, &conv.y),
                window,
            },
            x,
            y,
            w,
            bias: bias_temporary,
            residual: residual_temporary,
            copies_filter: moves_w && !writes_w,
            margins: has_margins
                .then(|| [0, 1, 2].map(|axis| conv.window.before[axis] - window.before[axis])),
            own_epilogue: has_epilogue && !strategy.fused,
            bytes: scratch.bytes,
        }
    }

    /// Returns the staging of a convolution that has nothing to multiply, so that only its epilogue
    /// runs.
    pub(super) fn without_product(conv: &Conv) -> Self {
        Self {
            x: None,
            y: None,
            w: None,
            copies_filter: false,
            margins: None,
            own_epilogue: true,
            bytes: 0,
            ..Self::new(conv, STRATEGIES[STRATEGIES.len() - 1])
        }
    }

    /// Returns where the call writes its product, if that is not the result itself. For a temporary
    /// with margins, this is only the interior.
    pub(super) fn staged_product(&self, conv: &Conv, scratch: usize) -> Option<View> {
        let temporary = self.staged_output(conv, scratch)?;
        Some(match conv.pass {
            Pass::BackwardData | Pass::Transposed => self.interior(conv, temporary),
            Pass::Forward | Pass::BackwardFilter => temporary,
        })
    }

    /// Returns the temporary that the call writes, if it has one.
    pub(super) fn staged_output(&self, conv: &Conv, scratch: usize) -> Option<View> {
        let [.., temporary] = conv.pass.task_order([&self.x, &self.w, &self.y]);
        temporary.as_ref().map(|temporary| temporary.at(scratch))
    }

    /// Returns the part of the temporary of `x` that is not margin.
    pub(super) fn interior(&self, conv: &Conv, temporary: View) -> View {
        let extents = conv.x.geometry.dims.iter().enumerate().skip(2);
        (extents.zip(self.margins.into_iter().flatten()))
            .fold(temporary, |view, ((axis, &extent), start)| view.narrow(axis, start, extent))
    }
}

/// Returns a window that pads both sides equally, which is all that most engines support, and `x`
/// enlarged by the zeros that this window lacks.
fn symmetric_padding(conv: &Conv) -> (Window, TensorDesc) {
    let (mut window, mut dims) =
        (Window { after: conv.window.before, ..conv.window }, conv.x.geometry.dims);
    for (axis, extent) in dims[2..].iter_mut().enumerate() {
        let [taps, outputs] = [&conv.w, &conv.y].map(|operand| operand.geometry.dims[axis + 2]);
        // The zeros after the input only decide how many outputs there are.
        if conv.has_product() && window.output_extent(axis, *extent, taps) != Some(outputs) {
            let (before, after) = (conv.window.before[axis], conv.window.after[axis]);
            (window.before[axis], window.after[axis]) = (before.min(after), before.min(after));
            *extent += before.abs_diff(after);
        }
    }
    (window, TensorDesc { geometry: Geometry::contiguous(&dims), aligned: true })
}

/// Returns whether `geometry` is a slice of the channels of a channels-last tensor, with every
/// pixel aligned.
fn is_slice(geometry: &Geometry, conv: &Conv) -> bool {
    let mut whole = geometry.dims;
    whole[1] = geometry.strides[whole.len() - 1];
    let pixel_bytes = [whole[1], geometry.dims[1]].map(|channels| channels * conv.dtype.size());
    let sliced =
        || Geometry { dims: geometry.dims, strides: Geometry::channels_last(&whole).strides };
    conv.groups == 1
        && whole[1] >= geometry.dims[1]
        && pixel_bytes.iter().all(|bytes| bytes.is_multiple_of(16))
        && geometry.same_order(&sliced())
}
