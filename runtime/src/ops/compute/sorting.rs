//! The greatest or the least elements along an axis.

use gpulanes_device::{Access, dims_of};

use super::assembly::Assembly;
use crate::ops::target::Target;
use crate::submit::{AttemptError, Caller, Work, submit_methods};
use crate::{DType, Error, Layout, Scope, Tensor};

impl Scope {
    /// Finds the `k` greatest elements along `axis`, from the greatest down. With `k` as the axis's extent, it sorts.
    ///
    /// ```
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = gpulanes::Runtime::builder().build()?;
    /// let top = rt.top_k(&rt.upload([2f32, 7.0, 1.0, 7.0], [4])?, 0, 3).submit()?;
    /// assert_eq!(top.values.read::<f32>().wait()?, [7.0, 7.0, 2.0]);
    /// assert_eq!(top.indices.read::<i64>().wait()?, [1, 3, 0]);
    /// # Ok(()) }
    /// ```
    ///
    /// It takes any dtype. Equal elements keep their order, and NaN is greater than any number.
    pub fn top_k(&self, x: &Tensor, axis: usize, k: usize) -> TopK {
        TopK { scope: self.clone(), x: x.clone(), axis, k, is_descending: true }
    }
}

/// A search for the greatest elements. See [`Scope::top_k`].
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is submitted"]
pub struct TopK {
    scope: Scope,
    x: Tensor,
    axis: usize,
    k: usize,
    is_descending: bool,
}

/// The outputs of [`Scope::top_k`], which are row-major and have an extent of `k` along the axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopKOutput {
    /// The elements.
    pub values: Tensor,
    /// The index of each along the axis, in `i64`.
    pub indices: Tensor,
}

impl TopK {
    /// Finds the least elements instead, from the least up.
    pub fn smallest(self) -> Self {
        Self { is_descending: false, ..self }
    }

    submit_methods!(TopKOutput);
}

impl Work for TopK {
    type Output = TopKOutput;

    fn scope(&self) -> &Scope {
        &self.scope
    }

    fn attempt(&mut self, caller: Caller) -> Result<TopKOutput, AttemptError> {
        let (mut task, Self { x, k, .. }) = (Assembly::new(&self.scope, "top_k"), &*self);
        let (axis, mut shape) = (x.checked_axis(task.op, self.axis)?, dims_of(x.shape()));
        if std::mem::replace(&mut shape[axis], *k) < *k {
            let problem =
                format_args!("{:?} has fewer than {k} elements along axis {axis}", x.shape());
            return Err(Error::shape(task.op, problem).into());
        }
        let from = task.disjoint("the input", x, Access::Read);
        let [values, indices] = [x.dtype(), DType::I64]
            .map(|dtype| task.plain_output(&Target::default(), dtype, &shape, Layout::RowMajor));
        task.passes.sort(from, axis, self.is_descending, [values?, indices?]);
        let [values, indices] = task.admit(caller)?.map(|it| it.expect("no output is skipped"));
        Ok(TopKOutput { values, indices })
    }
}
