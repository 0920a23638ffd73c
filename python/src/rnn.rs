//! Recurrent networks, with weights under PyTorch's names.

use std::collections::BTreeMap;

use gpulanes::ops::{Cell, RnnSpec};
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid};
use crate::scope::Scope;
use crate::tensor::Tensor;
use crate::{arrays, waiting};

/// The weights of a recurrent network, on a device. `Scope.rnn_weights` makes them.
#[pyclass(frozen, module = "gpulanes")]
pub(crate) struct RnnWeights {
    inner: gpulanes::ops::RnnWeights,
    has_cell_state: bool,
}

/// Works out the network's shape from its parameters, and returns it with their dtype.
fn spec_of(
    cell: Cell,
    parameters: &BTreeMap<String, gpulanes::Tensor>,
) -> PyResult<(RnnSpec, gpulanes::DType)> {
    let Some(([rows, input], first)) = (parameters.get("weight_ih_l0"))
        .and_then(|it| Some((<[usize; 2]>::try_from(it.shape()).ok()?, it)))
    else {
        let names = Vec::from_iter(parameters.keys());
        return Err(invalid(format_args!("no matrix is named weight_ih_l0 among {names:?}")));
    };
    let layers = (0..).take_while(|it| parameters.contains_key(&format!("weight_ih_l{it}")));
    let spec = RnnSpec::new(cell, input, rows / cell.gates())
        .layers(layers.count())
        .bidirectional(parameters.contains_key("weight_ih_l0_reverse"));
    let projection = parameters.get("weight_hr_l0").and_then(|it| it.shape().first().copied());
    Ok((projection.into_iter().fold(spec, RnnSpec::projection), first.dtype()))
}

#[pymethods]
impl Scope {
    /// Puts the weights of a recurrent network on the device. `cell` is `lstm`, `gru`, `tanh` or `relu`.
    /// `parameters` is like the `state_dict()` of PyTorch's module, which gives the sizes, layers and directions.
    fn rnn_weights(&self, cell: &str, parameters: &Bound<'_, PyAny>) -> PyResult<RnnWeights> {
        let (py, scope) = (parameters.py(), &self.inner);
        let cell = match cell {
            "lstm" => Cell::Lstm,
            "gru" => Cell::Gru,
            "tanh" => Cell::Tanh,
            "relu" => Cell::Relu,
            _ => {
                return Err(invalid(format_args!(
                    "the cell {cell:?} is not lstm, gru, tanh or relu"
                )));
            }
        };
        let mut given = BTreeMap::<String, _>::new();
        for (name, value) in arrays::entries(parameters)? {
            given.insert(name.extract()?, self.operand(&value)?);
        }
        let (spec, dtype) = spec_of(cell, &given)?;
        let zeros = scope.full(dtype, [spec.weight_count().or_raise()?], 0.0);
        let weights =
            gpulanes::ops::RnnWeights::new(spec, &waiting::submit(py, zeros.submit_async())?)
                .or_raise()?;
        // A module without biases has none at all.
        let has_biases = given.keys().any(|name| name.starts_with("bias"));
        for (name, part) in weights.named_parts().or_raise()? {
            let needed = part.shape();
            match given.remove(&name) {
                Some(value) if value.shape() == needed => {
                    waiting::submit(py, scope.copy(&value).overwrite(&part).submit_async())?;
                }
                Some(value) => {
                    let found = value.shape();
                    return Err(invalid(format_args!(
                        "{name} is {found:?}, but {needed:?} is needed"
                    )));
                }
                None if name.starts_with("bias") && !has_biases => {}
                None => return Err(invalid(format_args!("{name} is missing; it is {needed:?}"))),
            }
        }
        match given.keys().next() {
            Some(name) => Err(invalid(format_args!("the network has no parameter named {name:?}"))),
            None => Ok(RnnWeights { inner: weights, has_cell_state: cell == Cell::Lstm }),
        }
    }

    /// Runs a recurrent network over `x`, which is `[steps, batch, features]`. It returns the output, the final hidden
    /// state and the final cell state, which is `None` unless the network is an LSTM.
    ///
    /// `hidden` and `cell` are the initial states, `[layers * directions, batch, hidden]`, and zero by default.
    /// `lengths` has the number of steps of each sequence, on the host or as an `int64` tensor.
    #[pyo3(signature = (x, weights, *, hidden = None, cell = None, lengths = None))]
    fn rnn(
        &self,
        x: &Bound<'_, PyAny>,
        weights: &RnnWeights,
        hidden: Option<&Bound<'_, PyAny>>,
        cell: Option<&Bound<'_, PyAny>>,
        lengths: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<(Tensor, Option<Tensor>, Option<Tensor>)> {
        let scope = self.child()?;
        let mut rnn = scope.rnn(&self.operand(x)?, &weights.inner).final_hidden();
        rnn = self.optional(hidden)?.iter().fold(rnn, |rnn, it| rnn.initial_hidden(it));
        rnn = self.optional(cell)?.iter().fold(rnn, |rnn, it| rnn.initial_cell(it));
        if let Some(lengths) = lengths {
            rnn = match self.on_device(lengths)? {
                Some(tensor) => rnn.lengths_tensor(&tensor),
                None => rnn.lengths(lengths.extract::<Vec<usize>>()?),
            };
        }
        rnn = if weights.has_cell_state { rnn.final_cell() } else { rnn };
        let results = waiting::submit(x.py(), rnn.submit_async())?;
        let wrap = |it| Tensor::new(it, &self.root, Some(scope.clone()));
        Ok((wrap(results.output), results.hidden.map(wrap), results.cell.map(wrap)))
    }
}
