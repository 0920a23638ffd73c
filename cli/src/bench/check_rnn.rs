//! The reference for recurrent networks.
//!
//! Lower layers are computed in full. In the last, sampled units are followed through every step,
//! each step starting from the hidden state that the device reported for the step before. So a long
//! sequence of a wide network is checked to its end at a small part of its cost.

use gpulanes::ops::Cell;

use super::check::{PRODUCTS_PER_ROW, choose};
use super::data::RandomTensor;
use super::workload::{CellName, Rnn};

/// The features at each time step of one sequence.
type Sequence = Vec<Vec<f64>>;

/// Expected values by their row-major offset in `output`.
pub fn expect(rnn: &Rnn, inputs: &[RandomTensor], output: &[f32]) -> Vec<(usize, f64)> {
    let (hidden, directions) = (rnn.hidden, rnn.directions());
    let mut expected = Vec::new();
    for sequence in choose(rnn.batch, 2) {
        let features =
            |step| (0..rnn.input()).map(|i| inputs[0].get(&[step, sequence, i])).collect();
        let mut input: Sequence = (0..rnn.steps).map(features).collect();
        for layer in 0..rnn.layers - 1 {
            input = run_layer(rnn, &inputs[1], layer, &input);
        }
        let count = (PRODUCTS_PER_ROW / (rnn.steps.max(1) * 4 * (rnn.input() + hidden))).max(3);
        for direction in 0..directions {
            let start = |step| ((step * rnn.batch + sequence) * directions + direction) * hidden;
            let new_unit = |index| Unit::new(rnn, &inputs[1], rnn.layers - 1, direction, index);
            let mut units: Vec<_> = choose(hidden, count).into_iter().map(new_unit).collect();
            let mut state = vec![0.0; hidden];
            for step in steps(rnn, direction) {
                let advance = |unit: &mut Unit| {
                    (start(step) + unit.index, unit.advance(&input[step], &state))
                };
                expected.extend(units.iter_mut().map(advance));
                state = output[start(step)..][..hidden].iter().map(|&value| value.into()).collect();
            }
        }
    }
    expected
}

fn steps(rnn: &Rnn, direction: usize) -> impl Iterator<Item = usize> {
    (0..rnn.steps).map(move |turn| if direction == 0 { turn } else { rnn.steps - 1 - turn })
}

fn run_layer(rnn: &Rnn, weights: &RandomTensor, layer: usize, input: &Sequence) -> Sequence {
    let mut output = vec![Vec::new(); rnn.steps];
    for direction in 0..rnn.directions() {
        let new_unit = |index| Unit::new(rnn, weights, layer, direction, index);
        let mut units: Vec<_> = (0..rnn.hidden).map(new_unit).collect();
        let mut state = vec![0.0; rnn.hidden];
        for step in steps(rnn, direction) {
            state = units.iter_mut().map(|unit| unit.advance(&input[step], &state)).collect();
            output[step].extend(&state);
        }
    }
    output
}

/// One row of a matrix, and its bias.
struct Affine(Vec<f64>, f64);

impl Affine {
    fn apply(&self, values: &[f64]) -> f64 {
        self.1 + self.0.iter().zip(values).map(|(weight, value)| weight * value).sum::<f64>()
    }
}

/// One feature of the hidden state.
struct Unit {
    kind: CellName,
    index: usize,
    /// Each gate's weights for the input and for the state.
    gates: Vec<[Affine; 2]>,
    cell: f64,
}

impl Unit {
    /// Finds the unit's weights in the flat order that `RnnWeights` documents.
    fn new(
        rnn: &Rnn,
        weights: &RandomTensor,
        layer: usize,
        direction: usize,
        index: usize,
    ) -> Self {
        let (hidden, directions) = (rnn.hidden, rnn.directions());
        let (rows, pass) = (Cell::from(rnn.cell).gates() * hidden, layer * directions + direction);
        let width = |pass| if pass < directions { rnn.input() } else { directions * hidden };
        let before = |pass| (0..pass).map(|pass| rows * (width(pass) + hidden)).sum::<usize>();
        let biases = before(rnn.layers * directions) + pass * 2 * rows;
        let gate = |row: usize| {
            [(0, width(pass), 0), (rows * width(pass), hidden, rows)].map(
                |(matrix, columns, bias)| {
                    let start = before(pass) + matrix + row * columns;
                    let row_weights =
                        (start..start + columns).map(|at| weights.get(&[at])).collect();
                    Affine(row_weights, weights.get(&[biases + bias + row]))
                },
            )
        };
        Self {
            kind: rnn.cell,
            index,
            gates: (index..rows).step_by(hidden).map(gate).collect(),
            cell: 0.0,
        }
    }

    fn advance(&mut self, input: &[f64], state: &[f64]) -> f64 {
        let halves =
            |gate: usize| (self.gates[gate][0].apply(input), self.gates[gate][1].apply(state));
        let sum = |gate| {
            let (of_input, of_state) = halves(gate);
            of_input + of_state
        };
        let sigmoid = |gate| 0.5 + 0.5 * (0.5 * sum(gate)).tanh();
        match self.kind {
            CellName::Tanh => sum(0).tanh(),
            CellName::Relu => sum(0).max(0.0),
            CellName::Gru => {
                let (of_input, of_state) = halves(2);
                let candidate = (of_input + sigmoid(0) * of_state).tanh();
                candidate + sigmoid(1) * (state[self.index] - candidate)
            }
            CellName::Lstm => {
                let (cell, exposed) =
                    (sigmoid(1) * self.cell + sigmoid(0) * sum(2).tanh(), sigmoid(3));
                self.cell = cell;
                exposed * cell.tanh()
            }
        }
    }
}
