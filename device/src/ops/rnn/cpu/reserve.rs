//! The layout of the reserve space on the CPU. It holds what the forward pass saves for the
//! backward pass, layer by layer.

use crate::ops::rnn::{Cell, Rnn};

/// The activations that one pass saves. Each matrix has a row for each position.
pub(super) struct Activations<'a, T> {
    /// The gates' values. The backward pass replaces them with the gradients of their sums.
    pub(super) gates: &'a mut [T],
    /// The hidden state before the step.
    pub(super) previous: &'a mut [T],
    /// An LSTM's cell state before the step. For a GRU, the recurrent half of the new gate's sum,
    /// which the backward pass replaces with its gradient.
    pub(super) carried: &'a mut [T],
    /// The input of the projection, if there is one.
    pub(super) unprojected: &'a mut [T],
    /// The gradient of the projection's output, if there is a projection.
    pub(super) projected: &'a mut [T],
}

/// The values that one layer saves.
pub(super) struct Layer<'a, T> {
    /// The layer's input after dropout, with zeros for padding.
    pub(super) input: &'a mut [T],
    /// The factors that dropout multiplied the input by. This is empty without dropout.
    pub(super) mask: &'a mut [T],
    /// The activations of each direction, with the number of its pass.
    pub(super) activations: Vec<(usize, Activations<'a, T>)>,
}

impl<'a, T> Layer<'a, T> {
    /// Splits the first [`len`] elements of `numbers` into the layer's matrices.
    pub(super) fn over(rnn: &Rnn, layer: usize, mut numbers: &'a mut [T]) -> Self {
        let mut take = |width: usize| {
            numbers.split_off_mut(..width * rnn.positions()).expect("the reserve holds the layer")
        };
        let [input, mask] = layer_widths(rnn, layer).map(&mut take);
        let directions = rnn.network.directions();
        let activations = (layer * directions..(layer + 1) * directions).map(|pass| {
            let [gates, previous, carried, unprojected, projected] =
                activation_widths(rnn).map(&mut take);
            (pass, Activations { gates, previous, carried, unprojected, projected })
        });
        Self { input, mask, activations: activations.collect() }
    }
}

fn layer_widths(rnn: &Rnn, layer: usize) -> [usize; 2] {
    let input = rnn.network.layer(layer).input;
    [input, if layer > 0 && rnn.dropout().is_some() { input } else { 0 }]
}

fn activation_widths(Rnn { network, .. }: &Rnn) -> [usize; 5] {
    let carried = if matches!(network.cell, Cell::Lstm | Cell::Gru) { network.hidden } else { 0 };
    let [unprojected, projected] = network.projection.map_or([0; 2], |to| [network.hidden, to]);
    [network.rows(), network.state_size(), carried, unprojected, projected]
}

/// Returns the number of elements that a layer saves.
pub(super) fn len(rnn: &Rnn, layer: usize) -> usize {
    let activations = rnn.network.directions() * activation_widths(rnn).iter().sum::<usize>();
    rnn.positions() * (layer_widths(rnn, layer).iter().sum::<usize>() + activations)
}

/// Returns the number of elements that the layers before this one save.
pub(super) fn start(rnn: &Rnn, layer: usize) -> usize {
    layer.checked_sub(1).map_or(0, |later| len(rnn, 0) + later * len(rnn, 1))
}
