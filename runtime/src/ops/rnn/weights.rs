//! A recurrent network's shape, and its weights by layer and gate.

use gpulanes_device::ops::rnn::{Cell, FloatBits, Network, Part};

use crate::error::{check_at_most, check_float};
use crate::{Error, Tensor};

pub(super) const OP: &str = "rnn weights";
/// cuDNN counts elements in 32 bits.
pub(super) const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The shape of a recurrent network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct RnnSpec(pub(super) Network);

impl RnnSpec {
    /// One layer that runs forwards, from `input` features to `hidden`.
    pub fn new(cell: Cell, input: usize, hidden: usize) -> Self {
        Self(Network {
            cell,
            input,
            hidden,
            layers: 1,
            bidirectional: false,
            projection: None,
            clip: None,
        })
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

    /// Makes an LSTM project its hidden state, and so its output, to fewer features. The cell state
    /// keeps its size. This is PyTorch's `proj_size`.
    pub fn projection(mut self, features: usize) -> Self {
        self.0.projection = Some(features);
        self
    }

    /// Clips an LSTM's cell state to these bounds wherever a step reads it, the initial one included.
    /// The final cell state is returned unclipped, as cuDNN does; a run that starts from it clips it.
    /// The bounds are `f32` because cuDNN rounds them to that even in an `f64` network.
    pub fn clip_cell(mut self, min: f32, max: f32) -> Self {
        self.0.clip = Some([min, max].map(|bound| FloatBits::new(bound.into())));
        self
    }

    /// How many weights the network has. It fails if the spec is invalid.
    pub fn weight_count(&self) -> Result<usize, Error> {
        let Network { cell, input, hidden, layers, .. } = self.0;
        for (name, value) in
            [("input size", input), ("hidden size", hidden), ("number of layers", layers)]
        {
            if !(1..=MAX_ELEMENTS).contains(&value) {
                let problem =
                    format_args!("the {name} is {value}, not between 1 and {MAX_ELEMENTS}");
                return Err(Error::setting(OP, problem));
            }
        }
        self.check_lstm_settings()?;
        let (state_size, projection) = (self.0.state_size(), self.0.projection.unwrap_or(0));
        let [gates, input, hidden, layers, directions, state_size, projection] =
            [cell.gates(), input, hidden, layers, self.0.directions(), state_size, projection]
                .map(|n| n as u128);
        let columns = input + (layers - 1) * directions * state_size + layers * (state_size + 2);
        let count = directions * hidden * (gates * columns + layers * projection);
        check_at_most(OP, "the number of weights", count, MAX_ELEMENTS)?;
        Ok(self.0.weights())
    }

    fn check_lstm_settings(&self) -> Result<(), Error> {
        let Network { cell, hidden, projection, clip, .. } = self.0;
        let problem = match (projection, clip.map(|bounds| bounds.map(|bound| bound.get() as f32)))
        {
            (Some(_), _) if cell != Cell::Lstm => format!("{cell:?} has no projection"),
            (_, Some(_)) if cell != Cell::Lstm => format!("{cell:?} has no cell state to clip"),
            (Some(features), _) if !(1..hidden).contains(&features) => format!(
                "the projection has {features} features, but needs at least 1 and fewer than the \
                 hidden size {hidden}"
            ),
            (_, Some([min, max])) if (min..=max).is_empty() => {
                format!("the cell state cannot be clipped to between {min} and {max}")
            }
            _ => return Ok(()),
        };
        Err(Error::setting(OP, problem))
    }
}

/// Which way a layer runs through its sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the first step to the last.
    Forward,
    /// From each sequence's last step to its first.
    Backward,
}

/// The weights of a recurrent network: one flat tensor that is used without repacking, and views of
/// it.
///
/// To set or read a weight, write or read its view. The flat order is the input, the recurrent and
/// any projection matrix of each layer and direction in turn, then the input and the recurrent bias
/// of each. A gradient of the weights has the same order, so it can be viewed the same way.
#[derive(Clone, Debug)]
pub struct RnnWeights {
    spec: RnnSpec,
    flat: Tensor,
}

impl RnnWeights {
    /// Treats `flat`, which is `[spec.weight_count()]`, as the weights of such a network.
    pub fn new(spec: RnnSpec, flat: &Tensor) -> Result<Self, Error> {
        check_float(OP, "the flat tensor", flat.dtype())?;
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
    /// a matrix and `[gates × hidden]` for a bias. The projection belongs to no gate.
    pub fn part(&self, layer: usize, direction: Direction, part: Part) -> Result<Tensor, Error> {
        let network = &self.spec.0;
        if layer >= network.layers || direction as usize >= network.directions() {
            let problem = format_args!("{network:?} has no layer {layer} that runs {direction:?}");
            return Err(Error::setting(OP, problem));
        }
        if part == Part::ProjectionMatrix && network.projection.is_none() {
            return Err(Error::setting(OP, format_args!("{network:?} has no projection")));
        }
        let pass = layer * network.directions() + direction as usize;
        let (range, columns) = (network.range(pass, part), network.columns(pass, part));
        let flat = self.flat.narrow(0, range.start, range.len())?;
        match part {
            Part::InputMatrix | Part::RecurrentMatrix | Part::ProjectionMatrix => {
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
        if part == Part::ProjectionMatrix {
            return Err(Error::setting(OP, "the projection belongs to no gate"));
        }
        self.part(layer, direction, part)?.narrow(0, gate * hidden, hidden)
    }
}
