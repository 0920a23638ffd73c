//! Views as lines along their last axis.

use crate::tensor::{Geometry, MAX_RANK, View, Walk};

/// The lines of `N` views that agree in all other axes, counted in row-major order. `lines.cuh` has the
/// same layout.
#[repr(C)]
pub(super) struct Lines<const N: usize> {
    addresses: [usize; N],
    /// The stride of each view along its lines.
    pub(super) steps: [usize; N],
    pub(super) count: usize,
    rank: usize,
    /// The other axes, innermost first.
    extents: [usize; MAX_RANK],
    strides: [[usize; N]; MAX_RANK],
}

impl<const N: usize> Lines<N> {
    pub(super) fn of(views: [&View; N]) -> Self {
        let mut outer = views.map(|view| view.geometry);
        let steps = outer.each_mut().map(|Geometry { dims, strides }| {
            dims.pop().and(strides.pop()).expect("each view has an axis")
        });
        let walk = Walk::logical(outer.each_ref());
        let (mut extents, mut strides) = ([1; MAX_RANK], [[0; N]; MAX_RANK]);
        for (index, axis) in walk.axes.iter().rev().enumerate() {
            (extents[index], strides[index]) = (axis.extent, axis.strides);
        }
        let (addresses, count) = (views.map(|view| view.address), outer[0].len());
        Self { addresses, steps, count, rank: walk.axes.len(), extents, strides }
    }
}

/// The number of elements in each line.
pub(super) fn line_len(geometry: &Geometry) -> usize {
    geometry.dims[geometry.dims.len() - 1]
}
