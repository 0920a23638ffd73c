//! Fill, copy and add.

use std::sync::Arc;

use gpulanes_device::ops::elementwise::{CopyOp, Sum, SumOp};
use gpulanes_device::ops::map_reduce::formulas;
use gpulanes_device::{DType, LaneKind, Op, TensorDesc, elementwise_cost};

use super::Term;
use super::target::{Target, target_methods};
use crate::error::{check_dtype, check_number};
use crate::shape::Unchecked;
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{Layout, Scope, Tensor, shape};

impl Scope {
    /// Makes a tensor in which every element is `value`, rounded to `dtype`.
    pub fn full(&self, dtype: DType, shape: impl AsRef<[usize]>, value: impl Into<f64>) -> Fill {
        Fill {
            scope: self.clone(),
            dtype,
            shape: shape.as_ref().into(),
            value: value.into(),
            target: Target::default(),
        }
    }

    /// Sets every element of `tensor` to `value`.
    pub fn fill(&self, tensor: &Tensor, value: impl Into<f64>) -> Fill {
        self.full(tensor.dtype(), tensor.shape(), value).overwrite(tensor)
    }

    /// Copies `source` bit for bit. A new tensor is channels-last if the source is, and otherwise
    /// row-major.
    pub fn copy(&self, source: &Tensor) -> CopyTensor {
        CopyTensor { scope: self.clone(), source: source.clone(), target: Target::default() }
    }

    /// Adds a tensor or a number to a tensor, broadcasting as NumPy does. The output may be either term.
    pub fn add(&self, a: &Tensor, b: impl Into<Term>) -> Add {
        Add {
            scope: self.clone(),
            terms: (a.clone(), b.into()),
            floor: Sum::PLAIN.floor,
            target: Target::default(),
        }
    }
}

fn body(op: Arc<dyn Op>, dtype: DType, output: &TensorDesc) -> Body {
    Body::new(op, LaneKind::Compute, elementwise_cost(dtype, &output.geometry))
}

/// A task that sets every element to one value. See [`Scope::full`] and [`Scope::fill`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Fill {
    scope: Scope,
    dtype: DType,
    shape: Unchecked,
    value: f64,
    target: Target,
}

impl Fill {
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for Fill {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "fill";
        let output = self.target.resolve(OP, self.dtype, &self.shape, Layout::RowMajor)?;
        if !Sum::takes(self.dtype) {
            let fill = self.scope.evaluate(self.value, self.dtype, &self.shape);
            return fill.attempt_for(&self.target, caller);
        }
        let accumulate = self.target.accumulate;
        let sum = Sum { constant: Some(self.value), accumulate, ..Sum::PLAIN };
        let op = Arc::new(SumOp { name: OP, sum });
        let body = body(op, self.dtype, &output);
        self.target.admit(&mut TaskSpec::new(&self.scope, OP), self.dtype, &output, body, caller)
    }
}

/// A copy on the device. See [`Scope::copy`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct CopyTensor {
    scope: Scope,
    source: Tensor,
    target: Target,
}

impl CopyTensor {
    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for CopyTensor {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "copy";
        let (source, dtype) = (&self.source, self.source.dtype());
        let usual = Layout::following(source.geometry());
        let output = self.target.resolve(OP, dtype, source.shape(), usual)?;
        let op: Arc<dyn Op> = match self.target.accumulate {
            true => Arc::new(SumOp { name: OP, sum: Sum { accumulate: true, ..Sum::PLAIN } }),
            false => Arc::new(CopyOp),
        };
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.reads_in_place("the source", source);
        let body = body(op, dtype, &output);
        self.target.admit(&mut spec, dtype, &output, body, caller)
    }
}

/// A sum of two tensors. See [`Scope::add`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Add {
    scope: Scope,
    terms: (Tensor, Term),
    /// Sums below this are raised to it.
    floor: f64,
    target: Target,
}

impl Add {
    /// Turns negative sums into zero.
    pub fn relu(mut self) -> Self {
        self.floor = 0.0;
        self
    }

    target_methods!(layout, overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for Add {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "add";
        let (a, second) = (&self.terms.0, self.terms.1.0.as_ref());
        let b = second.unwrap_or(a);
        let dtype = a.dtype();
        if !dtype.is_float() {
            let formula = if self.floor == 0.0 { &formulas::ADD_RELU } else { &formulas::ADD };
            let terms = [("the first term", a.into()), ("the second term", self.terms.1.clone())];
            let sum = self.scope.apply(OP, check_number, formula, terms);
            return sum.attempt_for(&self.target, caller);
        }
        check_dtype(OP, "the second term", b.dtype(), dtype)?;
        let shape = shape::broadcast(OP, a.shape(), b.shape())?;
        let model = [a, b].into_iter().find(|term| term.shape() == &shape[..]);
        let usual = model.map_or(Layout::RowMajor, |term| Layout::following(term.geometry()));
        let output = self.target.resolve(OP, dtype, &shape, usual)?;
        let (constant, accumulate) = (second.err().copied(), self.target.accumulate);
        let op = Arc::new(SumOp { name: OP, sum: Sum { constant, floor: self.floor, accumulate } });
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.reads_in_place("the first term", a);
        if second.is_ok() {
            spec.reads_in_place("the second term", b);
        }
        let body = body(op, dtype, &output);
        self.target.admit(&mut spec, dtype, &output, body, caller)
    }
}
