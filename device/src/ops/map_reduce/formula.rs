//! Expressions over the operands of a pass, perhaps with a reduction.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use crate::expr::{Expr, Tuple};

/// The most inputs and outputs of a formula together.
pub(super) const MAX_OPERANDS: usize = 16;

/// What a variable of a formula stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variable {
    /// An element of the input with this index.
    Input(usize),
    /// The number with this index, which a kernel gets as a parameter.
    Number(usize),
    /// What the term with this index was reduced to.
    Total(usize),
    /// One of two independent multiples of 2⁻²⁴ below one. Inputs 0 and 1 are a generator's
    /// seed and counter, and input 2 is each element's position.
    Uniform(u32),
}

/// How the terms of a reduction are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fold {
    Sum,
    Product,
    Max,
    /// Of two terms, the pair whose first is greatest or NaN, and among those whose second is least.
    ArgMax,
}

/// What a [`Formula`] is made of.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Parts {
    /// A C identifier, which becomes part of the name of its kernels.
    pub(crate) name: String,
    pub(super) inputs: usize,
    pub(crate) numbers: usize,
    pub(super) fold: Fold,
    /// What is reduced. It is empty if nothing is.
    pub(super) terms: Tuple<Variable>,
    pub(crate) outputs: Tuple<Variable>,
    /// An integer input may be too large for `f32`.
    pub(super) reads_large_integers: bool,
}

/// Outputs from inputs, perhaps by way of a reduction. [`formulas`](super::formulas) has those of the
/// built-in ops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formula {
    /// The hash of the parts, because every submit looks its kernel up by its formula.
    hash: u64,
    parts: Arc<Parts>,
}

impl Formula {
    /// The most inputs of [`Formula::of_expression`].
    pub const MAX_INPUTS: usize = MAX_OPERANDS - 1;

    pub(super) fn new(parts: Parts) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        Self { hash: hasher.finish(), parts: Arc::new(parts) }
    }

    /// The formula whose one output is `expression`, and the numbers that it takes as parameters. Each
    /// variable is the index of one of the `inputs`.
    pub fn of_expression(inputs: usize, expression: &Expr<usize>) -> (Self, Vec<f64>) {
        assert!(inputs <= Self::MAX_INPUTS && expression.variables().all(|&input| input < inputs));
        let (output, numbers) = (expression.substitute(|&it| Expr::variable(Variable::Input(it))))
            .extract_numbers(Variable::Number);
        let operations = output.operation_names();
        let parts = Parts {
            name: if operations.is_empty() { "identity".into() } else { operations.join("_") },
            inputs,
            numbers: numbers.len(),
            fold: Fold::Sum,
            terms: Tuple::new([]),
            outputs: Tuple::new([output]),
            reads_large_integers: true,
        };
        (Self::new(parts), numbers)
    }

    /// Whether it has a reduction.
    pub(super) fn reduces(&self) -> bool {
        self.terms.len() > 0
    }
}

impl Deref for Formula {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}
