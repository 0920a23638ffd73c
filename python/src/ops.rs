//! Convolutions, matrix products and element-wise ops.

use gpulanes::ops::Term;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use crate::dtypes::DTypeArgument;
use crate::errors::invalid;
use crate::scope::{Scope, exact};
use crate::tensor::{Tensor, axis_of};

type Operand<'a, 'py> = &'a Bound<'py, PyAny>;

/// A setting for each spatial axis, or one for them all.
#[derive(FromPyObject)]
enum PerAxis {
    All(usize),
    Each(Vec<usize>),
}

impl PerAxis {
    fn or(setting: Option<Self>, default: usize, axes: usize) -> Vec<usize> {
        match setting.unwrap_or(Self::All(default)) {
            Self::All(value) => vec![value; axes],
            Self::Each(values) => values,
        }
    }
}

impl Scope {
    /// Like [`Scope::operand`], but one of Python's numbers takes the dtype of the other operands.
    fn term(&self, object: Operand<'_, '_>) -> PyResult<Term> {
        if !object.is_instance_of::<PyFloat>() && !object.is_instance_of::<PyInt>() {
            return Ok((&self.operand(object)?).into());
        }
        Ok(exact(object)?.into())
    }
}

#[pymethods]
impl Scope {
    /// Convolves `x`, which is `[N, C, spatial...]`, with `weight`, which is `[K, C / groups, spatial...]`, as PyTorch does.
    /// The `bias`, the `residual` and the ReLU follow in the same task. By default there is no padding.
    #[pyo3(signature = (
        x, weight, bias = None, *, stride = None, padding = None, dilation = None, groups = 1, residual = None,
        relu = false,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn conv(
        &self,
        x: Operand<'_, '_>,
        weight: Operand<'_, '_>,
        bias: Option<Operand<'_, '_>>,
        stride: Option<PerAxis>,
        padding: Option<PerAxis>,
        dilation: Option<PerAxis>,
        groups: usize,
        residual: Option<Operand<'_, '_>>,
        relu: bool,
    ) -> PyResult<Tensor> {
        let (py, x, weight) = (x.py(), self.operand(x)?, self.operand(weight)?);
        let (bias, residual) = (self.optional(bias)?, self.optional(residual)?);
        let axes = x.shape().len().saturating_sub(2);
        self.task(py, |scope| {
            let conv = (scope.conv(&x, &weight).groups(groups))
                .stride(PerAxis::or(stride, 1, axes))
                .padding(PerAxis::or(padding, 0, axes))
                .dilation(PerAxis::or(dilation, 1, axes));
            let conv = bias.iter().fold(conv, |conv, it| conv.bias(it));
            let conv = residual.iter().fold(conv, |conv, it| conv.residual(it));
            if relu { conv.relu() } else { conv }.submit_async()
        })
    }

    /// Multiplies `[m, k]` by `[k, n]`, and scales the product by `alpha`. Either factor may be a batch of matrices.
    #[pyo3(signature = (a, b, *, transpose_a = false, transpose_b = false, alpha = 1.0))]
    fn gemm(
        &self,
        a: Operand<'_, '_>,
        b: Operand<'_, '_>,
        transpose_a: bool,
        transpose_b: bool,
        alpha: f64,
    ) -> PyResult<Tensor> {
        let (py, a, b) = (a.py(), self.operand(a)?, self.operand(b)?);
        self.task(py, |scope| {
            let gemm = scope.gemm(&a, &b).alpha(alpha);
            let gemm = if transpose_a { gemm.transpose_a() } else { gemm };
            if transpose_b { gemm.transpose_b() } else { gemm }.submit_async()
        })
    }

    /// Computes `x @ weight.T + bias` as one task. `weight` is `[out, in]`, as in PyTorch.
    #[pyo3(signature = (x, weight, bias = None))]
    fn linear(
        &self,
        x: Operand<'_, '_>,
        weight: Operand<'_, '_>,
        bias: Option<Operand<'_, '_>>,
    ) -> PyResult<Tensor> {
        let (py, x, weight, bias) =
            (x.py(), self.operand(x)?, self.operand(weight)?, self.optional(bias)?);
        self.task(py, |scope| {
            bias.iter().fold(scope.linear(&x, &weight), |it, bias| it.bias(bias)).submit_async()
        })
    }

    /// Copies `x` to a new tensor, or over `out`.
    #[pyo3(signature = (x, *, out = None))]
    fn copy(&self, x: Operand<'_, '_>, out: Option<&Tensor>) -> PyResult<Tensor> {
        if out.is_some_and(|it| it.is_read_only) {
            return Err(invalid("out shares memory that its owner has made read-only"));
        }
        let (py, x) = (x.py(), self.operand(x)?);
        self.task(py, |scope| {
            out.iter().fold(scope.copy(&x), |it, out| it.overwrite(&out.inner)).submit_async()
        })
    }

    /// Converts to `dtype`. A float becomes an integer by truncating towards zero and saturating.
    fn cast(&self, x: Operand<'_, '_>, dtype: DTypeArgument) -> PyResult<Tensor> {
        let (py, x) = (x.py(), self.operand(x)?);
        self.task(py, |scope| scope.cast(&x, dtype.0).submit_async())
    }

    /// Clamps each element between `low` and `high`.
    fn clip(
        &self,
        x: Operand<'_, '_>,
        low: Operand<'_, '_>,
        high: Operand<'_, '_>,
    ) -> PyResult<Tensor> {
        let (py, x, low, high) = (x.py(), self.operand(x)?, self.term(low)?, self.term(high)?);
        self.task(py, |scope| scope.clip(&x, low, high).submit_async())
    }

    /// Divides `exp(x)` by its sum along `axis`.
    fn softmax(&self, x: Operand<'_, '_>, axis: isize) -> PyResult<Tensor> {
        let (py, x) = (x.py(), self.operand(x)?);
        let axis = axis_of(&x, axis)?;
        self.task(py, |scope| scope.softmax(&x, axis).submit_async())
    }

    /// `a + b`. Here and in the other element-wise ops, tensors broadcast as in NumPy, but must have one dtype.
    fn add(&self, a: Operand<'_, '_>, b: Operand<'_, '_>) -> PyResult<Tensor> {
        // The runtime takes a number only as the second term.
        let is_number = a.is_instance_of::<PyFloat>() || a.is_instance_of::<PyInt>();
        let (a, b) = if is_number { (b, a) } else { (a, b) };
        let (py, a, b) = (a.py(), self.operand(a)?, self.term(b)?);
        self.task(py, |scope| scope.add(&a, b).submit_async())
    }
}

macro_rules! element_wise {
    (unary { $($unary:ident $unary_doc:literal,)* } binary { $($binary:ident $binary_doc:literal,)* }) => {
        #[pymethods]
        impl Scope {
            $(#[doc = $unary_doc]
            fn $unary(&self, x: Operand<'_, '_>) -> PyResult<Tensor> {
                let (py, x) = (x.py(), self.operand(x)?);
                self.task(py, |scope| scope.$unary(&x).submit_async())
            })*

            $(#[doc = $binary_doc]
            fn $binary(&self, a: Operand<'_, '_>, b: Operand<'_, '_>) -> PyResult<Tensor> {
                let (py, a, b) = (a.py(), self.term(a)?, self.term(b)?);
                self.task(py, |scope| scope.$binary(a, b).submit_async())
            })*
        }
    };
}

element_wise! {
    unary {
        neg "`-x`.",
        exp "The exponential of each element.",
        log "The natural logarithm of each element.",
        sqrt "The square root of each element.",
        relu "Turns negative elements into zero.",
        sigmoid "`1 / (1 + exp(-x))`.",
        tanh "The hyperbolic tangent of each element.",
    }
    binary {
        sub "`a - b`.",
        mul "`a * b`.",
        div "`a / b`. A quotient of integers is truncated towards zero.",
        pow "`a ** b`.",
        minimum "The lesser of the two, or NaN if either is.",
        maximum "The greater of the two, or NaN if either is.",
    }
}
