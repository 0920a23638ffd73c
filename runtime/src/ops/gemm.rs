//! Matrix products, and the linear layer that is one.

use gpulanes_device::ops::{PlanKey, PlanSlot};

use gpulanes_device::ops::gemm::{self, MAX_EXTENT};
use gpulanes_device::{Dims, Geometry, dims_of};

use super::target::{Target, target_methods};
use crate::error::{check_at_most, check_dtype, check_float};
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{Error, Layout, Scope, Tensor, shape};

const OP: &str = "gemm";

/// A matrix product. See [`Scope::gemm`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Gemm {
    scope: Scope,
    factors: [Tensor; 2],
    transposed: [bool; 2],
    alpha: f64,
    beta: Option<f64>,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Multiplies `[m, k]` by `[k, n]`. Either may be a batch, `[batch, rows, columns]`; a single
    /// matrix or a batch of one serves every product.
    ///
    /// In each matrix, the rows or the columns must have no gaps. The output overlaps neither factor.
    pub fn gemm(&self, a: &Tensor, b: &Tensor) -> Gemm {
        Gemm {
            scope: self.clone(),
            factors: [a.clone(), b.clone()],
            transposed: [false; 2],
            alpha: 1.0,
            beta: None,
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl Gemm {
    /// The first factor is `[k, m]`.
    pub fn transpose_a(mut self) -> Self {
        self.transposed[0] = true;
        self
    }

    /// The second factor is `[n, k]`.
    pub fn transpose_b(mut self) -> Self {
        self.transposed[1] = true;
        self
    }

    /// Scales the product.
    pub fn alpha(mut self, alpha: impl Into<f64>) -> Self {
        self.alpha = alpha.into();
        self
    }

    /// Scales what the output of [`accumulate`](Self::accumulate) holds, before the product is added.
    pub fn beta(mut self, beta: impl Into<f64>) -> Self {
        self.beta = Some(beta.into());
        self
    }

    target_methods!(overwrite, accumulate);
    submit_methods!(Tensor);

    fn factor(&self, index: usize, name: &str) -> Result<Tensor, Error> {
        let factor = &self.factors[index];
        let factor = match (factor.shape(), self.transposed[index]) {
            ([_, _] | [_, _, _], false) => factor.clone(),
            ([_, _], true) => factor.permute([1, 0])?,
            ([_, _, _], true) => factor.permute([0, 2, 1])?,
            (shape, _) => {
                let problem =
                    format_args!("{name} is {shape:?}, but a matrix or a batch of them is needed");
                return Err(Error::shape(OP, problem));
            }
        };
        check_layout(OP, name, factor.geometry())?;
        Ok(factor)
    }

    fn effective_beta(&self) -> Result<f64, Error> {
        match (self.target.accumulate, self.beta) {
            (true, beta) => Ok(beta.unwrap_or(1.0)),
            (false, None | Some(0.0)) => Ok(0.0),
            (false, Some(beta)) => Err(Error::setting(
                OP,
                format_args!("a beta of {beta} needs an output to accumulate into"),
            )),
        }
    }
}

fn check_layout(op: &str, name: &str, geometry: &Geometry) -> Result<(), Error> {
    let Geometry { dims, strides } = geometry;
    for &extent in dims {
        check_at_most(op, format_args!("an extent of {name}"), extent as u128, MAX_EXTENT)?;
    }
    if gemm::is_blas_layout(geometry) {
        return Ok(());
    }
    let problem = format_args!(
        "{name} is {dims:?} with strides {strides:?}, but one of its last two strides must be 1 and \
         the other at most {MAX_EXTENT}; copy it to the row-major layout first"
    );
    Err(Error::shape(op, problem))
}

fn product_shape(a: &[usize], b: &[usize]) -> Result<Dims, Error> {
    let ((a_batch, a_matrix), (b_batch, b_matrix)) =
        (a.split_at(a.len() - 2), b.split_at(b.len() - 2));
    match shape::broadcast(OP, a_batch, b_batch) {
        Ok(batch) if a_matrix[1] == b_matrix[0] => {
            Ok(batch.into_iter().chain([a_matrix[0], b_matrix[1]]).collect())
        }
        _ => Err(Error::shape(OP, format_args!("{a:?} cannot be multiplied by {b:?}"))),
    }
}

impl Work for Gemm {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let (a, b) = (self.factor(0, "the first factor")?, self.factor(1, "the second factor")?);
        let dtype = a.dtype();
        check_float(OP, "the first factor", dtype)?;
        check_dtype(OP, "the second factor", b.dtype(), dtype)?;
        let shape = product_shape(a.shape(), b.shape())?;
        let output = self.target.resolve(OP, dtype, &shape, Layout::RowMajor)?;
        check_layout(OP, "the output", &output.geometry)?;
        let beta = self.effective_beta()?;
        let key = PlanKey::Gemm(gemm::Product {
            dtype,
            operands: [a.0.view.desc(), b.0.view.desc(), output],
            numerics: self.scope.core.numerics,
        });
        let mut planned = self.scope.device().plan(&key, &mut self.plan)?;
        gemm::scale(&mut planned, self.alpha, beta);
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.reads("the first factor", &a);
        spec.reads("the second factor", &b);
        self.target.admit(&mut spec, dtype, &output, Body::planned(planned), caller)
    }
}

/// A linear layer. See [`Scope::linear`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Linear {
    scope: Scope,
    input: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes `input · weightᵀ + bias` as one task. `weight` is `[out, in]`, as in PyTorch. An
    /// `input` of `[in]` gives `[out]`, and one of `[batch, in]` gives `[batch, out]`.
    ///
    /// In each matrix, the rows or the columns must have no gaps. The output overlaps no other operand.
    pub fn linear(&self, input: &Tensor, weight: &Tensor) -> Linear {
        Linear {
            scope: self.clone(),
            input: input.clone(),
            weight: weight.clone(),
            bias: None,
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl Linear {
    /// Adds `[out]` values to every row of the result.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(bias.clone());
        self
    }

    target_methods!(overwrite, accumulate);
    submit_methods!(Tensor);
}

impl Work for Linear {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        const OP: &str = "linear";
        let (input, dtype) = (&self.input, self.input.dtype());
        check_float(OP, "the input", dtype)?;
        check_dtype(OP, "the weight", self.weight.dtype(), dtype)?;
        let shape = match (input.shape(), self.weight.shape()) {
            (&[found], &[outputs, inputs]) if found == inputs => dims_of(&[outputs]),
            (&[rows, found], &[outputs, inputs]) if found == inputs => dims_of(&[rows, outputs]),
            (x, w) => {
                let problem = format_args!(
                    "the input is {x:?} and the weight {w:?}, but [in] or [batch, in], and \
                     [out, in] are needed"
                );
                return Err(Error::shape(OP, problem).into());
            }
        };
        if let Some(bias) = &self.bias {
            bias.expect(OP, "the bias", dtype, &self.weight.shape()[..1])?;
        }
        let output = self.target.resolve(OP, dtype, &shape, Layout::RowMajor)?;
        check_layout(OP, "the input", input.geometry())?;
        check_layout(OP, "the weight", self.weight.geometry())?;
        check_layout(OP, "the output", &output.geometry)?;
        let transposed = self.weight.permute([1, 0])?;
        let key = PlanKey::Gemm(gemm::Product {
            dtype,
            operands: [input.0.view.desc(), transposed.0.view.desc(), output],
            numerics: self.scope.core.numerics,
        });
        let mut planned = self.scope.device().plan(&key, &mut self.plan)?;
        gemm::make_linear(&mut planned, self.bias.is_some(), self.target.accumulate);
        let mut spec = TaskSpec::new(&self.scope, OP);
        spec.reads("the input", input);
        spec.reads("the weight", &transposed);
        if let Some(bias) = &self.bias {
            spec.reads("the bias", bias);
        }
        self.target.admit(&mut spec, dtype, &output, Body::planned(planned), caller)
    }
}
