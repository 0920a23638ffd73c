//! Decides which operands must be copied, and where to, before cuDNN can run a convolution as one
//! call.

use super::batches;
use super::call::Call;
use crate::ops::conv::{Conv, Pass, Window};
use crate::ops::scratch::{Scratch, StandIn};
use crate::tensor::{DType, Geometry, TensorDesc, View};

/// One way to pass a convolution to cuDNN.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    /// cuDNN adds the bias and the residual, and applies the epilogue if that is ReLU.
    fused: bool,
    /// Channel slices of channels-last tensors are used where they are.
    slices: bool,
    /// The call uses the other layout than the input has: channels-last instead of channels-first,
    /// or the reverse.
    transposed: bool,
}

const ATTEMPTS: [Attempt; 5] = {
    const fn attempt(fused: bool, slices: bool, transposed: bool) -> Attempt {
        Attempt { fused, slices, transposed }
    }
    [
        attempt(true, true, false),
        attempt(true, false, false),
        attempt(false, true, false),
        attempt(false, false, false),
        attempt(false, false, true),
    ]
};

impl Attempt {
    /// Returns the strategies that suit `conv`, best first. The last two suit every convolution.
    pub(super) fn all_for(conv: &Conv) -> impl Iterator<Item = Self> {
        // Fused values pass through `f32`, and only forward engines are known to respect gaps.
        let plain_only = conv.pass != Pass::Forward || conv.dtype == DType::F64;
        ATTEMPTS.into_iter().filter(move |attempt| !plain_only || attempt.is_plain())
    }

    pub(super) fn is_plain(self) -> bool {
        !self.fused && !self.slices
    }
}

/// A call, and the stand-ins of the operands that it cannot use where they are.
#[derive(Clone)]
pub(super) struct Staging {
    /// The call for one part of the batch.
    pub(super) call: Call,
    pub(super) x: Option<StandIn>,
    pub(super) y: Option<StandIn>,
    /// The temporary for a filter's gradient.
    pub(super) w: Option<StandIn>,
    pub(super) bias: Option<StandIn>,
    pub(super) residual: Option<StandIn>,
    /// The filter is read, and must first be copied to the call's layout. That copy is not among the
    /// stand-ins, because a task may bring its own.
    pub(super) copies_filter: bool,
    /// Where `x` starts along each spatial axis, if its stand-in has zeros around it.
    pub(super) margins: Option<[usize; 3]>,
    /// A built-in kernel applies the bias, the residual and the epilogue.
    pub(super) own_epilogue: bool,
    /// The number of bytes that the temporaries take.
    pub(super) bytes: usize,
}

impl Staging {
    pub(super) fn new(conv: &Conv, attempt: Attempt) -> Self {
        let channels_last =
            conv.in_task_order()[0].geometry.has_innermost_channels() != attempt.transposed;
        let packed =
            |operand: &TensorDesc| Geometry::packed_as(&operand.geometry.dims, channels_last);
        let is_usable = |operand: &TensorDesc, may_be_slice: bool| {
            let is_slice = || may_be_slice && channels_last && is_slice(&operand.geometry, conv);
            operand.aligned && (operand.geometry.same_order(&packed(operand)) || is_slice())
        };
        let (bias, residual) = match attempt.fused {
            true => (conv.bias.as_ref(), conv.residual.as_ref()),
            false => (None, None),
        };
        let (window, padded) = evened(conv);
        let has_margins = padded.geometry.dims != conv.x.geometry.dims;
        let [x_is_kept, w_is_kept, y_is_kept] =
            conv.pass.conv_order([false, false, conv.accumulate || conv.in_place]);
        let moves_w = w_is_kept || !is_usable(&conv.w, false);
        let writes_w = conv.pass == Pass::BackwardFilter;
        // cuDNN reads the residual by the output's strides, whatever its own are.
        let y_may_be_slice = attempt.slices && residual.is_none();

        let mut scratch = Scratch::default();
        let mut place = |operand: &TensorDesc, moves: bool| {
            moves.then(|| scratch.stand_in(conv.dtype, packed(operand)))
        };
        let x = place(&padded, x_is_kept || has_margins || !is_usable(&conv.x, attempt.slices));
        let y = place(&conv.y, y_is_kept || !is_usable(&conv.y, y_may_be_slice));
        let w = place(&conv.w, moves_w && writes_w);
        let [bias_stand_in, residual_stand_in] =
            [bias, residual].map(|term| term.and_then(|term| place(term, !is_usable(term, false))));

        let seen = |stand_in: &Option<StandIn>, operand: &TensorDesc| {
            let mut part = *stand_in.as_ref().map_or(&operand.geometry, StandIn::geometry);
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
                x: seen(&x, &conv.x),
                w: if moves_w { packed(&conv.w) } else { conv.w.geometry },
                bias: bias.is_some(),
                residual: residual.map(|residual| seen(&residual_stand_in, residual)),
                relu: conv.epilogue.is_relu() && attempt.fused,
                y: seen(&y, &conv.y),
                window,
            },
            x,
            y,
            w,
            bias: bias_stand_in,
            residual: residual_stand_in,
            copies_filter: moves_w && !writes_w,
            margins: has_margins
                .then(|| [0, 1, 2].map(|axis| conv.window.before[axis] - window.before[axis])),
            own_epilogue: has_epilogue && !attempt.fused,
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
            ..Self::new(conv, ATTEMPTS[ATTEMPTS.len() - 1])
        }
    }

    /// Returns where the call writes its product, if that is not the result itself. For a temporary
    /// with margins, this is only the interior.
    pub(super) fn staged_product(&self, conv: &Conv, scratch: usize) -> Option<View> {
        let stand_in = self.staged_output(conv, scratch)?;
        Some(match conv.pass {
            Pass::BackwardData | Pass::Transposed => self.interior(conv, stand_in),
            Pass::Forward | Pass::BackwardFilter => stand_in,
        })
    }

    /// Returns the stand-in that the call writes, if it has one.
    pub(super) fn staged_output(&self, conv: &Conv, scratch: usize) -> Option<View> {
        let [.., stand_in] = conv.pass.task_order([&self.x, &self.w, &self.y]);
        stand_in.as_ref().map(|stand_in| stand_in.at(scratch))
    }

    /// Returns the part of the stand-in of `x` that is not margin.
    pub(super) fn interior(&self, conv: &Conv, stand_in: View) -> View {
        let extents = conv.x.geometry.dims.iter().enumerate().skip(2);
        (extents.zip(self.margins.into_iter().flatten()))
            .fold(stand_in, |view, ((axis, &extent), start)| view.narrow(axis, start, extent))
    }
}

/// Returns a window that pads both sides equally, which is all that most engines support, and `x`
/// enlarged by the zeros that this window lacks.
fn evened(conv: &Conv) -> (Window, TensorDesc) {
    let (mut window, mut dims) =
        (Window { after: conv.window.before, ..conv.window }, conv.x.geometry.dims);
    for (axis, extent) in dims[2..].iter_mut().enumerate() {
        let [taps, places] = [&conv.w, &conv.y].map(|operand| operand.geometry.dims[axis + 2]);
        // The zeros after the input only decide how many outputs there are.
        if conv.has_product() && window.places(axis, *extent, taps) != Some(places) {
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
