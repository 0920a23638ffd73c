//! Runs a recurrent layer as one task, by the runtime's RNN op.

use gpulanes::ops::{Cell, RnnSpec};

use super::activation::Activation;
use super::layer::{Kind, Layer, Results};
use crate::error::Result;
use crate::ir::Value;

/// The runtime's cell that has the layer's equations, if one does.
pub(super) fn cell(layer: &Layer<'_>) -> Option<Cell> {
    let all_are =
        |each: &[Activation]| layer.activations.chunks(each.len()).all(|actual| actual == each);
    let has_defaults = all_are(layer.kind.default_activations());
    match layer.kind {
        _ if layer.quantizes_state => None,
        _ if layer.clip < f64::INFINITY || layer.peepholes.is_some() || layer.couples_gates => None,
        Kind::Lstm if has_defaults => Some(Cell::Lstm),
        Kind::Gru if has_defaults && layer.linear_before_reset => Some(Cell::Gru),
        Kind::Gru if has_defaults => Some(Cell::ResetFirstGru),
        Kind::Plain if has_defaults => Some(Cell::Tanh),
        Kind::Plain if all_are(&[Activation::Relu]) => Some(Cell::Relu),
        _ => None,
    }
}

pub(super) fn run<'a>(layer: &Layer<'a>, cell: Cell) -> Result<Results<'a>> {
    let &Layer { steps, batch, hidden, x, .. } = layer;
    let directions = layer.backwards.len();
    let spec = RnnSpec::new(cell, x.shape()[2], hidden).bidirectional(directions == 2);
    // The runtime has no layer that only runs backwards.
    let turned =
        |sequences| if layer.backwards[0] { reversed(layer, sequences) } else { Ok(sequences) };
    let (weights, shape) = ((spec, flat_weights(layer)?), [steps, batch, directions * hidden]);
    let (output, states) = turned(x)?.rnn(weights, &layer.initial, layer.lengths, &shape)?;
    let output = turned(output)?.reshape(&[steps, batch, directions, hidden])?;
    Ok((output.permute(&[0, 2, 1, 3])?, states))
}

/// The weights and biases as one list, in the order of [`RnnWeights`](gpulanes::ops::RnnWeights).
fn flat_weights<'a>(layer: &Layer<'a>) -> Result<Value<'a>> {
    // This lists the index in ONNX's order of each of the runtime's gates.
    let gates: &[usize] = match layer.kind {
        Kind::Plain => &[0],
        Kind::Gru => &[1, 0, 2],
        Kind::Lstm => &[0, 2, 3, 1],
    };
    let reordered = |weights: Value<'a>, sets: usize| {
        let by_gate = weights.reshape(&[sets, gates.len(), weights.len() / sets / gates.len()])?;
        by_gate.pick(1, gates.len(), |gate| gates[gate])?.reshape(&[sets, weights.len() / sets])
    };
    let directions = layer.backwards.len();
    let [input, recurrent] = layer.matrices.map(|matrix| reordered(matrix, directions));
    let matrices = Value::concat(&[input?, recurrent?], 1)?;
    let biases = reordered(layer.biases, 2 * directions)?;
    Value::concat(&[matrices.reshape(&[matrices.len()])?, biases.reshape(&[biases.len()])?], 0)
}

/// Reverses each sequence of `[steps, batch, features]` within its own length.
fn reversed<'a>(layer: &Layer<'a>, sequences: Value<'a>) -> Result<Value<'a>> {
    let Some(lengths) = layer.lengths else { return sequences.reversed(0) };
    let (&Layer { steps, batch, .. }, shape) = (layer, sequences.shape());
    let counting = |len| sequences.builder.indices(len, |index| index);
    let step = counting(steps)?.trailing(1)?;
    let source =
        step.less(lengths).select(lengths - 1.0 - step, step) * batch as f64 + counting(batch)?;
    sequences.reshape(&[steps * batch, shape[2]])?.gather(0, source)
}
