//! A recurrent network's shape, and its weights by layer and gate.

use gpulanes_device::ops::rnn::{Cell, Network, Part};

use crate::error::check_at_most;
use crate::{Error, Tensor};

const OP: &str = "rnn weights";
/// cuDNN counts elements in 32 bits.
pub(super) const MOST_ELEMENTS: usize = i32::MAX as usize;

/// The shape of a recurrent network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct RnnSpec(pub(super) Network);

impl RnnSpec {
    /// One layer that runs forwards, from `input` features to `hidden`.
    pub fn new(cell: Cell, input: usize, hidden: usize) -> Self {
        Self(Network { cell, input, hidden, layers: 1, bidirectional: false })
    }

    /// Stacks this many layers.
    pub fn layers(mut self, layers: usize) -> Self {
        self.0.layers = layers;
        self
    }

    /// Whether each layer also runs backwards. The two outputs lie side by side, forward first.
    pub fn bidirectional(mut self, bidirectional: bool) -> Self {
        self.0.bidirectional = bidirectional;
        self
    }

    /// How many weights such a network has, or why there is no such network.
    pub fn weight_count(&self) -> Result<usize, Error> {
        let Network { cell, input, hidden, layers, .. } = self.0;
        for (name, value) in
            [("input size", input), ("hidden size", hidden), ("number of layers", layers)]
        {
            if !(1..=MOST_ELEMENTS).contains(&value) {
                let problem =
                    format_args!("the {name} is {value}, not between 1 and {MOST_ELEMENTS}");
                return Err(Error::setting(OP, problem));
            }
        }
        let [gates, input, hidden, layers, directions] =
            [cell.gates(), input, hidden, layers, self.0.directions()].map(|n| n as u128);
        let columns = input + (layers - 1) * directions * hidden + layers * (hidden + 2);
        let count = directions * gates * hidden * columns;
        check_at_most(OP, "the number of weights", count, MOST_ELEMENTS)?;
        Ok(self.0.weights())
    }
}

/// Which way a layer runs through its sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the first step on.
    Forward,
    /// From each sequence's last step back.
    Backward,
}

/// The weights of a recurrent network: one flat tensor that is used as it is, and views of it.
///
/// To set or read a weight, write or read its view. The flat order is the input and the recurrent
/// matrix of each layer and direction in turn, then the input and the recurrent bias of each.
#[derive(Clone, Debug)]
pub struct RnnWeights {
    spec: RnnSpec,
    flat: Tensor,
}

impl RnnWeights {
    /// Treats `flat`, which is `[spec.weight_count()]`, as the weights of such a network.
    pub fn new(spec: RnnSpec, flat: &Tensor) -> Result<Self, Error> {
        flat.expect(OP, "the flat tensor", flat.dtype(), &[spec.weight_count()?])?;
        let flat = flat.clone();
        Ok(Self { spec, flat })
    }

    /// The network's shape.
    pub fn spec(&self) -> RnnSpec {
        self.spec
    }

    /// All weights.
    pub fn flat(&self) -> &Tensor {
        &self.flat
    }

    /// A view of one part of all gates, stacked as PyTorch has them: `[gates × hidden, columns]` for
    /// a matrix and `[gates × hidden]` for a bias.
    pub fn part(&self, layer: usize, direction: Direction, part: Part) -> Result<Tensor, Error> {
        let network = &self.spec.0;
        if layer >= network.layers || direction as usize >= network.directions() {
            let problem = format_args!("{network:?} has no layer {layer} that runs {direction:?}");
            return Err(Error::setting(OP, problem));
        }
        let pass = layer * network.directions() + direction as usize;
        let (range, columns) = (network.range(pass, part), network.columns(pass, part));
        let flat = self.flat.narrow(0, range.start, range.len())?;
        match part {
            Part::InputMatrix | Part::RecurrentMatrix => {
                flat.reshape([range.len() / columns, columns])
            }
            _ => Ok(flat),
        }
    }

    /// A view of one part of one gate. [`Cell`] gives the order of the gates.
    pub fn gate(
        &self,
        layer: usize,
        direction: Direction,
        part: Part,
        gate: usize,
    ) -> Result<Tensor, Error> {
        let Network { cell, hidden, .. } = self.spec.0;
        if gate >= cell.gates() {
            let problem = format_args!("{cell:?} has {} gate(s), and no gate {gate}", cell.gates());
            return Err(Error::setting(OP, problem));
        }
        self.part(layer, direction, part)?.narrow(0, gate * hidden, hidden)
    }
}
