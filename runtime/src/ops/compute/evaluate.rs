//! An expression as one task and one kernel.

use gpulanes_device::ops::map_reduce::{Formula, Source};

use super::Compute;
use crate::ops::expression::{Expr, check_broadcast};
use crate::shape::{self, Unchecked};
use crate::{DType, Error, Layout, Scope};

impl Scope {
    /// Computes `expression` for each element of an output of this `dtype` and `shape`, to which its
    /// tensors broadcast.
    ///
    /// ```
    /// use gpulanes::{DType, Runtime, ops::Expr};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let x = Expr::from(&rt.upload([-4f32, 0.0, 1.5, 4.0], [4])?);
    /// let hard_swish = (x.clone() + 3.0).max(0.0).min(6.0) * x / 6.0;
    /// let y = rt.evaluate(hard_swish, DType::F32, [4]).submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [0.0, 0.0, 1.125, 4.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// The tensors may differ in dtype, and the result is converted as by [`cast`](Self::cast).
    ///
    /// It computes exactly, in integers of 64 bits that wrap, if no tensor and not the output is a float,
    /// all numbers are whole, and no operation can give a fraction. Only the last operation may then be `/` or `pow`,
    /// which truncate. Those integers are unsigned if a tensor is `u64`.
    ///
    /// Otherwise it computes in `f64` if a tensor or the output is `f64` or an integer of 32 bits or more, and
    /// else in `f32` at least.
    ///
    /// A GPU compiles a kernel for each new expression. Expressions that differ only in their numbers
    /// share one, unless such a number is an exponent, 0, 1 or -1.
    pub fn evaluate(
        &self,
        expression: impl Into<Expr>,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Compute {
        const OP: &str = "evaluate";
        let (expression, shape) = (expression.into(), Unchecked::from(shape.as_ref()));
        let parts = match expression.reads_result() {
            true => Err(Error::setting(OP, "the argument of an epilogue means nothing outside it")),
            false => expression.numbered(OP, 0, Expr::MOST_TENSORS),
        };
        let parts =
            parts.map(|(it, tensors)| (Formula::of_expression(tensors.len(), &it), tensors));
        Compute::new(self, OP, move |task, target| {
            let (formula, tensors) = parts.as_ref().map_err(Error::clone)?;
            shape::check(OP, &shape)?;
            let mut sources = Vec::<Source>::new();
            for tensor in tensors {
                check_broadcast(OP, tensor, &shape)?;
                sources.push(task.any_input("a tensor of the expression", tensor).into());
            }
            let model = tensors.iter().find(|tensor| tensor.shape() == &shape[..]);
            let layout = model.map_or(Layout::RowMajor, |it| Layout::following(it.geometry()));
            let output = task.output(target, dtype, &shape, layout)?;
            task.passes.map_expression(formula, &shape, &sources, output);
            Ok(())
        })
    }
}
