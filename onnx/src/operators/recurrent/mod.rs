//! LSTM, GRU and RNN. The runtime's own op runs those whose equations it has, and the others are
//! unrolled.

mod activation;
mod layer;
mod native;
mod unrolled;

use self::layer::{Kind, Layer};
use super::call::Call;
use super::operator::{Operator, many};
use super::quantization::Scales;
use crate::error::Result;
use crate::ir::{Reduction, Value};

pub(super) const OPERATORS: &[Operator] = &[
    many("GRU", |c| run(c, Layer::of(c, Kind::Gru)?)),
    many("LSTM", |c| run(c, Layer::of(c, Kind::Lstm)?)),
    many("RNN", |c| run(c, Layer::of(c, Kind::Plain)?)),
    many("com.microsoft.DynamicQuantizeLSTM", quantized_lstm),
];

/// Rounding the state takes about ten tasks a step. With more steps than this, over all directions, the state keeps
/// its precision and the layer is one task.
const MAX_QUANTIZED_STEPS: usize = 1024;

/// The weights are integers, and transposed. The input and each hidden state are quantised by their own range.
fn quantized_lstm<'a>(call: &Call<'a>) -> Result<Vec<Value<'a>>> {
    let mut inputs = Vec::from_iter((0..8).map(|index| call.optional(index)));
    for (index, scales) in [(1, 8), (2, 10)] {
        let scales = Scales::at(call, scales)?
            .arranged(|it| it.with_axis(it.rank().min(1))?.trailing(usize::from(it.rank() == 1)))?;
        inputs[index] = Some(scales.dequantize(call.input(index)?).permute(&[0, 2, 1])?);
    }
    let mut layer = Layer::of(&call.with_inputs(inputs), Kind::Lstm)?;
    // The steps after the longest sequence do not count towards the input's range.
    let mut counted = layer.x;
    if let Some(lengths) = layer.lengths {
        counted =
            counted.positions(0)?.less(lengths.reduce(Reduction::Max, &[0])?).select(counted, 0.0);
    }
    layer.x = Scales::fitted(counted)?.rounded(layer.x)?;
    layer.quantizes_state = layer.steps * layer.backwards.len() <= MAX_QUANTIZED_STEPS;
    run(call, layer)
}

fn run<'a>(call: &Call<'a>, layer: Layer<'a>) -> Result<Vec<Value<'a>>> {
    let batch_first = call.flag("layout")?;
    let (output, mut states) = match native::cell(&layer) {
        Some(cell) => native::run(&layer, cell)?,
        None => unrolled::run(&layer)?,
    };
    // The standard does not define the final state of an empty sequence. ONNX Runtime makes it zero.
    let may_be_empty = |it: &Value<'_>| it.known().is_none_or(|all| all.numbers().contains(&0.0));
    if layer.steps == 0 {
        for state in &mut states {
            *state = call.builder.full(state.element(), &state.shape(), 0.0)?;
        }
    } else if let Some(lengths) = layer.lengths.filter(may_be_empty) {
        let is_empty = lengths.trailing(1)?.equals(0.0);
        states.iter_mut().for_each(|state| *state = is_empty.select(0.0, *state));
    }
    let mut outputs = vec![if batch_first { output.permute(&[2, 0, 1, 3])? } else { output }];
    for state in states {
        outputs.push(if batch_first { state.permute(&[1, 0, 2])? } else { state });
    }
    Ok(outputs)
}
