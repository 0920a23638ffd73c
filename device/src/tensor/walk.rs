//! Steps through several views of one shape together, with as few axes as their strides allow.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::tensor::{Dims, Geometry, MAX_RANK};

/// One axis of a walk over `N` views.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis<const N: usize> {
    pub(crate) extent: usize,
    pub(crate) strides: [usize; N],
}

/// The axes of a walk, from outermost to innermost. There is at least one.
pub(crate) struct Walk<const N: usize> {
    pub(crate) axes: SmallVec<[Axis<N>; MAX_RANK]>,
}

impl<const N: usize> Walk<N> {
    /// Visits the elements in row-major order of their indices.
    pub(crate) fn logical(views: [&Geometry; N]) -> Self {
        Self::along(views, 0..views[0].dims.len())
    }

    /// Visits the elements in the order in which the first view holds them.
    pub(crate) fn physical(views: [&Geometry; N]) -> Self {
        let mut order: Dims = (0..views[0].dims.len()).collect();
        order.sort_by_key(|&axis| Reverse(views[0].strides[axis]));
        Self::along(views, order.into_iter())
    }

    fn along(views: [&Geometry; N], order: impl Iterator<Item = usize>) -> Self {
        let mut axes = SmallVec::<[Axis<N>; MAX_RANK]>::new();
        for axis in order.filter(|&axis| views[0].dims[axis] != 1) {
            let extent = views[0].dims[axis];
            let strides = views.map(|view| view.strides[axis]);
            match axes.last_mut() {
                Some(outer) if outer.strides == strides.map(|stride| stride * extent) => {
                    outer.extent *= extent;
                    outer.strides = strides;
                }
                _ => axes.push(Axis { extent, strides }),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { extent: 1, strides: [1; N] });
        }
        Self { axes }
    }

    /// Covers `count` elements from element `first` on, as runs along the innermost axis. For each run
    /// it yields the offsets at which the run starts, and its extent and strides.
    pub(crate) fn runs(
        &self,
        mut first: usize,
        count: usize,
    ) -> impl Iterator<Item = ([usize; N], Axis<N>)> {
        let end = first + count;
        let inner = self.axes[self.axes.len() - 1];
        std::iter::from_fn(move || {
            if first == end {
                return None;
            }
            let (mut offsets, mut rest) = ([0; N], first);
            for axis in self.axes.iter().rev() {
                for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                    *offset += rest % axis.extent * stride;
                }
                rest /= axis.extent;
            }
            let extent = (inner.extent - first % inner.extent).min(end - first);
            first += extent;
            Some((offsets, Axis { extent, ..inner }))
        })
    }
}

impl Geometry {
    /// Whether both geometries reach the same offsets, by whatever indices.
    pub fn same_offsets(&self, other: &Self) -> bool {
        Walk::physical([self]).axes == Walk::physical([other]).axes
    }

    /// A geometry that reaches the same offsets in rising order, with the fewest axes.
    pub fn in_memory_order(&self) -> Self {
        let axes = Walk::physical([self]).axes;
        Self {
            dims: axes.iter().map(|axis| axis.extent).collect(),
            strides: axes.iter().map(|axis| axis.strides[0]).collect(),
        }
    }

    /// The same elements in the same row-major order with other extents, if strides can express
    /// that. `dims` must have as many elements.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let mut reshaped = Self::contiguous(dims);
        if self.is_contiguous() {
            return Some(reshaped);
        }
        // Each new axis must lie within one evenly spaced run of the old ones.
        let mut runs = Walk::logical([self]).axes;
        let mut run = runs.pop()?;
        for (&dim, stride) in dims.iter().zip(&mut reshaped.strides).rev() {
            if run.extent == 1 && dim > 1 {
                run = runs.pop()?;
            }
            if !run.extent.is_multiple_of(dim) {
                return None;
            }
            *stride = run.strides[0];
            run.extent /= dim;
            run.strides[0] *= dim;
        }
        Some(reshaped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::dims_of;

    #[test]
    fn equal_layouts_are_flat_only_in_physical_order() {
        let geometry = Geometry::channels_last(&[2, 3, 4, 5]);
        assert_eq!(Walk::physical([&geometry, &geometry]).axes.len(), 1);
        assert_eq!(Walk::logical([&geometry]).axes.len(), 3);
    }

    #[test]
    fn runs_start_and_end_inside_rows() {
        let columns = Geometry { dims: dims_of(&[3, 4]), strides: dims_of(&[10, 2]) };
        let walk = Walk::logical([&columns]);
        let runs: Vec<_> = walk.runs(3, 7).map(|(at, run)| (at[0], run.extent)).collect();
        assert_eq!(runs, [(6, 1), (10, 4), (20, 2)]);
    }
}
