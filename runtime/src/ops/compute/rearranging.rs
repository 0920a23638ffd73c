//! Ops that move elements of any dtype. None may write over an input.

use gpulanes_device::ops::map_reduce::formulas as f;
use gpulanes_device::{Access, dims_of};

use super::Compute;
use super::assembly::dims;
use crate::error::check_dtype;
use crate::shape::Unchecked;
use crate::submit::Name;
use crate::{DType, Error, Layout, Scope, Tensor};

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

    /// Picks slices of `x` along `axis`, by the `i64` tensor `indices`. In the result, the axes of
    /// `indices` take the place of `axis`.
    ///
    /// A negative index counts from the end. One that is out of range yields NaN, or zero in `i64`.
    pub fn gather(&self, x: &Tensor, axis: usize, indices: &Tensor) -> Compute {
        let (x, indices) = (x.clone(), indices.clone());
        Compute::new(self, "gather", move |task, target| {
            check_dtype(task.op, "the tensor of indices", indices.dtype(), DType::I64)?;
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
}
