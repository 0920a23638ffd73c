//! Resampling along axes by tables of indices and weights.

use gpulanes_device::Access;
use gpulanes_device::ops::map_reduce::Resampling;

use super::Compute;
use crate::error::{check_at_most, check_dtype, check_float};
use crate::shape::Unchecked;
use crate::{DType, Error, Layout, Scope, Tensor};

/// The kernel's offsets have 32 bits.
const MAX_ELEMENTS: usize = i32::MAX as usize;

impl Scope {
    /// Resamples one or two axes of `x` in one kernel, which is how images are resized. Each axis comes
    /// with `indices` in `i64` and `weights` in `f32`, both `[taps, outputs]`. Along that axis, output
    /// `i` is the sum over all taps of `weights[tap, i] · x[indices[tap, i]]`.
    ///
    /// ```
    /// use gpulanes::Runtime;
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let x = rt.upload([2f32, 4.0], [2])?;
    /// let indices = rt.upload([0i64, 0, 1, 0, 1, 1], [2, 3])?;
    /// let weights = rt.upload([0.5f32; 6], [2, 3])?;
    /// let y = rt.resample(&x, [(0, &indices, &weights)]).submit()?;
    /// assert_eq!(y.read::<f32>().wait()?, [2.0, 3.0, 4.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// An index that is negative or too large yields NaN. The output must not overlap an input.
    pub fn resample<'a>(
        &self,
        x: &Tensor,
        axes: impl IntoIterator<Item = (usize, &'a Tensor, &'a Tensor)>,
    ) -> Compute {
        let owned = |(axis, indices, weights): (usize, &Tensor, &Tensor)| {
            (axis, indices.clone(), weights.clone())
        };
        let (x, axes) = (x.clone(), Vec::from_iter(axes.into_iter().map(owned)));
        Compute::new(self, "resample", move |task, target| {
            let (op, numbers) = (task.op, Vec::from_iter(axes.iter().map(|(axis, ..)| *axis)));
            check_float(op, "the input", x.dtype())?;
            if !(1..=2).contains(&axes.len()) {
                return Err(Error::setting(
                    op,
                    format_args!("it takes one or two axes, not {numbers:?}"),
                ));
            }
            let from = task.disjoint("the input", &x, Access::Read);
            task.reduced(&from, &numbers)?;
            let (mut shape, mut tables) = (Unchecked::from(x.shape()), Vec::new());
            for (axis, indices, weights) in &axes {
                check_dtype(op, "a tensor of indices", indices.dtype(), DType::I64)?;
                let &[1..=usize::MAX, outputs] = indices.shape() else {
                    let problem = format_args!(
                        "the indices are {:?}, but [taps, outputs] with a tap is needed",
                        indices.shape()
                    );
                    return Err(Error::shape(op, problem));
                };
                weights.expect(op, "a tensor of weights", DType::F32, indices.shape())?;
                shape[*axis] = outputs;
                let indices = task.disjoint("a tensor of indices", indices, Access::Read);
                let weights = task.disjoint("a tensor of weights", weights, Access::Read);
                tables.push(Resampling { axis: *axis, indices, weights });
            }
            let to = task.output(target, x.dtype(), &shape, Layout::following(x.geometry()))?;
            for place in
                tables.iter().flat_map(|it| [it.indices, it.weights]).chain([from, to.place])
            {
                let span = place.geometry().span() as u128;
                check_at_most(
                    op,
                    "the number of elements that an operand spans",
                    span,
                    MAX_ELEMENTS,
                )?;
            }
            task.passes.resample(from, tables, to);
            Ok(())
        })
    }
}
