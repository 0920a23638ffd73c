//! A model for one set of input shapes, as steps that each become at most one task.
//!
//! Operators write a plan through a [`Builder`], which evaluates on the host what is small and known.
//! The passes then rewrite it, and it is recorded as a graph.
//!
//! # Rules
//!
//! 1. A step's shape and type agree with its inputs'. The builder checks that, and passes keep it.
//! 2. A step comes after its inputs, and the outputs need every step. A pass may break this by
//!    replacing steps and adding others, and [`Plan::tidied`] mends it.
//! 3. A constant step depends on no input of the model. It runs once, before the graph is recorded.

mod builder;
mod emit;
mod function;
mod host;
mod layers;
mod passes;
mod placement;
mod record;
mod value;
mod weights;

use gpulanes::Layout;
use gpulanes::ops::{Lrn, Pooling, RnnSpec};

pub(crate) use self::builder::{Builder, MAX_HOST_FLOATS};
pub(crate) use self::emit::upload;
pub(crate) use self::function::Function;
pub(crate) use self::record::Compiled;
pub(crate) use self::value::{Value, broadcast};
pub(crate) use self::weights::Weights;
use crate::{Array, ElementType};

/// The index of a step.
pub(crate) type Id = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// What `float32` is computed in.
    pub(crate) float: ElementType,
    pub(crate) layout: Option<Layout>,
    pub(crate) single_chain: bool,
}

impl Settings {
    /// What a layer computes in, given operands of this type.
    fn working(&self, element: ElementType) -> ElementType {
        if element == ElementType::F32 { self.float } else { element }
    }

    /// Tensor cores want the channels innermost.
    fn conv_layout(&self, element: ElementType) -> Layout {
        let usual = if element.size() == 2 { Layout::ChannelsLast } else { Layout::RowMajor };
        self.layout.unwrap_or(usual)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// The model's input at this position.
    Input(usize),
    /// With its place among the model's constants, if it is one of those.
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

    /// Its inputs broadcast to its shape.
    Apply(Function),
    /// Several of those. The last term is the result.
    Fused(Vec<Term>),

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
    /// Of the input, the filter, and then any bias and residual.
    Conv(Conv),
    /// Of two matrices or batches of them.
    Product {
        alpha: f64,
    },
    /// Of the input, the weight and the bias.
    Linear,
    /// Of the input, the flat weights, the initial hidden state and any initial cell state.
    Rnn(RnnSpec, Vec<usize>),
    /// The final hidden state (0) or cell state (1) of an [`Op::Rnn`].
    FinalState(usize),
}

#[derive(Clone, Debug)]
pub(crate) enum Term {
    /// The step's input with this index.
    Operand(usize),
    Number(f64),
    /// Of earlier terms.
    Call(Function, Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Product,
    Max,
    ArgMax,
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
    window: Window,
    groups: usize,
    /// `Some` if it is transposed.
    output_padding: Option<Vec<usize>>,
    has_bias: bool,
    has_residual: bool,
    relu: bool,
}

#[derive(Clone, Debug)]
struct Step {
    op: Op,
    inputs: Vec<Id>,
    element: ElementType,
    shape: Vec<usize>,
    is_constant: bool,
    /// The node that it came from.
    origin: Option<usize>,
}

impl Step {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn is_view(&self) -> bool {
        matches!(self.op, Op::Reshape | Op::Permute(_) | Op::Slice { .. })
    }
}

pub(crate) struct Plan {
    steps: Vec<Step>,
    outputs: Vec<Id>,
    settings: Settings,
}

impl Plan {
    /// Adds a step that came from the same node as `like`.
    fn add(
        &mut self,
        like: Id,
        op: Op,
        inputs: &[Id],
        element: ElementType,
        shape: &[usize],
    ) -> Id {
        let is_constant = inputs.iter().all(|&input| self.steps[input].is_constant);
        let origin = self.steps[like].origin;
        let (inputs, shape) = (inputs.into(), shape.into());
        self.steps.push(Step { op, inputs, element, shape, is_constant, origin });
        self.steps.len() - 1
    }

    /// For each step, those that read it, once for each use. Being an output counts as a `None`.
    fn readers(&self) -> Vec<Vec<Option<Id>>> {
        let mut readers = vec![Vec::new(); self.steps.len()];
        for (id, step) in self.steps.iter().enumerate() {
            step.inputs.iter().for_each(|&input| readers[input].push(Some(id)));
        }
        self.outputs.iter().for_each(|&output| readers[output].push(None));
        readers
    }

    /// Drops the steps that no output needs, and puts each after its inputs (rule 2).
    fn tidied(mut self) -> Self {
        let (mut places, mut steps) = (vec![None; self.steps.len()], Vec::new());
        // A step comes up again once its inputs have their places.
        let mut stack = Vec::from_iter(self.outputs.iter().rev().map(|&id| (id, false)));
        while let Some((id, inputs_are_placed)) = stack.pop() {
            let step = &self.steps[id];
            if inputs_are_placed {
                let inputs = step.inputs.iter().flat_map(|&input| places[input]).collect();
                places[id] = Some(steps.len());
                steps.push(Step { inputs, ..step.clone() });
            } else if places[id].is_none() {
                stack.push((id, true));
                stack.extend(step.inputs.iter().rev().map(|&input| (input, false)));
            }
        }
        self.outputs = self.outputs.iter().flat_map(|&output| places[output]).collect();
        Self { steps, ..self }
    }
}
