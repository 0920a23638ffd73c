//! Which part of its buffer a view covers.

use std::cmp::Reverse;
use std::ops::Range;

use gpulanes_device::{Access, Dims, Geometry, MAX_RANK, prefetch};
use smallvec::{SmallVec, smallvec};
use tinyvec::ArrayVec;

use super::area::Area;

/// A view that is not a box is tracked as its contiguous runs, up to this many. With more runs, it
/// counts as all the memory from its first element to its last.
const MAX_RUNS: usize = if cfg!(test) { 4 } else { 256 };

/// A buffer's extents from outermost to innermost in memory, leaving out extents of one.
pub(crate) struct Frame(Area);

/// Disjoint boxes that cover a view.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub(super) areas: SmallVec<[Area; 1]>,
    /// Whether the boxes cover nothing but the view. Only a slice of a reshaped view can be
    /// inexact.
    pub(super) exact: bool,
}

impl Frame {
    /// The frame of a new, dense tensor.
    pub(crate) fn of(Geometry { dims, strides }: &Geometry) -> Self {
        let mut axes = ArrayVec::<[_; MAX_RANK]>::new();
        for (&dim, &stride) in dims.iter().zip(strides).filter(|(dim, _)| **dim != 1) {
            axes.push((stride, dim));
        }
        axes.sort_unstable_by_key(|&(stride, _)| Reverse(stride));
        Self(Area::new(axes.iter().map(|&(_, dim)| 0..dim)))
    }

    pub(crate) fn whole(&self) -> Footprint {
        let areas = match self.0.volume() {
            0 => SmallVec::new(),
            _ => SmallVec::from_buf([self.0.clone()]),
        };
        Footprint { areas, exact: true }
    }

    /// The offset, geometry and footprint of a view of each box.
    pub(crate) fn views(
        &self,
        footprint: Footprint,
    ) -> impl Iterator<Item = (usize, Geometry, Footprint)> {
        let strides = Geometry::contiguous(&self.extents()).strides;
        footprint.areas.into_iter().map(move |area| {
            let offset = area.0.iter().zip(&strides).map(|(range, stride)| range.0 * stride).sum();
            let dims = area.0.iter().map(|(start, end)| end - start).collect();
            (offset, Geometry { dims, strides }, Footprint { areas: smallvec![area], exact: true })
        })
    }

    fn extents(&self) -> Dims {
        self.0.0.iter().map(|&(_, end)| end).collect()
    }

    /// The footprint of a view that starts `offset` elements into the buffer.
    pub(crate) fn footprint(&self, offset: usize, geometry: &Geometry) -> Footprint {
        let mut areas = SmallVec::new();
        if geometry.is_empty() {
            return Footprint { areas, exact: true };
        }
        if let Some(area) = self.as_box(offset, geometry) {
            let areas = smallvec![area];
            return Footprint { areas, exact: true };
        }
        let runs = runs(offset, geometry);
        let exact = runs.is_some();
        let (starts, len) = runs.unwrap_or_else(|| (vec![offset], geometry.span()));
        for start in starts {
            self.cover(&mut Vec::new(), start..start + len, &mut areas);
        }
        Footprint { areas, exact }
    }

    /// The box from the view's first element to its last, if the view covers exactly that box.
    fn as_box(&self, offset: usize, geometry: &Geometry) -> Option<Area> {
        let mut between = Geometry::contiguous(&self.extents());
        let last = offset + geometry.span() - 1;
        let mut ranges = SmallVec::<[_; MAX_RANK]>::new();
        for (extent, stride) in between.dims.iter_mut().zip(&between.strides) {
            let (start, end) = (offset / stride % *extent, last / stride % *extent + 1);
            *extent = end.checked_sub(start).filter(|&extent| extent > 0)?;
            ranges.push(start..end);
        }
        between.same_offsets(geometry).then(|| Area::new(ranges))
    }

    /// Adds boxes that cover exactly the offsets `span` within the sub-tensor at the indices
    /// `outer`.
    fn cover(
        &self,
        outer: &mut Vec<Range<usize>>,
        span: Range<usize>,
        areas: &mut SmallVec<[Area; 1]>,
    ) {
        if span.is_empty() {
            return;
        }
        let inner = &self.extents()[outer.len() + 1..];
        let slab: usize = inner.iter().product();
        let (first, last) = (span.start / slab, (span.end - 1) / slab);
        let whole = span.start.div_ceil(slab)..span.end / slab;
        if !whole.is_empty() {
            let inner = inner.iter().map(|&extent| 0..extent);
            areas.push(Area::new(outer.iter().cloned().chain([whole.clone()]).chain(inner)));
        }
        let ends = std::iter::once(first).chain((last != first).then_some(last));
        for index in ends.filter(|index| !whole.contains(index)) {
            let start = index * slab;
            outer.push(index..index + 1);
            self.cover(outer, span.start.saturating_sub(start)..slab.min(span.end - start), areas);
            outer.pop();
        }
    }
}

/// The starts of a view's contiguous runs and their common length, unless there are too many.
fn runs(offset: usize, Geometry { dims, strides }: &Geometry) -> Option<(Vec<usize>, usize)> {
    let mut axes: Vec<_> = strides.iter().zip(dims).filter(|(_, dim)| **dim > 1).collect();
    axes.sort_unstable();
    let (mut starts, mut len) = (vec![offset], 1);
    for (&stride, &dim) in axes {
        if stride == len {
            len *= dim;
        } else if starts.len() * dim <= MAX_RUNS {
            starts = (0..dim).flat_map(|i| starts.iter().map(move |at| at + i * stride)).collect();
        } else {
            return None;
        }
    }
    Some((starts, len))
}

impl Footprint {
    /// Prefetches the reference count of the first box, which each new history entry increments.
    pub(crate) fn prefetch(&self) {
        self.areas.first().into_iter().for_each(|area| prefetch(&area.0[..0]));
    }

    /// Whether a task with this access depends on the elements' earlier contents. An inexact write
    /// counts as the writer of the gaps in its view too, so it inherits any error that they hold.
    pub(crate) fn is_read_by(&self, access: Access) -> bool {
        access != Access::Overwrite || !self.exact
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.areas.iter().map(Area::volume).sum()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        other.areas.iter().any(|area| self.overlap_len(area) > 0)
    }

    /// How many of the footprint's elements are in `area`.
    pub(super) fn overlap_len(&self, area: &Area) -> usize {
        self.areas.iter().map(|own| own.overlap_len(area)).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn offsets(offset: usize, geometry: &Geometry) -> Vec<usize> {
        let axes = geometry.dims.iter().zip(&geometry.strides);
        axes.fold(vec![offset], |offsets, (&dim, &stride)| {
            offsets.iter().flat_map(|at| (0..dim).map(move |i| at + i * stride)).collect()
        })
    }

    fn covered(frame: &Frame, footprint: &Footprint) -> Vec<usize> {
        frame
            .views(footprint.clone())
            .flat_map(|(offset, geometry, _)| offsets(offset, &geometry))
            .collect()
    }

    #[test]
    fn channel_slices_of_a_channels_last_tensor_do_not_overlap() {
        let mut geometry = Geometry::channels_last(&[2, 8, 3, 3]);
        let frame = Frame::of(&geometry);
        geometry.dims[1] = 4;
        let [low, middle, high] = [0, 2, 4].map(|offset| frame.footprint(offset, &geometry));
        assert!(
            low.exact && !low.overlaps(&high) && middle.overlaps(&low) && middle.overlaps(&high)
        );
    }

    proptest! {
        #[test]
        fn a_footprint_covers_its_view_and_an_exact_one_nothing_else(
            dims in prop::collection::vec(1..5usize, 1..5),
            steps in prop::collection::vec((0..3u8, 0..64usize, 0..64usize), 0..8),
        ) {
            let (mut offset, mut view) = (0, Geometry::channels_last(&dims));
            let frame = Frame::of(&view);
            for (kind, a, b) in steps {
                let (axis, other) = (a % view.dims.len(), b % view.dims.len());
                if kind == 0 {
                    let start = b % view.dims[axis];
                    offset += start * view.strides[axis];
                    view.dims[axis] = 1 + a % (view.dims[axis] - start);
                } else if kind == 1 {
                    view.dims.swap(axis, other);
                    view.strides.swap(axis, other);
                } else if let Some(rows) = (1 + a % 6..=view.len()).find(|&n| view.len() % n == 0)
                    && let Some(reshaped) = view.reshaped(&[rows, 1, view.len() / rows])
                {
                    prop_assert_eq!(offsets(0, &reshaped), offsets(0, &view));
                    view = reshaped;
                }
            }
            let footprint = frame.footprint(offset, &view);
            let listed = covered(&frame, &footprint);
            let (boxes, view) = (BTreeSet::from_iter(listed.clone()), BTreeSet::from_iter(offsets(offset, &view)));
            prop_assert_eq!(listed.len(), boxes.len());
            prop_assert!(boxes.is_superset(&view));
            prop_assert_eq!(footprint.exact, boxes == view);
        }
    }
}
