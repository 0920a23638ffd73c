//! What a convolution or a matrix product does to each result before it writes it.
//!
//! An epilogue is data: an expression over the result and further tensors. A built-in algorithm
//! pastes it into its kernel, and an `EpiloguePass` follows a library's call.
//!
//! A prologue has the same type. It is applied to each element of an op's input instead.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use super::elementwise::raise_to;
use super::formula::{Formula, Variable};
use crate::cpu::{Host, Real, pieces};
use crate::expr::{Expr, rounded};
use crate::plan::TrialOperand;
use crate::tensor::{Access, DType, TensorDesc};

static IDENTITY: LazyLock<Parts> = LazyLock::new(|| Parts::new(Expr::variable(0), Vec::new()));
static RELU: LazyLock<Parts> = LazyLock::new(|| Parts::new(Expr::variable(0).max(0.0), Vec::new()));

/// An expression over an op's result, with the layouts of the further tensors that it reads.
#[derive(Clone, Debug)]
pub struct Epilogue(Storage);

/// The commonest epilogues are static, so that their submits neither allocate nor count references.
#[derive(Clone, Debug)]
enum Storage {
    Static(&'static Parts),
    Shared(Arc<Parts>),
}

/// What an [`Epilogue`] is made of.
#[derive(Debug)]
pub struct Parts {
    /// Variable 0 is the result, and the others are the tensors.
    expression: Expr<usize>,
    /// The further tensors. They broadcast to the result's shape, and are among the task's operands
    /// in this order.
    pub(super) tensors: Vec<(DType, TensorDesc)>,
    /// The expression without its numbers, which is all that a kernel's code depends on.
    pub(super) formula: Formula,
    pub(super) numbers: Vec<f64>,
}

impl Parts {
    fn new(expression: Expr<usize>, tensors: Vec<(DType, TensorDesc)>) -> Self {
        let (formula, numbers) = Formula::of_expression(1 + tensors.len(), &expression);
        Self { expression, tensors, formula, numbers }
    }

    fn equals(&self, other: &Self) -> bool {
        self.expression == other.expression && self.tensors == other.tensors
    }
}

impl Deref for Epilogue {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        match &self.0 {
            Storage::Static(parts) => parts,
            Storage::Shared(parts) => parts,
        }
    }
}

impl PartialEq for Epilogue {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Storage::Shared(own), Storage::Shared(other)) => own.equals(other),
            // A static epilogue equals only itself.
            _ => std::ptr::eq::<Parts>(&**self, &**other),
        }
    }
}

impl Eq for Epilogue {}

impl Epilogue {
    /// The maximum number of tensors. An `EpiloguePass` also needs inputs for the product, the
    /// residual and the bias.
    pub const MAX_TENSORS: usize = Formula::MAX_INPUTS - 3;

    /// Returns the epilogue that leaves the result as it is.
    pub fn identity() -> Self {
        Self(Storage::Static(&IDENTITY))
    }

    /// Returns `max(result, 0)`, which needs no kernel to be compiled after a library's call.
    pub fn relu() -> Self {
        Self(Storage::Static(&RELU))
    }

    /// Creates an epilogue. In `expression`, variable 0 is the result and variable `1 + i` is
    /// `tensors[i]`.
    pub fn new(expression: Expr<usize>, tensors: Vec<(DType, TensorDesc)>) -> Self {
        let parts = Parts::new(expression, tensors);
        match IDENTITY.equals(&parts) {
            true => Self::identity(),
            false => Self(Storage::Shared(Arc::new(parts))),
        }
    }

    pub(super) fn expression(&self) -> &Expr<usize> {
        &self.expression
    }

    pub(super) fn is_identity(&self) -> bool {
        *self == Self::identity()
    }

    pub(super) fn is_relu(&self) -> bool {
        *self == Self::relu()
    }

    /// Returns the floor that makes the built-in sum kernel equivalent to this epilogue, if there
    /// is one.
    pub(super) fn as_floor(&self) -> Option<f64> {
        (self.is_identity().then_some(f64::NEG_INFINITY)).or(self.is_relu().then_some(0.0))
    }

    /// Returns the words that describe the epilogue in the tuning cache, each after a space.
    pub(super) fn describe(&self) -> String {
        match self {
            _ if self.is_identity() => String::new(),
            _ if self.is_relu() => " relu".into(),
            _ => format!(" epilogue {}", self.formula.name),
        }
    }

    /// Works like [`Epilogue::describe`], for a prologue.
    pub(super) fn describe_prologue(&self) -> String {
        if self.is_identity() { String::new() } else { format!(" prologue {}", self.formula.name) }
    }

    /// Returns the epilogue's tensors, for [`Problem::operands`](crate::plan::Problem::operands).
    pub(super) fn operands(&self) -> impl Iterator<Item = TrialOperand> {
        self.tensors.iter().map(|&(dtype, desc)| TrialOperand { dtype, desc, access: Access::Read })
    }

    /// Returns whether `f32` would lose digits of one of the epilogue's tensors.
    pub(super) fn reads_wide_tensors(&self) -> bool {
        self.tensors.iter().any(|(dtype, _)| dtype.is_wide())
    }

    /// Applies the epilogue to `values`, which start at the element `start` of a result of the
    /// shape `dims`. The epilogue's tensors are the operands of `host` that start at the index
    /// `first_tensor`.
    pub(super) fn apply_on_cpu<T: Real>(
        &self,
        host: &Host<'_>,
        first_tensor: usize,
        dims: &[usize],
        start: usize,
        values: &mut [T],
    ) {
        if let Some(floor) = self.as_floor() {
            return raise_to(values, floor);
        }
        let is_wide = T::DTYPE == DType::F64 || self.reads_wide_tensors();
        for (first, len) in pieces(values.len()) {
            let piece = &mut values[first..first + len];
            let results =
                self.formula.outputs.evaluate::<f64>(len, is_wide, |variable| match *variable {
                    Variable::Input(0) => piece.iter().map(|&value| value.into()).collect(),
                    Variable::Input(input) => {
                        let mut elements = vec![0.0; len];
                        host.read_broadcast(
                            first_tensor + input - 1,
                            dims,
                            start + first,
                            &mut elements,
                        );
                        elements
                    }
                    Variable::Number(index) => vec![rounded(self.numbers[index], is_wide); len],
                    Variable::Total(_) | Variable::Uniform(_) => {
                        unreachable!("an epilogue has no totals or random numbers")
                    }
                });
            piece.iter_mut().zip(&results[0]).for_each(|(value, &result)| *value = T::of(result));
        }
    }
}
