//! Estimates every step of a program, from the first to the last.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use gpulanes::ops::{Cell, Combine, RnnSpec};

use super::arithmetic::{self, either, times};
use super::estimate::{ACTIVATION_SIZE, Estimate, Form, Role, Stage, UNBOUNDED};
use crate::ir::{Function, Id, Op, Program, Reduction, Step};

/// Weights that scale their input by this much are taken to keep it an activation. Following their
/// actual gains would let small errors of the estimate multiply over a deep network.
const USUAL_GAINS: RangeInclusive<f64> = 1.0 / 256.0..=64.0;
/// How many steps are followed backwards to recognise a branch's argument or a transposed factor.
const MAX_LOOK_BACK: usize = 4;

pub(super) fn is_layer(op: &Op) -> bool {
    matches!(
        op,
        Op::Conv(_) | Op::Product { .. } | Op::Linear { .. } | Op::Attention(_) | Op::Rnn { .. }
    )
}

/// The inputs whose elements a step computes with, which excludes indices, conditions, and tables and
/// masks that may have any type.
pub(super) fn data_inputs(step: &Step) -> &[Id] {
    match step.op {
        Op::Gather(_) | Op::Resample(_) | Op::RoiAlign(_) => &step.inputs[..1],
        Op::Random { .. } => &[],
        Op::Attention(_) => &step.inputs[..3],
        Op::Rnn { has_lengths: true, .. } => &step.inputs[..step.inputs.len() - 1],
        Op::Apply(Function::Select) => &step.inputs[1..],
        _ => &step.inputs,
    }
}

/// The estimate of each step whose elements the host has.
pub(super) fn of_known_steps(program: &Program) -> Vec<Option<Estimate>> {
    let of_step = |(id, step): (Id, &Step)| Some(Estimate::of_array(&step.known()?, id));
    program.steps.iter().enumerate().map(of_step).collect()
}

/// `is_activation` says of an input's step whether it may be assumed to fit 16 bits.
pub(super) fn estimate(
    program: &Program,
    known: &[Option<Estimate>],
    is_activation: impl Fn(Id) -> bool,
) -> Vec<Estimate> {
    let mut ranges = Ranges { steps: &program.steps, all: Vec::new(), slices: HashMap::new() };
    for (id, step) in program.steps.iter().enumerate() {
        let input = Estimate::activation(id, Stage::BeforeLayers);
        let estimate = known[id].unwrap_or_else(|| match step.op {
            Op::Input(_) if is_activation(id) => input,
            Op::Input(_) => Estimate { size: f32::MAX.into(), ..input },
            _ => ranges.of_computed_step(id),
        });
        let is_float = step.element.is_float();
        ranges.all.push(if is_float { estimate } else { estimate.as_integer(step.element) });
    }
    ranges.all
}

struct Ranges<'a> {
    steps: &'a [Step],
    all: Vec<Estimate>,
    /// The source of each part of a source. The halves of a gated unit are unrelated activations.
    slices: HashMap<(Id, [usize; 3]), Id>,
}

impl Ranges<'_> {
    fn of_computed_step(&mut self, id: Id) -> Estimate {
        let step = &self.steps[id];
        let operands = Vec::from_iter(step.inputs.iter().map(|&input| self.all[input]));
        let stage = operands.iter().map(|it| it.stage).fold(Stage::Constant, Stage::max);
        let x = Estimate { form: Form::Other, stage, ..operands[0] };
        let nonlinear = if stage == Stage::Linear { Stage::Deep } else { stage };
        match step.op {
            Op::Input(_) | Op::Known(..) | Op::Number(_) | Op::Fused(_) => {
                unreachable!("{:?} has no operands, or is made by a later pass", step.op)
            }
            Op::Reshape | Op::Permute(_) | Op::Lrn(_) => x,
            Op::Slice { axis, start, step } => {
                let source = *self.slices.entry((x.source, [axis, start, step])).or_insert(id);
                Estimate { source, ..x }
            }
            Op::Gather(_) => Estimate { source: id, ..x },
            Op::Apply(Function::Select) => {
                let [yes, no] = [true, false].map(|holds| self.branch(step, holds));
                arithmetic::apply(Function::Select, &[operands[0], yes, no], id)
            }
            Op::Apply(function) => arithmetic::apply(function, &operands, id),
            Op::Concat(_) => Estimate { stage, ..operands.into_iter().fold(x, either) },
            Op::Pad(_, value) => {
                let size = if value.is_finite() { value.abs() } else { 0.0 };
                x.or(x.with([value; 2], size, 0.0).whole(value.fract() == 0.0))
            }
            Op::Reduce(reduction, _) => {
                let count = self.steps[step.inputs[0]].len() / step.len().max(1);
                Estimate { role: Role::Statistic, ..reduced(x, reduction, count as f64) }
            }
            // An average may include the zeros of its padding.
            Op::Pool(_) => Estimate { role: Role::Statistic, ..x.or(x.with([0.0; 2], 0.0, 0.0)) },
            Op::Softmax { log: false, .. } => {
                Estimate::activation(id, nonlinear).with([0.0, 1.0], 1.0, 0.0)
            }
            Op::Softmax { .. } => {
                let bounds = [f64::NEG_INFINITY, 0.0];
                let size = x.size.max(ACTIVATION_SIZE);
                Estimate::activation(id, nonlinear).with(bounds, size, x.degree.max(1.0))
            }
            Op::Resample(_) if operands.iter().skip(1).all(Estimate::is_non_negative) => {
                x.whole(false)
            }
            // Cubic weights overshoot, but by less than this.
            Op::Resample(_) => x.with([-4.0 * x.bound(), 4.0 * x.bound()], x.size, x.degree),
            Op::Norm(_) => {
                let result = Estimate::activation(id, nonlinear);
                let result =
                    if x.is_constant() { result.with(UNBOUNDED, 1.0, 0.0) } else { result };
                Estimate { form: Form::Normalisation, ..result }
            }
            // Each result is an average of values.
            Op::Attention(_) => {
                let Estimate { bounds, size, degree, .. } = operands[2];
                Estimate::activation(id, Stage::Deep).with(bounds, size, degree)
            }
            Op::Conv(_) | Op::Product { .. } | Op::Linear { .. } => self.of_layer(id, &operands),
            Op::Rnn { spec, .. } => {
                let stage = if x.is_constant() { Stage::Constant } else { Stage::Deep };
                let result = Estimate::activation(id, stage);
                let is_large = operands.iter().any(Estimate::may_overflow);
                match is_large && self.has_relu_cell(step, spec) {
                    true => result.unlimited(UNBOUNDED),
                    false => result,
                }
            }
            Op::FinalState(_) => x,
            Op::CumSum(axis) => x.or(reduced(x, Reduction::Sum, step.shape[axis] as f64)),
            Op::TopK { axis, .. } => {
                reduced(x, Reduction::ArgMax, self.steps[step.inputs[0]].shape[axis] as f64)
            }
            Op::Suppress { .. } => {
                x.with([-1.0, self.steps[step.inputs[1]].len() as f64], f64::INFINITY, 0.0)
            }
            Op::Scatter(axis, combine) => {
                let both = Estimate { stage, ..either(x, operands[2]) };
                match combine {
                    Combine::Add => {
                        let count = self.steps[step.inputs[2]].shape[axis] + 1;
                        both.or(reduced(both, Reduction::Sum, count as f64))
                    }
                    Combine::Multiply => both.unlimited(UNBOUNDED),
                    _ => both,
                }
            }
            // Samples outside the image are zero.
            Op::RoiAlign(_) => {
                Estimate { source: id, ..x.or(x.with([0.0; 2], 0.0, 0.0)).whole(false) }
            }
            Op::Random { is_normal } => {
                let bounds = if is_normal { [-6.0, 6.0] } else { [0.0, 1.0] };
                Estimate::activation(id, Stage::BeforeLayers).with(bounds, bounds[1], 0.0)
            }
        }
    }

    /// One branch of a selection. In `x < 0 ? exp(x) - 1 : x`, the condition bounds the exponential.
    fn branch(&self, select: &Step, holds: bool) -> Estimate {
        let (test, branch) = (&self.steps[select.inputs[0]], select.inputs[2 - usize::from(holds)]);
        let (Op::Apply(Function::Less), &[a, b]) = (&test.op, &test.inputs[..]) else {
            return self.all[branch];
        };
        let (lesser, greater) = if holds { (a, b) } else { (b, a) };
        let limited = if self.all[lesser].is_constant() { greater } else { lesser };
        let x @ Estimate { size, degree, .. } = self.all[limited];
        let [low, high] = [self.all[lesser].bounds[0], self.all[greater].bounds[1]];
        let bounds = [low.max(x.bounds[0]), high.min(x.bounds[1])];
        if x.is_constant() || bounds[0] > bounds[1] {
            return self.all[branch];
        }
        let bounded = x.with(bounds, size, degree).whole(x.is_whole);
        self.assuming(branch, (limited, bounded), MAX_LOOK_BACK)
    }

    /// Estimates the step `id` again, given a better estimate of a step at most `depth` before it.
    fn assuming(&self, id: Id, given: (Id, Estimate), depth: usize) -> Estimate {
        let step = &self.steps[id];
        match step.op {
            _ if id == given.0 => given.1,
            Op::Apply(function) if depth > 0 && id > given.0 && step.element.is_float() => {
                let again = |&input: &Id| self.assuming(input, given, depth - 1);
                arithmetic::apply(function, &Vec::from_iter(step.inputs.iter().map(again)), id)
            }
            _ => self.all[id],
        }
    }

    /// A convolution or a matrix product.
    fn of_layer(&self, id: Id, operands: &[Estimate]) -> Estimate {
        let step = &self.steps[id];
        let [a, b] = [operands[0], operands[1]];
        let [x, weight] = if a.is_constant() && !b.is_constant() { [b, a] } else { [a, b] };
        let terms = match step.op {
            Op::Conv(_) => self.steps[step.inputs[1]].len() / step.shape[1].max(1),
            _ => self.steps[step.inputs[0]].shape.last().copied().unwrap_or(1),
        } as f64;
        let is_usual = |it: Estimate| !it.may_overflow() && !it.may_underflow(1.0);
        let is_gram = !x.is_constant() && a.source == b.source && self.has_transposed_factor(step);

        // Terms of mixed signs mostly cancel, but those of one sign add up. A softmax only averages.
        let gain = times(weight.size, (weight.density * terms.sqrt()).max(weight.mean * terms));
        let averages =
            |it: Estimate| matches!(self.steps[it.source].op, Op::Softmax { log: false, .. });
        let is_one_sided = |it: Estimate| it.bounds[0] >= -1.0;
        let adds_up = [a, b].into_iter().any(is_one_sided) && ![a, b].into_iter().any(averages);
        let (size, degree, stage) = match weight.is_constant() {
            true if x.is_constant() => (times(x.size, gain), 0.0, Stage::Constant),
            true => {
                let keeps_size = is_usual(x) && USUAL_GAINS.contains(&gain);
                let size = if keeps_size { ACTIVATION_SIZE } else { times(x.size, gain) };
                (size, x.degree.max(1.0), x.stage.max(Stage::Linear))
            }
            false if adds_up => {
                let product = arithmetic::product(a, b, id);
                (times(product.size, terms), product.degree.max(1.0), Stage::Deep)
            }
            false if is_usual(a) && is_usual(b) && !is_gram => (ACTIVATION_SIZE, 1.0, Stage::Deep),
            false => {
                let product = arithmetic::product(a, b, id);
                (product.size, product.degree.max(1.0), Stage::Deep)
            }
        };
        let low = if a.is_non_negative() && b.is_non_negative() { 0.0 } else { f64::NEG_INFINITY };
        let result = Estimate::activation(id, stage);
        let result = match a.is_whole && b.is_whole {
            true => {
                let size = size.max(times(a.size, b.size) * terms);
                result.with([low, f64::INFINITY], size, degree).whole(true)
            }
            false => result.with([low, f64::INFINITY], size, degree),
        };
        let result = match step.op {
            Op::Product { alpha } if alpha != 1.0 => {
                arithmetic::product(result, Estimate::of_number(alpha, id), id)
            }
            Op::Linear { has_bias: true } => arithmetic::sum(result, operands[2]),
            _ => result,
        };
        Estimate { source: id, stage, ..result }
    }

    /// The product of a matrix and its own transpose holds sums of squares.
    fn has_transposed_factor(&self, product: &Step) -> bool {
        // The transpose of a single row or column is only a reshape.
        let [a, b] = [0, 1].map(|index| &self.steps[product.inputs[index]]);
        (a.len() == b.len() && a.shape != b.shape)
            || product.inputs.iter().any(|&factor| {
                let viewed = |step: &&Step| step.is_view().then(|| &self.steps[step.inputs[0]]);
                let views = std::iter::successors(Some(&self.steps[factor]), viewed);
                views.take(MAX_LOOK_BACK).any(|step| matches!(step.op, Op::Permute(_)))
            })
    }

    /// All other cells saturate, whatever their input.
    fn has_relu_cell(&self, step: &Step, spec: RnnSpec) -> bool {
        let [x, state] = [0, 2].map(|index| &self.steps[step.inputs[index]].shape);
        spec == RnnSpec::new(Cell::Relu, x[2], state[2]).bidirectional(state[0] == 2)
    }
}

fn reduced(x: Estimate, reduction: Reduction, count: f64) -> Estimate {
    match reduction {
        Reduction::Max => x,
        Reduction::Mean => x.with(x.bounds, x.size, x.degree),
        Reduction::Sum => {
            let bounds = x.bounds.map(|bound| times(bound, count));
            x.with(bounds, times(x.size, count), x.degree).whole(x.is_whole)
        }
        Reduction::Product => x.unlimited(UNBOUNDED),
        Reduction::SumOfSquares => unreachable!("a later pass makes it"),
        Reduction::ArgMax => x.with([0.0, count], count, 0.0),
    }
}
