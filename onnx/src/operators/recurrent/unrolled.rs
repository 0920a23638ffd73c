//! Unrolls a recurrent layer into matrix products and arithmetic for each time step. This handles every
//! form that ONNX allows.

use super::activation::Activation;
use super::layer::{Kind, Layer, Results};
use crate::error::{Result, require};
use crate::ir::Value;
use crate::operators::quantization::Scales;

/// The limit on the steps of all directions together. A step takes up to four tasks, and a graph has
/// room for 16,384.
const MAX_STEPS: usize = 8192;

pub(super) fn run<'a>(layer: &Layer<'a>) -> Result<Results<'a>> {
    let &Layer { steps, batch, hidden, .. } = layer;
    let directions = layer.backwards.len();
    require!(
        steps * directions <= MAX_STEPS,
        "its settings require unrolling, which allows {MAX_STEPS} steps over all directions, but it \
         has {steps} steps in each of {directions}"
    );
    if steps == 0 {
        let output =
            layer.x.builder.full(layer.x.element(), &[0, directions, batch, hidden], 0.0)?;
        return Ok((output, layer.initial.clone()));
    }
    let (mut outputs, mut finals) =
        (vec![None; steps * directions], vec![Vec::new(); layer.initial.len()]);
    let ragged = layer.lengths.map(|lengths| Ragged::of(lengths, layer)).transpose()?;
    for (index, &backwards) in layer.backwards.iter().enumerate() {
        let direction = Direction::of(layer, index)?;
        let mut states =
            layer.initial.iter().map(|&it| for_direction(it, index)).collect::<Result<Vec<_>>>()?;
        if let Some(Ragged { padding, .. }) = ragged {
            states.iter_mut().for_each(|state| *state = *state + padding);
        }
        for step in (0..steps).map(|step| if backwards { steps - 1 - step } else { step }) {
            let mut next = direction.step(step, &states)?;
            let mut output = next[0];
            if let Some(Ragged { lengths, padding, .. }) = ragged.filter(|it| step >= it.shortest) {
                let runs = lengths.greater(step as f64);
                output = runs.select(output, padding);
                next.iter_mut().zip(&states).for_each(|(new, &old)| *new = runs.select(*new, old));
            }
            (outputs[step * directions + index], states) = (Some(output), next);
            layer.x.builder.check()?;
        }
        finals.iter_mut().zip(states).for_each(|(all, state)| all.push(state));
    }
    let stacked = |parts: &[Value<'a>], shape: &[usize]| Value::concat(parts, 0)?.reshape(shape);
    let finals = finals.iter().map(|parts| stacked(parts, &[directions, batch, hidden]));
    let outputs = Vec::from_iter(outputs.into_iter().flatten());
    Ok((stacked(&outputs, &[steps, directions, batch, hidden])?, finals.collect::<Result<_>>()?))
}

/// Sequences of unequal lengths.
#[derive(Clone, Copy)]
struct Ragged<'a> {
    /// The lengths, as `[batch, 1]`.
    lengths: Value<'a>,
    /// Each sequence's output past its end. As in the runtime's op, that is zero, unless the length is
    /// invalid and all results of the sequence are NaN.
    padding: Value<'a>,
    /// Every sequence is known to have this many steps.
    shortest: usize,
}

impl<'a> Ragged<'a> {
    fn of(lengths: Value<'a>, layer: &Layer<'a>) -> Result<Self> {
        let lengths = lengths.trailing(1)?;
        let is_valid = lengths.max(0.0).min(layer.steps as f64).equals(lengths);
        let zero = lengths.builder.full(layer.x.element(), &[], 0.0)?;
        let shortest = lengths.known().and_then(|all| all.numbers().into_iter().reduce(f64::min));
        Ok(Self {
            lengths,
            padding: is_valid.select(zero, f64::NAN),
            shortest: shortest.unwrap_or(0.0) as usize,
        })
    }
}

/// One direction's part of an operand.
fn for_direction(operand: Value<'_>, direction: usize) -> Result<Value<'_>> {
    operand.narrow(0, direction, 1)?.reshape(&operand.shape()[1..])
}

struct Direction<'l, 'a> {
    layer: &'l Layer<'a>,
    /// The input's contribution to every gate at every step, as `[steps × batch, gates × hidden]`.
    from_input: Value<'a>,
    /// The transposed recurrent weights, as `[hidden, gates × hidden]`.
    recurrent: Value<'a>,
    recurrent_bias: Value<'a>,
    peepholes: Option<Value<'a>>,
    activations: &'l [Activation],
}

impl<'l, 'a> Direction<'l, 'a> {
    fn of(layer: &'l Layer<'a>, index: usize) -> Result<Self> {
        let (rows, biases) =
            (layer.kind.gates() * layer.hidden, for_direction(layer.biases, index)?);
        let all_steps = layer.x.reshape(&[layer.steps * layer.batch, layer.x.shape()[2]])?;
        let from_input = all_steps
            .linear(for_direction(layer.matrices[0], index)?, biases.narrow(0, 0, rows)?)?;
        let each = layer.kind.default_activations().len();
        Ok(Self {
            layer,
            from_input,
            recurrent: for_direction(layer.matrices[1], index)?
                .typed(from_input.element())
                .permute(&[1, 0])?,
            recurrent_bias: biases.narrow(0, rows, rows)?,
            peepholes: layer.peepholes.map(|all| for_direction(all, index)).transpose()?,
            activations: &layer.activations[index * each..][..each],
        })
    }

    /// The states after one step.
    fn step(&self, step: usize, states: &[Value<'a>]) -> Result<Vec<Value<'a>>> {
        let (layer, hidden) = (self.layer, states[0]);
        let from_input = self.from_input.narrow(0, step * layer.batch, layer.batch)?;
        let is_reset_first = layer.kind == Kind::Gru && !layer.linear_before_reset;
        let direct_gates = if is_reset_first { 2 } else { layer.kind.gates() };
        let factor =
            if layer.quantizes_state { Scales::fitted(hidden)?.rounded(hidden)? } else { hidden };
        let from_state =
            factor.product(self.recurrent.narrow(1, 0, direct_gates * layer.hidden)?, 1.0)?;
        let recurrent = |gate| -> Result<_> {
            Ok(self.gate(from_state, gate)? + self.gate(self.recurrent_bias, gate)?)
        };
        let sum = |gate| -> Result<_> { Ok(self.gate(from_input, gate)? + recurrent(gate)?) };
        Ok(match layer.kind {
            Kind::Plain => vec![self.activated(0, sum(0)?)],
            Kind::Gru => {
                let (update, reset) = (self.activated(0, sum(0)?), self.activated(0, sum(1)?));
                let from_hidden = match is_reset_first {
                    true => {
                        (reset * hidden).product(self.gate(self.recurrent, 2)?, 1.0)?
                            + self.gate(self.recurrent_bias, 2)?
                    }
                    false => reset * recurrent(2)?,
                };
                let candidate = self.activated(1, self.gate(from_input, 2)? + from_hidden);
                vec![(1.0 - update) * candidate + update * hidden]
            }
            Kind::Lstm => {
                // The gates are input, output, forget and cell.
                let with_peephole = |gate, cell: Value<'a>| -> Result<_> {
                    Ok(self.activated(
                        0,
                        match self.peepholes {
                            Some(peepholes) => sum(gate)? + cell * self.gate(peepholes, gate)?,
                            None => sum(gate)?,
                        },
                    ))
                };
                let input = with_peephole(0, states[1])?;
                let forget =
                    if layer.couples_gates { 1.0 - input } else { with_peephole(2, states[1])? };
                let cell = forget * states[1] + input * self.activated(1, sum(3)?);
                vec![with_peephole(1, cell)? * self.activations[2].of(cell), cell]
            }
        })
    }

    /// One gate's part of the last axis.
    fn gate(&self, all: Value<'a>, gate: usize) -> Result<Value<'a>> {
        all.narrow(all.rank() - 1, gate * self.layer.hidden, self.layer.hidden)
    }

    fn activated(&self, activation: usize, x: Value<'a>) -> Value<'a> {
        let clip = self.layer.clip;
        self.activations[activation].of(if clip < f64::INFINITY {
            x.max(-clip).min(clip)
        } else {
            x
        })
    }
}
