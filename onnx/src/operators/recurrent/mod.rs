//! LSTM, GRU and RNN. The runtime's own op runs those whose equations it has, and the others are
//! unrolled.

mod activation;
mod layer;
mod native;
mod unrolled;

use self::layer::{Kind, Layer};
use super::call::Call;
use super::operator::{Operator, many};
use crate::error::Result;
use crate::ir::Value;

pub(super) const OPERATORS: &[Operator] = &[
    many("GRU", |c| run(c, Kind::Gru)).host(&[4]),
    many("LSTM", |c| run(c, Kind::Lstm)).host(&[4]),
    many("RNN", |c| run(c, Kind::Plain)).host(&[4]),
];

fn run<'a>(call: &Call<'a>, kind: Kind) -> Result<Vec<Value<'a>>> {
    let (batch_first, layer) = (call.flag("layout")?, Layer::of(call, kind)?);
    let (output, mut states) = match native::cell(&layer) {
        Some(cell) => native::run(&layer, cell)?,
        None => unrolled::run(&layer)?,
    };
    // The standard does not define the final state of an empty sequence. ONNX Runtime makes it zero.
    if layer.lengths.contains(&0) {
        let has_run = layer.runs_at(0)?;
        states.iter_mut().for_each(|state| *state = has_run.select(*state, 0.0));
    }
    let mut outputs = vec![if batch_first { output.permute(&[2, 0, 1, 3])? } else { output }];
    for state in states {
        outputs.push(if batch_first { state.permute(&[1, 0, 2])? } else { state });
    }
    Ok(outputs)
}
