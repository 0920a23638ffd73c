//! What the engine knows of one operator.

use super::attributes::Attributes;
use super::call::Call;
use super::control::Control;
use crate::error::Result;
use crate::ir::Value;

type One = for<'a> fn(&Call<'a>) -> Result<Value<'a>>;
type Many = for<'a> fn(&Call<'a>) -> Result<Vec<Value<'a>>>;

/// How a node is lowered to steps.
#[derive(Clone, Copy)]
pub(super) enum Lowering {
    One(One),
    Many(Many),
    /// The host runs the node between graphs, unless it is an `If` whose branch is known when they are made.
    Control(fn(Attributes<'_>) -> Result<Control>),
}

#[derive(Clone, Copy)]
pub(crate) struct Operator {
    pub(super) name: &'static str,
    pub(super) lowering: Lowering,
    /// The inputs whose elements the host must know.
    pub(crate) on_host: &'static [usize],
    /// The input of which only the shape and the type matter.
    shape_only: Option<usize>,
    /// Whether it draws random numbers. Its input 1 is then a counter, which each run advances.
    pub(crate) is_random: bool,
    pub(super) counting: Option<&'static Counting>,
}

/// The first half of an operator whose output's size depends on data. It becomes a node of its own, whose first
/// result is that size. The operator itself then takes all those results, followed by the first input.
pub(super) struct Counting {
    pub(super) operator: Operator,
    pub(super) results: usize,
}

const fn new(name: &'static str, lowering: Lowering) -> Operator {
    Operator { name, lowering, on_host: &[], shape_only: None, is_random: false, counting: None }
}

/// An operator with one output.
pub(super) const fn one(name: &'static str, lowering: One) -> Operator {
    new(name, Lowering::One(lowering))
}

/// An operator with any number of outputs.
pub(super) const fn many(name: &'static str, lowering: Many) -> Operator {
    new(name, Lowering::Many(lowering))
}

pub(super) const fn control(
    name: &'static str,
    read: fn(Attributes<'_>) -> Result<Control>,
) -> Operator {
    new(name, Lowering::Control(read))
}

impl Operator {
    /// Names the inputs whose elements the host must know.
    pub(super) const fn host(self, on_host: &'static [usize]) -> Self {
        Self { on_host, ..self }
    }

    pub(super) const fn shape_of(self, input: usize) -> Self {
        Self { shape_only: Some(input), ..self }
    }

    pub(super) const fn random(self) -> Self {
        Self { is_random: true, ..self }
    }

    pub(super) const fn after(self, counting: &'static Counting) -> Self {
        Self { counting: Some(counting), ..self.host(&[0]) }
    }

    /// Whether its outputs depend on more than the shape and type of this input.
    pub(crate) fn reads_elements_of(&self, input: usize) -> bool {
        self.shape_only != Some(input)
    }

    /// Refuses at load what its attributes alone rule out, and returns the node's control if it has one.
    pub(super) fn check(&self, attributes: Attributes<'_>) -> Result<Option<Control>> {
        for name in ["to", "dtype", "output_dtype", "output_datatype"] {
            attributes.element(name)?;
        }
        match self.lowering {
            Lowering::Control(read) => read(attributes).map(Some),
            _ => Ok(None),
        }
    }
}
