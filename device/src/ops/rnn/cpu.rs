//! Recurrent networks on the host, one pass at a time.

use super::{Cell, Part, Rnn, Role};
use crate::cpu::Host;
use crate::cpu::matmul::{Matrix, matmul};
use crate::ops::elementwise::add;

pub(super) fn run(rnn: &Rnn, host: &mut Host<'_>) {
    let network = rnn.network;
    let state_len = rnn.batch * network.hidden;
    if state_len == 0 {
        return;
    }
    let load = |role| rnn.position(role).map(|index| host.load_all(index));
    let [mut hidden, mut cell] = Role::STATES.map(|(initial, _)| match load(initial) {
        Some(state) => state.into_owned(),
        None => vec![0.0; network.passes() * state_len],
    });
    let (mut sequence, weights) = (host.load_all(0).into_owned(), host.load_all(1));
    let mut states = hidden.chunks_mut(state_len).zip(cell.chunks_mut(state_len)).enumerate();
    for _ in 0..network.layers {
        let mut output = vec![0.0; rnn.steps * state_len * network.directions()];
        for (index, (hidden, cell)) in states.by_ref().take(network.directions()) {
            let weights = &weights;
            Pass { rnn, weights, index }.run(&sequence, hidden, cell, &mut output);
        }
        sequence = output;
    }
    if let Some(earlier) = load(Role::Output).filter(|_| rnn.accumulate) {
        add(&mut sequence, &earlier);
    }
    for (role, values) in
        [(Role::Output, sequence), (Role::FinalHidden, hidden), (Role::FinalCell, cell)]
    {
        if let Some(index) = rnn.position(role) {
            host.write(index, 0, &values);
        }
    }
}

struct Pass<'a> {
    rnn: &'a Rnn,
    weights: &'a [f32],
    index: usize,
}

impl Pass<'_> {
    fn run(&self, input: &[f32], hidden: &mut [f32], cell: &mut [f32], output: &mut [f32]) {
        let Rnn { network, steps, batch, .. } = *self.rnn;
        let (width, rows) = (network.hidden, network.rows());
        let direction = self.index % network.directions();
        let from_input = self.project(input, steps * batch, Part::InputMatrix, Part::InputBias);
        for turn in 0..steps {
            let step = if direction == 0 { turn } else { steps - 1 - turn };
            let from_state =
                self.project(hidden, batch, Part::RecurrentMatrix, Part::RecurrentBias);
            for sequence in (0..batch).filter(|&sequence| step < self.rnn.length(sequence)) {
                let position = step * batch + sequence;
                let hidden = &mut hidden[sequence * width..][..width];
                advance(
                    network.cell,
                    &from_input[position * rows..][..rows],
                    &from_state[sequence * rows..][..rows],
                    hidden,
                    &mut cell[sequence * width..][..width],
                );
                let start = (position * network.directions() + direction) * width;
                output[start..start + width].copy_from_slice(hidden);
            }
        }
    }

    /// Each of `count` vectors times a matrix, plus a bias.
    fn project(&self, vectors: &[f32], count: usize, matrix: Part, bias: Part) -> Vec<f32> {
        let network = &self.rnn.network;
        let part = |part| &self.weights[network.range(self.index, part)];
        let (rows, columns) = (network.rows(), network.columns(self.index, matrix));
        let mut sums = part(bias).repeat(count);
        let matrix = Matrix::new(part(matrix), rows, columns).transposed();
        matmul(1.0, Matrix::new(vectors, count, columns), matrix, 1.0, &mut sums, rows);
        sums
    }
}

/// One step of one sequence, given both halves of every gate's sum.
fn advance(
    kind: Cell,
    from_input: &[f32],
    from_state: &[f32],
    hidden: &mut [f32],
    cell: &mut [f32],
) {
    let width = hidden.len();
    let sigmoid = |value: f32| 1.0 / (1.0 + (-value).exp());
    for (unit, (hidden, cell)) in hidden.iter_mut().zip(cell).enumerate() {
        let halves =
            |gate: usize| (from_input[gate * width + unit], from_state[gate * width + unit]);
        let sum = |gate| halves(gate).0 + halves(gate).1;
        *hidden = match kind {
            Cell::Lstm => {
                *cell = sigmoid(sum(1)) * *cell + sigmoid(sum(0)) * sum(2).tanh();
                sigmoid(sum(3)) * cell.tanh()
            }
            Cell::Gru => {
                let (reset, update) = (sigmoid(sum(0)), sigmoid(sum(1)));
                let new = (halves(2).0 + reset * halves(2).1).tanh();
                (1.0 - update) * new + update * *hidden
            }
            Cell::Tanh => sum(0).tanh(),
            Cell::Relu if sum(0) < 0.0 => 0.0,
            Cell::Relu => sum(0),
        };
    }
}
