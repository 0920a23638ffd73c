//! Infers what each input holds from what the model does with it.
//!
//! An input that layers read is an activation, like an image. Any other may be a mask, a length or a
//! time, of any size. So may a signal whose energy a front end measures, as a spectrogram does: audio
//! can be in the range of `int16`, and its weak frequencies are below the rounding of its strong ones.

use super::estimate::{Estimate, Form, Stage};
use super::ranges::{data_inputs, is_layer};
use crate::ir::{Function, Op, Program, Step};

/// What the analysis says of each step.
pub(super) struct Roles {
    pub(super) is_activation: Vec<bool>,
    pub(super) is_front_end: Vec<bool>,
}

/// Where a value goes while its size still matters, which ends at a sigmoid, for example.
#[derive(Clone, Copy, Default)]
struct Uses {
    layer: bool,
    /// It reaches a layer after a normalisation, which accepts any size.
    normalised_layer: bool,
    /// It is combined with a layer's result, as the start of a residual stream is.
    residual: bool,
    output: bool,
    logarithm: bool,
    /// Its energy is measured, with only linear steps between.
    energy: bool,
}

impl Uses {
    fn add(&mut self, other: Self) {
        self.layer |= other.layer;
        self.normalised_layer |= other.normalised_layer;
        self.residual |= other.residual;
        self.output |= other.output;
        self.logarithm |= other.logarithm;
        self.energy |= other.energy;
    }
}

pub(super) fn classify(program: &Program, estimates: &[Estimate]) -> Roles {
    let mut uses = vec![Uses::default(); program.steps.len()];
    program.outputs.iter().for_each(|&output| uses[output].output = true);
    for (id, step) in program.steps.iter().enumerate().rev() {
        uses[id].energy &= matches!(estimates[id].stage, Stage::BeforeLayers | Stage::Linear);
        let passed = uses_of_operands(step, &estimates[id], uses[id]);
        let operands = match step.op {
            Op::Apply(Function::Divide | Function::Power) => &step.inputs[..1],
            _ => data_inputs(step),
        };
        let is_reciprocal = matches!(step.op, Op::Apply(Function::Power))
            && estimates[step.inputs[1]].bounds[0] < 0.0;
        if !is_reciprocal {
            operands.iter().for_each(|&operand| uses[operand].add(passed));
        }
    }
    let is_activation =
        |it: &Uses| !it.energy && (it.layer || (it.normalised_layer && it.residual));
    Roles {
        is_activation: uses.iter().map(is_activation).collect(),
        is_front_end: uses.iter().map(|it| it.energy).collect(),
    }
}

fn uses_of_operands(step: &Step, estimate: &Estimate, uses: Uses) -> Uses {
    use Function::{Abs, Atan, Cos, Equal, Erf, Exp, ExpMinusOne, Less, Log, Sin, Tanh};
    let (none, is_after_layer) = (Uses::default(), estimate.stage >= Stage::Linear);
    match step.op {
        _ if estimate.form == Form::Normalisation => {
            let normalised_layer = uses.layer || uses.normalised_layer;
            Uses { normalised_layer, ..none }
        }
        _ if estimate.form == Form::Square => {
            Uses { energy: uses.layer || uses.output || uses.logarithm, ..uses }
        }
        ref op if is_layer(op) => Uses { layer: true, ..uses },
        Op::Softmax { .. } => none,
        Op::Apply(Atan | Cos | Equal | Erf | Exp | ExpMinusOne | Less | Sin | Tanh) => none,
        Op::Apply(Log) => Uses { logarithm: true, energy: true, ..none },
        // Some exporters write a leaky ReLU with an absolute value, which alone measures nothing.
        Op::Apply(Abs) => Uses { energy: uses.logarithm, ..uses },
        Op::Apply(_) | Op::Concat(_) => Uses { residual: uses.residual || is_after_layer, ..uses },
        _ => uses,
    }
}
