//! One operation of a program.

use gpulanes::ops::{Combine, Lrn, Pooling, RnnSpec, RoiPooling};

use super::function::{Formula, Function};
use crate::array::Array;
use crate::element::ElementType;

/// The index of a step.
pub(crate) type Id = usize;

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// The model's input at this position.
    Input(usize),
    /// An array on the host, with its number in the model's file if it came from there.
    Known(Array, Option<usize>),
    /// An argument of [`Op::Apply`], which takes the type of the others.
    Number(f64),

    Reshape,
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
        step: usize,
    },

    /// An element-wise function. The inputs broadcast to the step's shape.
    Apply(Function),
    /// Several element-wise functions in one task.
    Fused(Formula),

    Concat(usize),
    Gather(usize),
    Pad(Vec<[usize; 2]>, f64),
    Reduce(Reduction, Vec<usize>),
    Softmax {
        axis: usize,
        log: bool,
    },
    Pool(Pooling),
    Lrn(Lrn),
    /// The inputs are the image, the filter, and then any bias and residual.
    Conv(Conv),
    /// The inputs are two matrices, or batches of matrices.
    Product {
        alpha: f64,
    },
    /// The inputs are the rows, the weight as `[out, in]`, and any bias.
    Linear {
        has_bias: bool,
    },
    /// The result has a mean square of one, and no scale or bias.
    Norm(Norm),
    /// The inputs are the queries, the keys, the values and any additive mask.
    Attention(Attention),
    /// Weighted sums of gathered elements along one or two axes. The first input is followed by the
    /// indices and the weights for each axis, both as `[taps, len]`.
    Resample(Vec<usize>),
    /// The inputs are the sequences, the flat weights, the initial hidden state, any initial cell state,
    /// and any lengths.
    Rnn {
        spec: RnnSpec,
        has_lengths: bool,
    },
    /// The final hidden state (0) or cell state (1) of an [`Op::Rnn`].
    FinalState(usize),
    CumSum(usize),
    /// The indices of the greatest or the least elements along an axis, in their order.
    TopK {
        axis: usize,
        is_descending: bool,
    },
    /// The inputs are the data, the indices along the axis, and the updates.
    Scatter(usize, Combine),
    /// The inputs are the boxes and the scores. The result has the indices of the kept boxes, followed by -1.
    Suppress {
        max_overlap: f64,
        min_score: f64,
    },
    /// The inputs are the images, the regions, and the image of each region.
    RoiAlign(RoiPooling),
    /// Standard normal numbers, or else uniform ones below one. The input is a seed and a counter.
    Random {
        is_normal: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    /// Only a pass makes this, after the types are settled. Its input may be narrower than it is.
    SumOfSquares,
    Mean,
    Product,
    Max,
    ArgMax,
}

#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub(crate) axes: Vec<usize>,
    /// Whether the mean is subtracted first, as in a layer norm but not in an RMS norm.
    pub(crate) is_centred: bool,
    pub(crate) epsilon: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// What the products of queries and keys are multiplied by, before the mask is added.
    pub(crate) scale: f64,
    /// Whether each query sees only the keys up to its own position.
    pub(crate) is_causal: bool,
}

/// How a filter or a pool moves, by spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub(crate) stride: Vec<usize>,
    pub(crate) dilation: Vec<usize>,
    pub(crate) before: Vec<usize>,
    pub(crate) after: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub(crate) window: Window,
    pub(crate) groups: usize,
    /// Only a transposed convolution has this.
    pub(crate) output_padding: Option<Vec<usize>>,
    pub(crate) has_bias: bool,
    pub(crate) has_residual: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) op: Op,
    pub(crate) inputs: Vec<Id>,
    pub(crate) element: ElementType,
    pub(crate) shape: Vec<usize>,
    pub(crate) is_constant: bool,
    /// What a layer does to its first input as it loads it.
    pub(crate) prologue: Option<Formula>,
    /// What a layer does to its result before it stores it. The tensors that an epilogue or a prologue
    /// reads come last among the inputs.
    pub(crate) epilogue: Option<Formula>,
    /// The indices of the nodes whose work the step does. Errors name the first.
    pub(crate) nodes: Vec<usize>,
}

impl Conv {
    /// The index of the residual among the step's inputs, if the step has one.
    pub(crate) fn residual(&self) -> Option<usize> {
        self.has_residual.then_some(2 + usize::from(self.has_bias))
    }
}

impl Step {
    /// A step that is not constant, has no prologue or epilogue, and belongs to no node.
    pub(super) fn new(op: Op, inputs: Vec<Id>, element: ElementType, shape: &[usize]) -> Self {
        let (shape, nodes, prologue, epilogue) = (shape.into(), Vec::new(), None, None);
        Self { op, inputs, element, shape, is_constant: false, prologue, epilogue, nodes }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The step's elements, if the host has them.
    pub(crate) fn known(&self) -> Option<Array> {
        match &self.op {
            Op::Known(array, _) => Some(array.clone()),
            Op::Number(number) => Some(Array::of_numbers(ElementType::F64, [*number], &[])),
            _ => None,
        }
    }

    /// Whether the step is arithmetic that the runtime does exactly in integers. `steps` has its inputs.
    pub(crate) fn is_on_integers(&self, steps: &[Self]) -> bool {
        let is_integer = |&input: &Id| match steps[input].op {
            Op::Number(it) => it.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&it),
            _ => !steps[input].element.is_float(),
        };
        !matches!(self.op, Op::Apply(function) if !function.takes_integers())
            && !self.element.is_float()
            && self.inputs.iter().all(is_integer)
    }

    pub(crate) fn is_view(&self) -> bool {
        matches!(self.op, Op::Reshape | Op::Permute(_) | Op::Slice { .. })
    }
}
