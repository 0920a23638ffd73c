//! The shape of a recurrent network, and where each of its weights lies.

use std::ops::Range;

/// What one step of a recurrent network computes. The equations are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cell {
    /// Long short-term memory. Its gates are input, forget, cell and output, in that order.
    Lstm,
    /// Gated recurrent unit. Its gates are reset, update and new, in that order. The reset gate
    /// applies after the recurrent matrix and its bias.
    Gru,
    /// One gate, followed by tanh.
    Tanh,
    /// One gate, followed by ReLU.
    Relu,
}

impl Cell {
    /// How many gates it has.
    pub const fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::Tanh | Self::Relu => 1,
        }
    }
}

/// One of the four parameters that each gate has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// `[hidden, the layer's input]`: PyTorch's `weight_ih`.
    InputMatrix,
    /// `[hidden, hidden]`: PyTorch's `weight_hh`.
    RecurrentMatrix,
    /// `[hidden]`: PyTorch's `bias_ih`.
    InputBias,
    /// `[hidden]`: PyTorch's `bias_hh`.
    RecurrentBias,
}

/// A stack of layers. One direction of one layer is a *pass*, numbered `layer × directions +
/// direction`.
///
/// The weights lie as cuDNN wants them, so they are never repacked: the input and recurrent matrices
/// of each pass in turn, and then the two biases of each pass in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network {
    /// The cell of every layer.
    pub cell: Cell,
    /// The features of the first layer's input.
    pub input: usize,
    /// The features of each state.
    pub hidden: usize,
    /// How many layers there are.
    pub layers: usize,
    /// Each layer also runs backwards.
    pub bidirectional: bool,
}

impl Network {
    /// One or two.
    pub fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    /// The number of weights.
    pub fn weights(&self) -> usize {
        self.matrices_before(self.passes()) + self.passes() * 2 * self.rows()
    }

    /// The columns of a part. A bias has one.
    pub fn columns(&self, pass: usize, part: Part) -> usize {
        match part {
            Part::InputMatrix if pass < self.directions() => self.input,
            Part::InputMatrix => self.directions() * self.hidden,
            Part::RecurrentMatrix => self.hidden,
            Part::InputBias | Part::RecurrentBias => 1,
        }
    }

    /// Where a part of all of a pass's gates lies, gate after gate.
    pub fn range(&self, pass: usize, part: Part) -> Range<usize> {
        let start = match part {
            Part::InputMatrix => self.matrices_before(pass),
            Part::RecurrentMatrix => self.range(pass, Part::InputMatrix).end,
            Part::InputBias => self.matrices_before(self.passes()) + pass * 2 * self.rows(),
            Part::RecurrentBias => self.range(pass, Part::InputBias).end,
        };
        start..start + self.rows() * self.columns(pass, part)
    }

    pub(super) fn passes(&self) -> usize {
        self.layers * self.directions()
    }

    /// The rows of each part, over all gates.
    pub(super) fn rows(&self) -> usize {
        self.cell.gates() * self.hidden
    }

    fn matrices_before(&self, pass: usize) -> usize {
        let first_layer = pass.min(self.directions());
        let inputs =
            first_layer * self.input + (pass - first_layer) * self.directions() * self.hidden;
        self.rows() * (inputs + pass * self.hidden)
    }
}
