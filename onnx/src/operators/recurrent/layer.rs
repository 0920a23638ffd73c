//! The checked operands and attributes of a recurrent node.

use super::activation::Activation;
use crate::element::ElementType;
use crate::error::{Result, invalid, require};
use crate::ir::Value;
use crate::operators::call::Call;

/// The batch is limited because the host may check a length and make an index for each sequence.
const MAX_SEQUENCES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Plain,
    Gru,
    Lstm,
}

impl Kind {
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    pub(super) fn default_activations(self) -> &'static [Activation] {
        match self {
            Self::Plain => &[Activation::Tanh],
            Self::Gru => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

/// A node's operands, with their shapes checked and the time axis first. Missing operands are zeros.
pub(super) struct Layer<'a> {
    pub(super) kind: Kind,
    pub(super) steps: usize,
    pub(super) batch: usize,
    pub(super) hidden: usize,
    /// For each direction, whether it runs backwards.
    pub(super) backwards: &'static [bool],
    /// The input, as `[steps, batch, features]`.
    pub(super) x: Value<'a>,
    /// The input weights, as `[directions, gates × hidden, features]`, and the recurrent weights, as
    /// `[directions, gates × hidden, hidden]`.
    pub(super) matrices: [Value<'a>; 2],
    /// The input biases and then the recurrent ones, as `[directions, 2 × gates × hidden]`.
    pub(super) biases: Value<'a>,
    /// The hidden state and any cell state: `[directions, batch, hidden]`.
    pub(super) initial: Vec<Value<'a>>,
    /// An LSTM's peephole weights, as `[directions, 3 × hidden]`.
    pub(super) peepholes: Option<Value<'a>>,
    /// The length of each sequence, as `[batch]` in `int64`, unless all are known to have every step.
    pub(super) lengths: Option<Value<'a>>,
    /// The activations of each direction in turn.
    pub(super) activations: Vec<Activation>,
    pub(super) clip: f64,
    pub(super) couples_gates: bool,
    pub(super) linear_before_reset: bool,
    /// Whether the hidden state is rounded to 8 bits before each product.
    pub(super) quantizes_state: bool,
}

/// The output is `[steps, directions, batch, hidden]`, and the final states are like the initial ones.
pub(super) type Results<'a> = (Value<'a>, Vec<Value<'a>>);

impl<'a> Layer<'a> {
    pub(super) fn of(call: &Call<'a>, kind: Kind) -> Result<Self> {
        let order = if call.flag("layout")? { [1, 0, 2] } else { [0, 1, 2] };
        let (x, recurrent) = (call.x()?, call.input(2)?.shape());
        let (3, &[_, _, hidden @ (1..)]) = (x.rank(), &recurrent[..]) else {
            return Err(invalid!("its X {:?} and its R {recurrent:?} need three axes", x.shape()));
        };
        let [steps, batch, features] = order.map(|axis| x.shape()[axis]);
        let choices: [(_, &[bool]); 3] =
            [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
        let backwards = call.choice("direction", &choices)?;
        let (directions, rows) = (backwards.len(), kind.gates() * hidden);
        let operand = |index, name: &str, shape: &[usize]| match call.optional(index) {
            Some(given) if given.shape() == shape => Ok(given),
            Some(given) => {
                Err(invalid!("its {name} is {:?}, but {shape:?} is needed", given.shape()))
            }
            None if index < 3 => call.input(index),
            None => call.builder.full(x.element(), shape, 0.0),
        };
        let state_shape = order.map(|axis| [directions, batch, hidden][axis]);
        let states = [(5, "initial_h"), (6, "initial_c")].into_iter();
        let initial = (states.take(1 + usize::from(kind == Kind::Lstm)))
            .map(|(index, name)| operand(index, name, &state_shape)?.permute(&order));

        require!(batch <= MAX_SEQUENCES, "its batch is {batch}, and the limit is {MAX_SEQUENCES}");
        let lengths =
            call.optional(4).map(|given| ragged(given, steps, batch)).transpose()?.flatten();
        Ok(Self {
            kind,
            steps,
            batch,
            hidden,
            backwards,
            x: x.permute(&order)?,
            matrices: [
                operand(1, "W", &[directions, rows, features])?,
                operand(2, "R", &[directions, rows, hidden])?,
            ],
            biases: operand(3, "B", &[directions, 2 * rows])?,
            initial: initial.collect::<Result<_>>()?,
            peepholes: call
                .optional(7)
                .map(|_| operand(7, "P", &[directions, 3 * hidden]))
                .transpose()?,
            lengths,
            activations: Activation::list(call, kind.default_activations(), directions)?,
            clip: call.float("clip", f32::INFINITY)?,
            couples_gates: call.flag("input_forget")?,
            linear_before_reset: call.flag("linear_before_reset")?,
            quantizes_state: false,
        })
    }
}

/// Checks a node's `sequence_lens`, and returns them unless they are known to be all `steps`.
fn ragged(given: Value<'_>, steps: usize, batch: usize) -> Result<Option<Value<'_>>> {
    require!(
        given.element().is_integer() && given.len() == batch,
        "its sequence_lens are {} {:?}, but an integer for each of {batch} sequence(s) is needed",
        given.element(),
        given.shape()
    );
    given.check_lengths(steps)?;
    let is_full =
        given.known().is_some_and(|all| all.numbers().iter().all(|&it| it == steps as f64));
    (!is_full).then(|| given.typed(ElementType::I64).reshape(&[batch])).transpose()
}
