//! Scaled dot-product attention.

use gpulanes_device::Dims;
use gpulanes_device::ops::attention::{self, MAX_BATCH_AXES, MAX_ELEMENTS, MAX_HEAD_SIZE};
use gpulanes_device::plan::PlanSlot;

use super::expression::check_broadcast;
use super::target::{Target, target_methods};
use crate::error::{check_at_most, check_dtype, check_float};
use crate::submit::{AttemptError, Body, Caller, TaskSpec, Work, submit_methods};
use crate::{Error, Layout, Scope, Tensor, shape};

const OP: &str = "attention";
const NAMES: [&str; 4] =
    ["the tensor of queries", "the tensor of keys", "the tensor of values", "the mask"];

/// Scaled dot-product attention. See [`Scope::attention`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct Attention {
    scope: Scope,
    inputs: [Tensor; 3],
    mask: Option<Tensor>,
    scale: Option<f64>,
    is_causal: bool,
    target: Target,
    plan: PlanSlot,
}

impl Scope {
    /// Computes `softmax(scale · queries · keysᵀ + mask) · values` in one kernel, which never stores
    /// the scores.
    ///
    /// ```
    /// use gpulanes::Runtime;
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let zeros = rt.upload([0f32; 2], [2, 1])?;
    /// let values = rt.upload([2f32, 4.0], [2, 1])?;
    /// let y = rt.attention(&zeros, &zeros, &values).causal().submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [2.0, 3.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// `queries` is `[batch…, L, D]`, `keys` is `[batch…, S, D]`, `values` is `[batch…, S, E]`, and the
    /// result is `[batch…, L, E]`. `D` and `E` are at most 128, and `S` is at least one. There may be up
    /// to three batch axes, which broadcast, so several heads can share their keys and values.
    ///
    /// Any views work, and the output must not overlap an input. The op uses tensor cores for `f16` and
    /// `bf16`, and is fastest if the last axis has no gaps. In other dtypes, two
    /// [`gemm`](Self::gemm)s and a [`softmax`](Self::softmax) are faster for long sequences.
    pub fn attention(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Attention {
        Attention {
            scope: self.clone(),
            inputs: [queries, keys, values].map(Tensor::clone),
            mask: None,
            scale: None,
            is_causal: false,
            target: Target::default(),
            plan: PlanSlot::default(),
        }
    }
}

impl Attention {
    /// Multiplies the products by `scale`. The default is `1 / √D`.
    pub fn scale(mut self, scale: impl Into<f64>) -> Self {
        self.scale = Some(scale.into());
        self
    }

    /// Adds `mask` to the scaled products. It has any float dtype, and broadcasts to `[batch…, L, S]`.
    /// As in a softmax, a query for which all scores are minus infinity gives NaN.
    pub fn mask(mut self, mask: &Tensor) -> Self {
        self.mask = Some(mask.clone());
        self
    }

    /// Lets query `i` attend only to the keys up to `i`. Keys and values past the last query are ignored.
    /// Any other value has a weight, if only of zero, so a NaN or an infinity there may reach all queries.
    pub fn causal(mut self) -> Self {
        self.is_causal = true;
        self
    }

    target_methods!(overwrite);
    submit_methods!(Tensor);

    /// Checks the inputs' shapes, and returns the output's shape and the size of a key.
    fn shape(&self) -> Result<(Dims, usize), Error> {
        let shapes @ [q, k, v] = self.inputs.each_ref().map(Tensor::shape);
        let (queries, keys, key_size, value_size) = match (q, k, v) {
            (&[.., l, d], &[.., s, other_d], &[.., other_s, e])
                if (s, d) == (other_s, other_d) && s > 0 =>
            {
                (l, s, d, e)
            }
            _ => {
                let problem = format_args!(
                    "the queries are {q:?}, the keys {k:?} and the values {v:?}, but […, L, D], \
                     […, S, D] and […, S, E] with at least one key are needed"
                );
                return Err(Error::shape(OP, problem));
            }
        };
        let widen =
            |batch: Dims, shape: &&[usize]| shape::broadcast(OP, &batch, &shape[..shape.len() - 2]);
        let batch = shapes.iter().try_fold(Dims::new(), widen)?;
        check_at_most(OP, "the number of batch axes", batch.len() as u128, MAX_BATCH_AXES)?;
        check_at_most(OP, "the size of a head", key_size.max(value_size) as u128, MAX_HEAD_SIZE)?;
        check_at_most(OP, "the number of keys", keys as u128, MAX_ELEMENTS)?;
        if let Some(mask) = &self.mask {
            check_float(OP, "the mask", mask.dtype())?;
            check_broadcast(OP, mask, &[&batch[..], &[queries, keys]].concat())?;
        }
        Ok((batch.into_iter().chain([queries, value_size]).collect(), key_size))
    }
}

impl Work for Attention {
    type Output = Tensor;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<Tensor, AttemptError> {
        let dtype = self.inputs[0].dtype();
        check_float(OP, NAMES[0], dtype)?;
        for (name, input) in NAMES.into_iter().zip(&self.inputs) {
            check_dtype(OP, name, input.dtype(), dtype)?;
        }
        let (shape, key_size) = self.shape()?;
        let output = self.target.resolve(OP, dtype, &shape, Layout::RowMajor)?;
        let inputs = || NAMES.into_iter().zip(self.inputs.iter().chain(&self.mask));
        let geometries = inputs().map(|(name, input)| (name, input.geometry()));
        for (name, geometry) in geometries.chain([("the output", &output.geometry)]) {
            let what = format_args!("the number of elements that {name} spans");
            check_at_most(OP, what, geometry.span() as u128, MAX_ELEMENTS)?;
        }
        let problem = attention::Attention {
            dtype,
            inputs: self.inputs.each_ref().map(|input| input.0.view.desc()),
            mask: self.mask.as_ref().map(|mask| (mask.dtype(), mask.0.view.desc())),
            output,
            scale: self.scale.unwrap_or((key_size.max(1) as f64).sqrt().recip()).to_bits(),
            is_causal: self.is_causal,
        };
        let plan = self.scope.plan(&problem, &mut self.plan)?;
        let mut spec = TaskSpec::new(&self.scope, OP);
        inputs().for_each(|(name, input)| spec.reads(name, input));
        self.target.admit(&mut spec, dtype, &output, Body::planned(plan), caller)
    }
}
