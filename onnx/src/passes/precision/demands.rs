//! Finds the steps that must be in `f32`, because of their own estimates or of what reads them.

use gpulanes::ops::Combine;

use super::estimate::{ACTIVATION_SIZE, Estimate, Form, Role, Stage};
use super::ranges::{data_inputs, is_layer};
use crate::element::ElementType;
use crate::ir::{Function, Id, Op, Program, Reduction, Step};

/// Above this size, neighbouring values of `f16` are two or more apart.
const COARSE_SIZE: f64 = 2048.0;
/// Above this size, rounding a score to `f16` can change its weight in a softmax by several percent.
pub(super) const MAX_SCORE_SIZE: f64 = 128.0;
/// The mean probability of a softmax over more elements than this is subnormal in `f16`.
const MAX_SOFTMAX_LEN: usize = 1 << 14;
/// An angle above this size has been scaled up, and its sine shows the rounding.
const MAX_ROUNDED_ANGLE: f64 = 4.0 * ACTIVATION_SIZE;
/// Adding a constant that is this many times larger takes four bits from a value.
const MAX_OFFSET_RATIO: f64 = 16.0;

/// What a step's readers ask of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    None,
    /// Its smallest elements must not underflow, as under a logarithm or in a divisor.
    SmallValues,
    /// Its rounding would be magnified, as under `floor` or in a difference of near-equal sums.
    AllDigits,
}

/// For each step, why it needs `f32`.
#[derive(Clone, Copy)]
pub(super) struct Need {
    /// Its elements do not fit 16 bits, so every layer that reads them needs `f32` too.
    pub(super) for_range: bool,
    /// It is pinned, or its rounding would harm some of its readers. The others may round it.
    pub(super) for_precision: bool,
}

impl Need {
    pub(super) fn is_any(self) -> bool {
        self.for_range || self.for_precision
    }
}

pub(super) fn needs_f32(
    program: &Program,
    estimates: &[Estimate],
    is_front_end: &[bool],
) -> Vec<Need> {
    let Program { steps, settings, .. } = program;
    let max_count = if settings.float == ElementType::BF16 { 256.0 } else { COARSE_SIZE };
    let (headroom, mut demands) = (headroom(program, estimates), vec![Demand::None; steps.len()]);
    let (mut is_summed, mut needs) = (vec![false; steps.len()], Vec::new());
    let is_large_score = large_scores(program, estimates);
    for (id, step) in steps.iter().enumerate().rev() {
        let estimate = &estimates[id];
        let demand = accepted(step, estimate, demands[id]);
        let passed = passed_on(step, estimate, demand);
        for (index, &input) in step.inputs.iter().enumerate() {
            demands[input] = demands[input].max(passed).max(raised(step, index, steps, estimates));
        }
        if let Op::Reduce(Reduction::Sum, _) = step.op {
            is_summed[step.inputs[0]] = true;
        }
        let is_count = estimate.is_whole && !estimate.is_constant() && estimate.size > max_count;
        needs.push(Need {
            for_range: estimate.may_overflow() || estimate.may_underflow(headroom[id]) || is_count,
            for_precision: (demand > Demand::None && !is_selection(step))
                || is_front_end[id]
                || is_large_score[id]
                || (is_summed[id] && multiplies_activations(step, estimates))
                || is_fragile(step, estimate, estimates)
                || step.nodes.iter().any(|&node| settings.is_pinned[node]),
        });
    }
    needs.reverse();
    needs
}

/// For each step, whether it is arithmetic that brings a large offset, such as a mask, to a softmax.
fn large_scores(program: &Program, estimates: &[Estimate]) -> Vec<bool> {
    let mut is_large_score = vec![false; program.steps.len()];
    for (id, step) in program.steps.iter().enumerate().rev() {
        let scores = match step.op {
            Op::Softmax { .. } => &step.inputs[..],
            Op::Attention(_) => &step.inputs[3..],
            _ if is_large_score[id] => data_inputs(step),
            _ => &[],
        };
        for &input in scores.iter().filter(|&&it| estimates[it].size > MAX_SCORE_SIZE) {
            let step = &program.steps[input];
            is_large_score[input] = step.is_view() || matches!(step.op, Op::Apply(_));
        }
    }
    is_large_score
}

/// The factors of a dot product may be alike, as in a cosine similarity, and its terms are then squares.
fn multiplies_activations(step: &Step, estimates: &[Estimate]) -> bool {
    let is_activation = |it: Estimate| it.degree > 0.0 && it.stage >= Stage::Linear;
    matches!(step.op, Op::Apply(Function::Multiply))
        && step.inputs.iter().all(|&factor| is_activation(estimates[factor]))
}

/// A maximum is one of its operand's elements, so it adds no rounding of its own.
fn is_selection(step: &Step) -> bool {
    matches!(step.op, Op::Reduce(Reduction::Max, _))
}

/// The part of its readers' demand that applies to a step. A signed activation is near zero only by
/// cancellation, so its rounding is no worse for a logarithm than that of the layers before it. Without
/// that exception, every norm would widen the whole residual stream.
fn accepted(step: &Step, estimate: &Estimate, demand: Demand) -> Demand {
    let is_plain = estimate.is_proportional()
        && !estimate.has_probabilities()
        && match step.op {
            Op::Reduce(..) | Op::Pool(_) => true,
            _ => !estimate.is_non_negative() && estimate.role == Role::Elements,
        };
    if demand == Demand::SmallValues && is_plain { Demand::None } else { demand }
}

/// What a step that meets `demand` must ask of its own operands.
fn passed_on(step: &Step, estimate: &Estimate, demand: Demand) -> Demand {
    use Function::{Cos, Exp, ExpMinusOne, Log};
    let sums = is_layer(&step.op) || matches!(step.op, Op::Reduce(..) | Op::Pool(_));
    match (&step.op, demand) {
        _ if !step.element.is_float() => Demand::None,
        (Op::Softmax { .. } | Op::Rnn { .. }, _) => Demand::None,
        (Op::Apply(Cos | Exp | ExpMinusOne | Log), Demand::SmallValues) => Demand::None,
        (_, Demand::SmallValues)
            if estimate.form != Form::Other && !estimate.has_probabilities() =>
        {
            Demand::None
        }
        // The demand ends at the last sum, or a rounded output would widen the whole network.
        (_, Demand::AllDigits) if sums && estimate.stage == Stage::Deep => Demand::SmallValues,
        (Op::Reduce(..) | Op::Pool(_), Demand::AllDigits) if estimate.stage == Stage::Linear => {
            Demand::SmallValues
        }
        _ => demand,
    }
}

/// What a step asks of its input with this index, whatever reads the step.
fn raised(step: &Step, index: usize, steps: &[Step], estimates: &[Estimate]) -> Demand {
    let operand = &estimates[step.inputs[index]];
    let function = match step.op {
        Op::Apply(function) => function,
        // Probabilities that round to zero or to one can no longer be ranked.
        Op::Suppress { .. } => return Demand::AllDigits,
        Op::RoiAlign(_) if index == 1 => return Demand::AllDigits,
        Op::Reduce(Reduction::ArgMax, _) | Op::TopK { .. } if operand.has_probabilities() => {
            return Demand::SmallValues;
        }
        _ => return Demand::None,
    };
    let other = &estimates[step.inputs[step.inputs.len() - 1 - index]];
    let is_product =
        matches!(steps[operand.source].op, Op::Product { .. }) && operand.stage == Stage::Deep;
    match function {
        _ if step.element.is_integer() => Demand::AllDigits,
        _ if scaled_up(step, estimates) == Some(index) => Demand::AllDigits,
        Function::Equal if other.is_constant() && other.size > 0.0 && !other.is_whole => {
            Demand::AllDigits
        }
        // A value is compared with itself only to find NaN.
        Function::Less | Function::Equal
            if operand.has_probabilities() && step.inputs[0] != step.inputs[1] =>
        {
            Demand::SmallValues
        }
        // A dot product that is divided by lengths, as in a cosine similarity, may have any size.
        Function::Divide
            if index == 0
                && is_product
                && other.role == Role::Statistic
                && other.source != operand.source =>
        {
            Demand::AllDigits
        }
        Function::Floor | Function::Round | Function::Remainder => Demand::AllDigits,
        Function::Sin | Function::Cos
            if operand.size > MAX_ROUNDED_ANGLE || operand.stage != Stage::Deep =>
        {
            Demand::AllDigits
        }
        Function::Add | Function::Subtract if cancels(step, steps, estimates) => Demand::AllDigits,
        Function::Log | Function::Sqrt => Demand::SmallValues,
        Function::Divide if index == 1 => Demand::SmallValues,
        Function::Power if estimates[step.inputs[1]].bounds[0] < 1.0 => Demand::SmallValues,
        _ => Demand::None,
    }
}

/// The index of the operand that a step multiplies by a large constant. The model then expects that
/// operand to be tiny, or needs many of its digits.
fn scaled_up(step: &Step, estimates: &[Estimate]) -> Option<usize> {
    let is_scaled_up = |&index: &usize| {
        let [x, factor] = [index, 1 - index].map(|it| estimates[step.inputs[it]]);
        let is_large = match step.op {
            Op::Apply(Function::Divide) => index == 0 && factor.least * COARSE_SIZE < 1.0,
            _ => factor.size > COARSE_SIZE,
        };
        is_large && factor.is_constant() && x.stage >= Stage::Linear && !x.is_whole
    };
    let scales = matches!(step.op, Op::Apply(Function::Multiply | Function::Divide));
    (0..2).filter(|_| scales).find(is_scaled_up)
}

/// Whether a sum or a difference is one of near-equal sums, as are a variance from two moments and a
/// distance from two norms and a product.
fn cancels(step: &Step, steps: &[Step], estimates: &[Estimate]) -> bool {
    let [a, b] = [0, 1].map(|index| estimates[step.inputs[index]]);
    let is_square = |it: Estimate| it.is_superlinear() && it.degree.is_finite();
    let is_sum = |it: Estimate| it.role == Role::Statistic;
    let is_norm_and_product = |norm: Estimate, other: Estimate| {
        is_square(norm) && is_sum(norm) && !other.is_superlinear()
    };
    let are_alike = steps[step.inputs[0]].len() == steps[step.inputs[1]].len()
        && ((is_sum(a) && is_sum(b)) || (is_square(a) && is_square(b)));
    let is_negative = |&it: &Id| estimates[it].is_constant() && estimates[it].bounds[1] < 0.0;
    let is_negated = |&&it: &&Id| match steps[it].op {
        Op::Apply(Function::Multiply) => steps[it].inputs.iter().any(is_negative),
        ref op => matches!(op, Op::Apply(Function::Negate)),
    };
    let signs_differ = step.inputs.iter().filter(is_negated).count() == 1;
    let subtracts = matches!(step.op, Op::Apply(Function::Subtract)) != signs_differ;
    !a.is_constant()
        && !b.is_constant()
        && ((subtracts && are_alike) || is_norm_and_product(a, b) || is_norm_and_product(b, a))
}

/// Whether a step loses too much in 16 bits, although its expected size fits.
fn is_fragile(step: &Step, estimate: &Estimate, estimates: &[Estimate]) -> bool {
    let operand = |index: usize| &estimates[step.inputs[index]];
    let is_offset = |offset: &Estimate, x: &Estimate| {
        let limit = MAX_OFFSET_RATIO * x.size.max(ACTIVATION_SIZE);
        offset.is_constant() && offset.size * offset.density > limit
    };
    match step.op {
        _ if matches!(estimate.role, Role::InverseStatistic(_)) => true,
        // A long sum overflows if its terms are only a little larger than expected.
        Op::Reduce(Reduction::Sum, _) | Op::Scatter(_, Combine::Add) => estimate.size > COARSE_SIZE,
        // Running sums are mostly positions or phases, whose differences matter.
        Op::CumSum(_) => true,
        Op::Product { .. } if step.inputs.iter().all(|&it| !estimates[it].is_constant()) => {
            estimate.size > COARSE_SIZE
        }
        _ if scaled_up(step, estimates).is_some() => true,
        Op::Softmax { axis, log: false } => step.shape[axis] > MAX_SOFTMAX_LEN,
        Op::Apply(Function::Floor | Function::Round) => true,
        Op::Apply(Function::Add | Function::Subtract) => {
            is_offset(operand(0), operand(1)) || is_offset(operand(1), operand(0))
        }
        _ => false,
    }
}

/// For each step, by how much its errors are diluted before anything depends on them. A branch that is
/// scaled by 1e-6 and then added to a residual stream may underflow without harm.
fn headroom(program: &Program, estimates: &[Estimate]) -> Vec<f64> {
    use Function::{Add, Identity, Max, Min, Multiply, Negate, Relu, Select, Subtract};
    let mut headroom = vec![f64::INFINITY; program.steps.len()];
    program.outputs.iter().for_each(|&output| headroom[output] = 1.0);
    for (id, step) in program.steps.iter().enumerate().rev() {
        for (index, &input) in step.inputs.iter().enumerate() {
            let diluted = headroom[id] * (estimates[id].size / estimates[input].size).max(1.0);
            let here = match step.op {
                Op::Apply(Add | Subtract) => diluted,
                Op::Linear { .. } if index == 2 => diluted,
                // A constant among activations, such as a class token, is read as one of them.
                Op::Concat(_) if estimates[input].is_constant() => diluted,
                Op::Apply(Identity | Max | Min | Multiply | Negate | Relu | Select) => headroom[id],
                Op::Conv(_) | Op::Product { .. } | Op::Linear { .. } | Op::Concat(_) => {
                    headroom[id]
                }
                Op::Attention(_) | Op::Resample(_) => headroom[id],
                Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::Gather(_) => headroom[id],
                // A softmax depends on the differences of its inputs, and not on their ratios.
                Op::Softmax { .. } => f64::INFINITY,
                _ => 1.0,
            };
            headroom[input] = headroom[input].min(here);
        }
    }
    headroom
}
