//! The steps that sort, scan and index by data. Callers have checked that the axes they pass exist.

use gpulanes::ops::{Combine, RoiPooling};

use super::builder::Value;
use super::step::Op;
use super::value::common_type;
use crate::element::ElementType;
use crate::error::{Result, invalid, require};

impl<'a> Value<'a> {
    /// Converts integers to one of the types that the runtime takes as indices.
    pub(super) fn as_indices(self) -> Result<Self> {
        Ok(if self.element() == ElementType::I32 { self } else { self.as_i64()? })
    }

    pub(crate) fn as_i64(self) -> Result<Self> {
        let kind = self.element();
        require!(kind.is_integer(), "its indices are {kind}, but must be integers");
        Ok(self.typed(ElementType::I64))
    }

    /// Each element's position along `axis`, in a shape that broadcasts to this one.
    pub(crate) fn positions(self, axis: usize) -> Result<Self> {
        self.builder.counting(self.shape()[axis])?.trailing(self.rank() - axis - 1)
    }

    /// Fails if the host has these indices, and one is out of range for an axis of this `extent`.
    fn check_indices(self, extent: usize) -> Result<()> {
        let Some(known) = self.known() else { return Ok(()) };
        self.builder.count_host_work(known.len())?;
        let range = -(extent as f64)..extent as f64;
        match known.numbers().into_iter().find(|index| !range.contains(index)) {
            Some(index) => Err(invalid!("an axis of extent {extent} has no index {index}")),
            None => Ok(()),
        }
    }

    /// The row-major offsets of the positions that `indices` has for each of the `extents`. A negative index counts
    /// from the end. If one is out of range, so is the offset.
    pub(crate) fn offsets(indices: &[Self], extents: &[usize]) -> Result<Self> {
        if let [only] = indices {
            return only.as_i64();
        }
        let builder = indices[0].builder;
        let mut offset = builder.full(ElementType::I64, &[], 0.0)?;
        let mut is_inside = builder.full(ElementType::Bool, &[], 1.0)?;
        for (index, &extent) in indices.iter().zip(extents) {
            let index = index.as_i64()?;
            index.check_indices(extent)?;
            let index = index.less(0.0).select(index + extent as f64, index);
            let fits = (!index.less(0.0)).min(index.less(extent as f64));
            (offset, is_inside) = (offset * extent as f64 + index, is_inside.min(fits));
        }
        Ok(is_inside.select(offset, extents.iter().product::<usize>() as f64))
    }

    /// Picks an element for each of the `indices`: the one at that index along `axis`, and at the index's own
    /// position along the other axes.
    pub(crate) fn gather_elements(self, axis: usize, indices: Self) -> Result<Self> {
        let (dims, shape) = (self.shape(), indices.shape());
        let fits = |other: usize| other == axis || shape[other] <= dims[other];
        require!(
            shape.len() == dims.len() && (0..dims.len()).all(fits),
            "its indices {shape:?} do not fit {dims:?} beside axis {axis}"
        );
        let mut others = (0..dims.len()).filter(|&other| other != axis);
        let x = others.try_fold(self, |x, other| x.narrow(other, 0, shape[other]))?.flattened()?;
        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product());
        if outer * inner == 1 {
            return x.gather(0, indices);
        }
        let indices = indices.reshape(&[outer, shape[axis], inner])?;
        let along = [indices.positions(0)?, indices, indices.positions(2)?];
        x.gather(0, Self::offsets(&along, &[outer, dims[axis], inner])?)?.reshape(&shape)
    }

    /// See [`gpulanes::Scope::scatter`].
    pub(crate) fn scatter(
        self,
        axis: usize,
        indices: Self,
        updates: Self,
        combine: Combine,
    ) -> Result<Self> {
        let (dims, shape, element) =
            (self.shape(), updates.shape(), common_type(&[self, updates])?);
        let fits = |other: usize| other == axis || shape[other] <= dims[other];
        require!(
            shape.len() == dims.len() && (0..dims.len()).all(fits) && indices.rank() == dims.len(),
            "its indices {:?} and its updates {shape:?} do not fit {dims:?} beside axis {axis}",
            indices.shape()
        );
        indices.expand(&shape)?;
        indices.check_indices(dims[axis])?;
        let inputs = [self.typed(element), indices.as_indices()?, updates.typed(element)];
        self.builder.add(Op::Scatter(axis, combine), &inputs, element, &dims)
    }

    pub(crate) fn cumsum(self, axis: usize) -> Result<Self> {
        require!(self.element() != ElementType::Bool, "it cannot add booleans");
        self.builder.add(Op::CumSum(axis), &[self], self.element(), &self.shape())
    }

    /// The indices of the first `count` elements along `axis` after a stable sort.
    pub(crate) fn sorting_indices(
        self,
        axis: usize,
        count: usize,
        is_descending: bool,
    ) -> Result<Self> {
        let mut shape = self.shape();
        require!(
            count <= shape[axis],
            "{shape:?} has fewer than {count} elements along axis {axis}"
        );
        shape[axis] = count;
        self.builder.add(Op::TopK { axis, is_descending }, &[self], ElementType::I64, &shape)
    }

    /// See [`gpulanes::Scope::non_max_suppression`].
    pub(crate) fn suppress(
        self,
        scores: Self,
        [max_overlap, min_score]: [f64; 2],
        limit: usize,
    ) -> Result<Self> {
        let (boxes, shape) = (self.shape(), scores.shape());
        require!(
            shape.len() == 3 && boxes == [shape[0], shape[2], 4],
            "its boxes {boxes:?} and its scores {shape:?} do not fit together"
        );
        let (op, inputs) =
            (Op::Suppress { max_overlap, min_score }, [self, scores].map(Self::as_floats));
        self.builder.add(op, &inputs, ElementType::I64, &[shape[0], shape[1], limit.min(shape[2])])
    }

    /// See [`gpulanes::Scope::roi_align`]. The result has this `shape`.
    pub(crate) fn roi_align(
        self,
        [regions, images]: [Self; 2],
        pooling: RoiPooling,
        shape: &[usize],
    ) -> Result<Self> {
        let inputs = [self.as_floats(), regions.as_floats(), images.as_i64()?];
        self.builder.add(Op::RoiAlign(pooling), &inputs, inputs[0].element(), shape)
    }

    /// Draws `float32` numbers from this seed and counter.
    pub(crate) fn random(self, is_normal: bool, shape: &[usize]) -> Result<Self> {
        self.builder.add(Op::Random { is_normal }, &[self], ElementType::F32, shape)
    }
}
