//! What a convolution or a matrix product does to each result before it writes it.
//!
//! An epilogue is data: an expression over the result and further tensors. A built-in algorithm
//! pastes it into its kernel, and an [`EpiloguePass`] follows a library's call.
//!
//! A prologue has the same type. It is applied to each element of an op's input instead.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::elementwise::raise_to;
use super::map_reduce::{Formula, Map, Variable};
use crate::backend::{GpuDevice, GpuLane};
use crate::cpu::{Host, Real, pieces};
use crate::error::DeviceError;
use crate::expr::{Expr, rounded};
use crate::plan::TrialOperand;
use crate::tensor::{Access, DType, Geometry, Operand, TensorDesc};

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
        self.tensors.iter().any(|(dtype, _)| dtype.size() == 8)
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
            let results = self.formula.outputs.evaluate(len, is_wide, |variable| match *variable {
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

/// Estimates the time of an element-wise kernel that reads and writes this many bytes.
pub(super) fn pass_time(bytes: usize) -> Duration {
    Duration::from_secs_f64(1.5e-6 + bytes as f64 / 1.5e12)
}

/// An epilogue as a kernel of its own, which runs after a library's call. It also adds up the terms
/// of the result: the library's product, and perhaps a residual and a bias.
pub(super) struct EpiloguePass {
    /// This is `None` if the output is empty.
    map: Option<Map>,
    tensors: usize,
}

impl EpiloguePass {
    /// Compiles the kernel. The up to three `terms` have the output's `dtype`, and broadcast to its
    /// shape.
    pub(super) fn new(
        gpu: &GpuDevice,
        epilogue: &Epilogue,
        dtype: DType,
        terms: &[Geometry],
        output: Geometry,
        accumulate: bool,
    ) -> Result<Self, DeviceError> {
        let sum = (0..terms.len()).map(Expr::variable).reduce(|sum, term| sum + term);
        let expression = epilogue.expression.substitute(|&variable| match variable {
            0 => sum.clone().unwrap_or_else(|| 0.0.into()),
            _ => Expr::variable(terms.len() + variable - 1),
        });
        let tensors = epilogue.tensors.iter().map(|&(dtype, desc)| (dtype, desc.geometry));
        let inputs = Vec::from_iter(terms.iter().map(|&term| (dtype, term)).chain(tensors));
        let map = Map::new(gpu, &expression, &inputs, (dtype, output), accumulate)?;
        Ok(Self { map, tensors: epilogue.tensors.len() })
    }

    /// Enqueues the kernel. The task's output is `operands[output]`, and the epilogue's tensors
    /// come just before it.
    ///
    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu), and the terms are at these addresses. Each
    /// input is the output itself or disjoint from it.
    pub(super) unsafe fn issue(
        &self,
        lane: &GpuLane,
        terms: impl IntoIterator<Item = usize>,
        operands: &[Operand],
        output: usize,
    ) -> Result<(), DeviceError> {
        let rest = operands[output - self.tensors..=output].iter().map(|operand| operand.address);
        let addresses: SmallVec<[_; 8]> = terms.into_iter().chain(rest).collect();
        // SAFETY: the caller meets this function's contract.
        self.map.as_ref().map_or(Ok(()), |map| unsafe { map.issue(lane, &addresses) })
    }
}
