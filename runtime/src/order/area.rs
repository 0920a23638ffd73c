//! Boxes, which are the rectangular sets of a buffer's elements that accesses are tracked in.

use std::ops::Range;
use std::sync::Arc;

/// A box: a start and an end along each axis of a frame. It is never empty.
///
/// A view shares its boxes with the history entries of its tasks, which keeps the entries small.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Area(pub(super) Arc<[(usize, usize)]>);

impl Area {
    pub(super) fn new(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self(ranges.into_iter().map(|range| (range.start, range.end)).collect())
    }

    pub(super) fn volume(&self) -> usize {
        self.0.iter().map(|(start, end)| end - start).product()
    }

    /// How many elements are in both boxes.
    pub(super) fn overlap_len(&self, other: &Self) -> usize {
        let axes = self.0.iter().zip(&*other.0);
        axes.map(|(a, b)| a.1.min(b.1).saturating_sub(a.0.max(b.0))).product()
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        self.ptr_eq(other) || self.0.iter().zip(&*other.0).all(|(a, b)| a.0 <= b.0 && b.1 <= a.1)
    }

    /// Whether both are the same allocation, which is a quick way to find most equal boxes.
    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Passes to `keep` disjoint boxes that cover this box without `hole`. The two must overlap.
    pub(super) fn subtract(mut self, hole: &Self, mut keep: impl FnMut(Self)) {
        if hole.contains(&self) {
            return;
        }
        for (axis, &(hole_start, hole_end)) in hole.0.iter().enumerate() {
            let (start, end) = self.0[axis];
            for side in [(start, hole_start), (hole_end, end)] {
                if side.0 < side.1 {
                    let mut piece = self.clone();
                    *piece.along(axis) = side;
                    keep(piece);
                }
            }
            *self.along(axis) = (start.max(hole_start), end.min(hole_end));
        }
    }

    /// Extends this box by `next` if that continues it along `axis`, and returns whether it did.
    pub(super) fn merge(&mut self, next: &Self, axis: usize) -> bool {
        let mut axes = self.0.iter().zip(&*next.0).enumerate();
        let continues = axes.all(|(index, (a, b))| if index == axis { a.1 == b.0 } else { a == b });
        if continues {
            self.along(axis).1 = next.0[axis].1;
        }
        continues
    }

    fn along(&mut self, axis: usize) -> &mut (usize, usize) {
        &mut Arc::make_mut(&mut self.0)[axis]
    }
}
