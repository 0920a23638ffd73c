//! Ops that move elements of any dtype. Only a scatter may write over an input.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::{Access, dims_of};

use super::assembly::dims;
use super::{Combine, Compute};
use crate::error::{check_dtype, check_indices};
use crate::ops::expression::check_broadcast;
use crate::shape::Unchecked;
use crate::submit::Name;
use crate::{Error, Layout, Scope, Tensor};

impl Scope {
    /// Joins tensors that differ only along `axis`. A new output has the first one's layout.
    pub fn concat<'a>(&self, parts: impl IntoIterator<Item = &'a Tensor>, axis: usize) -> Compute {
        let parts: Vec<_> = parts.into_iter().cloned().collect();
        Compute::new(self, "concat", move |task, target| {
            let first =
                parts.first().ok_or_else(|| Error::setting(task.op, "there is nothing to join"))?;
            let (axis, mut shape, mut total) =
                (first.checked_axis(task.op, axis)?, dims_of(first.shape()), 0usize);
            for (index, part) in parts.iter().enumerate() {
                shape[axis] = part.shape().get(axis).copied().unwrap_or(first.shape()[axis]);
                part.expect(task.op, Name::Input(index), first.dtype(), &shape)?;
                total = total.saturating_add(shape[axis]);
            }
            shape[axis] = total;
            let (mut joined, mut start) = (
                task.output(target, first.dtype(), &shape, Layout::following(first.geometry()))?,
                0,
            );
            let whole = joined.place;
            for (index, part) in parts.iter().enumerate() {
                let from = task.disjoint(Name::Input(index), part, Access::Read);
                joined.place = whole.narrow(axis, start, part.shape()[axis]);
                task.passes.copy(from, joined);
                start += part.shape()[axis];
            }
            Ok(())
        })
    }

    /// Pads `x` with `value`. `widths` says how many elements to add before and after it along each
    /// axis.
    pub fn pad(
        &self,
        x: &Tensor,
        widths: impl AsRef<[[usize; 2]]>,
        value: impl Into<f64>,
    ) -> Compute {
        let (x, widths, value) = (x.clone(), widths.as_ref().to_vec(), value.into());
        Compute::new(self, "pad", move |task, target| {
            if widths.len() != x.shape().len() {
                return Err(Error::shape(
                    task.op,
                    format_args!("{widths:?} are not the widths for each axis of {:?}", x.shape()),
                ));
            }
            let padded = |(&dim, &[before, after]): (&usize, &[usize; 2])| {
                dim.saturating_add(before).saturating_add(after)
            };
            let shape: Unchecked = x.shape().iter().zip(&widths).map(padded).collect();
            let from = task.disjoint("the input", &x, Access::Read);
            let mut rest =
                task.output(target, x.dtype(), &shape, Layout::following(x.geometry()))?;
            for (axis, (&dim, &[before, after])) in x.shape().iter().zip(&widths).enumerate() {
                for (start, len) in [(0, before), (before + dim, after)] {
                    let mut border = rest;
                    border.place = rest.place.narrow(axis, start, len);
                    task.passes.map(
                        &f::CONVERT,
                        dims(&border.place),
                        &[value.into()],
                        &[Some(border)],
                    );
                }
                rest.place = rest.place.narrow(axis, before, dim);
            }
            task.passes.copy(from, rest);
            Ok(())
        })
    }

    /// Picks slices of `x` along `axis`, by `indices` in `i64` or `i32`. In the result, the axes of
    /// `indices` take the place of `axis`.
    ///
    /// A negative index counts from the end. One that is out of range yields NaN, or zero if `x` has no floats.
    pub fn gather(&self, x: &Tensor, axis: usize, indices: &Tensor) -> Compute {
        let (x, indices) = (x.clone(), indices.clone());
        Compute::new(self, "gather", move |task, target| {
            check_indices(task.op, indices.dtype())?;
            let (before, rest) = x.shape().split_at(x.checked_axis(task.op, axis)?);
            let shape = [before, indices.shape(), &rest[1..]].concat();
            let (from, picks) = (
                task.disjoint("the input", &x, Access::Read),
                task.disjoint("the tensor of indices", &indices, Access::Read),
            );
            let to = task.output(target, x.dtype(), &shape, Layout::RowMajor)?;
            task.passes.gather(from, axis, picks, to);
            Ok(())
        })
    }

    /// Copies `x`, and combines each of the `updates` with one element of the copy: the one at the update's index
    /// along `axis`, and at the update's own position along the other axes.
    ///
    /// ```
    /// use gpulanes::{Runtime, ops::Combine};
    ///
    /// # fn main() -> Result<(), gpulanes::Error> {
    /// let rt = Runtime::builder().build()?;
    /// let (counts, ones) = (rt.upload([0i32; 4], [4])?, rt.upload([1i32; 5], [5])?);
    /// let bins = rt.upload([3i64, 0, 3, 1, -1], [5])?;
    /// let counts = rt.scatter(&counts, 0, &bins, &ones, Combine::Add).submit()?;
    /// assert_eq!(counts.read::<i32>().wait()?, [1, 1, 0, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// `indices` are `i64` or `i32`, and broadcast to the updates, so indices of `[n, 1]` write whole rows. A negative
    /// index counts from the end, and the update of one that is out of range is dropped. Several updates of one element
    /// are applied in their order. If the output is `x`, nothing is copied. It cannot accumulate.
    pub fn scatter(
        &self,
        x: &Tensor,
        axis: usize,
        indices: &Tensor,
        updates: &Tensor,
        combine: Combine,
    ) -> Compute {
        let (x, indices, updates) = (x.clone(), indices.clone(), updates.clone());
        Compute::new(self, "scatter", move |task, target| {
            let (op, shape, own) = (task.op, x.shape(), updates.shape());
            let axis = x.checked_axis(op, axis)?;
            check_indices(op, indices.dtype())?;
            check_dtype(op, "the tensor of updates", updates.dtype(), x.dtype())?;
            let fits = |other: usize| other == axis || own[other] <= shape[other];
            if own.len() != shape.len() || !(0..own.len()).all(fits) {
                let problem =
                    format_args!("the updates {own:?} do not fit {shape:?} beside axis {axis}");
                return Err(Error::shape(op, problem));
            }
            check_broadcast(op, &indices, own)?;
            let from = task.any_input("the input", &x);
            let operands =
                [("the tensor of indices", &indices), ("the tensor of updates", &updates)]
                    .map(|(name, tensor)| task.disjoint(name, tensor, Access::Read));
            let to =
                task.plain_output(target, x.dtype(), shape, Layout::following(x.geometry()))?;
            if !target.given.as_ref().is_some_and(|output| output.is_same_view(&x)) {
                task.passes.copy(from, to.sink());
            }
            task.passes.scatter(to, axis, operands, combine);
            Ok(())
        })
    }
}
