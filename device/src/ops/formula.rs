//! Expressions over the operands of a pass, perhaps with a reduction.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use crate::expr::{Expr, Tuple};

/// The maximum number of inputs and outputs of a formula together.
pub(super) const MAX_OPERANDS: usize = 16;

/// What a variable of a formula stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variable {
    /// An element of the input with this index.
    Input(usize),
    /// The number with this index, which a kernel gets as a parameter.
    Number(usize),
    /// The result of reducing the term with this index.
    Total(usize),
    /// One of two independent uniform random numbers, which are multiples of 2⁻²⁴ below one. Inputs
    /// 0 and 1 are a generator's seed and counter, and input 2 is each element's position.
    Uniform(u32),
}

/// How the terms of a reduction are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fold {
    Sum,
    Product,
    Max,
    /// Reduces pairs of terms to the pair whose first term is the greatest or NaN. The smallest
    /// second term breaks a tie.
    ArgMax,
}

/// What a [`Formula`] is made of.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Parts {
    /// A C identifier, which becomes part of the name of the formula's kernels.
    pub(crate) name: String,
    pub(super) inputs: usize,
    pub(crate) numbers: usize,
    pub(super) fold: Fold,
    /// The expressions that are reduced. This is empty if the formula has no reduction.
    pub(super) terms: Tuple<Variable>,
    pub(crate) outputs: Tuple<Variable>,
    /// An integer input may be too large for `f32`.
    pub(super) reads_large_integers: bool,
}

/// Expressions that compute outputs from inputs, optionally through a reduction.
/// [`formulas`](super::map_reduce::formulas) has those of the built-in ops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formula {
    /// The hash of the parts. It is stored because every submit looks its kernel up by its formula.
    hash: u64,
    /// Whether integers can compute it, if its inputs and numbers are integers.
    pub(super) keeps_integers: bool,
    parts: Arc<Parts>,
}

impl Formula {
    /// The maximum number of inputs of [`Formula::of_expression`].
    pub const MAX_INPUTS: usize = MAX_OPERANDS - 1;

    pub(super) fn new(parts: Parts) -> Self {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        let is_random = parts.outputs.variables().any(|it| matches!(it, Variable::Uniform(_)));
        let keeps_integers =
            !is_random && parts.terms.keeps_integers() && parts.outputs.keeps_integers();
        Self { hash: hasher.finish(), keeps_integers, parts: Arc::new(parts) }
    }

    /// Returns the formula whose one output is `expression`, and the numbers that it takes as
    /// parameters. Each variable is the index of one of the `inputs`.
    pub fn of_expression(inputs: usize, expression: &Expr<usize>) -> (Self, Vec<f64>) {
        Self::with_parts(inputs, expression, |output| (Tuple::new([]), Tuple::new([output])))
    }

    /// Works like [`Formula::of_expression`], for the formula that sums `term`.
    pub(super) fn of_sum(inputs: usize, term: &Expr<usize>) -> (Self, Vec<f64>) {
        let total = Tuple::new([Expr::variable(Variable::Total(0))]);
        Self::with_parts(inputs, term, |term| (Tuple::new([term]), total))
    }

    /// `arrange` makes the terms and the outputs from the expression without its numbers.
    fn with_parts(
        inputs: usize,
        expression: &Expr<usize>,
        arrange: impl FnOnce(Expr<Variable>) -> (Tuple<Variable>, Tuple<Variable>),
    ) -> (Self, Vec<f64>) {
        assert!(inputs <= Self::MAX_INPUTS && expression.variables().all(|&input| input < inputs));
        let (output, numbers) = (expression.substitute(|&it| Expr::variable(Variable::Input(it))))
            .extract_numbers(Variable::Number);
        let operations = output.operation_names();
        let (terms, outputs) = arrange(output);
        let parts = Parts {
            name: if operations.is_empty() { "identity".into() } else { operations.join("_") },
            inputs,
            numbers: numbers.len(),
            fold: Fold::Sum,
            terms,
            outputs,
            reads_large_integers: true,
        };
        (Self::new(parts), numbers)
    }

    /// Returns whether the formula has a reduction.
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
