//! What the engine knows of one operator.

use std::collections::HashMap;

use super::call::Call;
use crate::element::ElementType;
use crate::error::Result;
use crate::file::Attribute;
use crate::ir::Value;

type One = for<'a> fn(&Call<'a>) -> Result<Value<'a>>;
type Many = for<'a> fn(&Call<'a>) -> Result<Vec<Value<'a>>>;

/// How a node is lowered to steps.
pub(super) enum Lowering {
    One(One),
    Many(Many),
    /// `If`, which passes on the outputs of one of its branches.
    Branch,
}

pub(super) struct Operator {
    pub(super) name: &'static str,
    pub(super) lowering: Lowering,
    /// The inputs whose elements the host must know.
    pub(super) on_host: &'static [usize],
}

pub(super) static IF: Operator = Operator { name: "If", lowering: Lowering::Branch, on_host: &[0] };

/// An operator with one output.
pub(super) const fn one(name: &'static str, lowering: One) -> Operator {
    Operator { name, lowering: Lowering::One(lowering), on_host: &[] }
}

/// An operator with any number of outputs.
pub(super) const fn many(name: &'static str, lowering: Many) -> Operator {
    Operator { name, lowering: Lowering::Many(lowering), on_host: &[] }
}

impl Operator {
    /// Names the inputs whose elements the host must know.
    pub(super) const fn host(self, on_host: &'static [usize]) -> Self {
        Self { on_host, ..self }
    }

    /// Whether its outputs depend on more than the shape and type of this input.
    pub(super) fn reads_elements_of(&self, input: usize) -> bool {
        !matches!((self.name, input), ("Shape" | "Size", 0) | ("CastLike", 1))
    }

    /// Refuses at load what its attributes alone rule out.
    pub(super) fn check(&self, attributes: &HashMap<String, Attribute>) -> Result<()> {
        match (self.name, attributes.get("to")) {
            ("Cast", Some(Attribute::Ints(codes))) => {
                codes.iter().try_for_each(|&code| ElementType::from_code(code).map(drop))
            }
            _ => Ok(()),
        }
    }
}
