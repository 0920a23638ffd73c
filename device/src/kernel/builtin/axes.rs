//! How the built-in kernels step through their views.

use bytemuck::{Pod, Zeroable};

use crate::kernel::divisor::Divisor;
use crate::tensor::{DType, MAX_RANK, Walk};

pub(super) const THREADS: usize = 256;
/// The bytes of the widest access that a thread can make.
pub(super) const PACKET: usize = 16;
/// A GPU runs about this many threads at once. In a larger copy each thread takes up to `BATCH`
/// elements, since a single narrow load for each thread cannot keep the memory busy.
pub(super) const RESIDENT_THREADS: usize = 1 << 18;
pub(super) const BATCH: usize = 4;

/// The axes of a [`Walk`] in the layout that the kernels take, innermost axis first.
#[derive(Clone, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Axes<const N: usize> {
    rank: usize,
    extents: [usize; MAX_RANK],
    strides: [[usize; N]; MAX_RANK],
}

impl<const N: usize> Axes<N> {
    pub(super) fn new(walk: &Walk<N>) -> Self {
        let mut axes =
            Self { rank: walk.axes.len(), extents: [1; MAX_RANK], strides: [[0; N]; MAX_RANK] };
        for (index, axis) in walk.axes.iter().rev().enumerate() {
            (axes.extents[index], axes.strides[index]) = (axis.extent, axis.strides);
        }
        axes
    }

    /// Converts the extents and strides from elements to packets, if every view consists of whole,
    /// aligned packets. Returns whether it did.
    pub(super) fn pack(&mut self, addresses: [usize; N], dtype: DType) -> bool {
        let width = PACKET / dtype.size();
        let [inner, outer @ ..] = &mut self.strides;
        let outer = outer.as_flattened_mut();
        let whole = *inner == [1; N]
            && self.extents[0].is_multiple_of(width)
            && outer.iter().all(|stride| stride.is_multiple_of(width))
            && addresses.iter().all(|address| address.is_multiple_of(PACKET));
        if whole {
            self.extents[0] /= width;
            outer.iter_mut().for_each(|stride| *stride /= width);
        }
        whole
    }

    /// Whether every view has its elements one after another, in the order of the walk.
    pub(super) fn is_flat(&self) -> bool {
        self.rank == 1 && self.strides[0] == [1; N]
    }

    pub(super) fn count(&self) -> usize {
        self.extents.iter().product()
    }
}

/// The axes of a copy in 32 bits. The default has no axes, which tells the kernel not to use them.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SmallAxes {
    rank: u32,
    extents: [Divisor; MAX_RANK],
    strides: [[u32; 2]; MAX_RANK],
}

impl SmallAxes {
    /// Returns `None` unless every index and offset fits 31 bits.
    pub(super) fn new(axes: &Axes<2>) -> Option<Self> {
        let fits = |number: usize| (1..=i32::MAX as usize).contains(&number);
        let span = |view: usize| {
            let reach = |(extent, strides): (&usize, &[usize; 2])| (extent - 1) * strides[view];
            1 + axes.extents.iter().zip(&axes.strides).map(reach).sum::<usize>()
        };
        (fits(axes.count()) && fits(span(0)) && fits(span(1))).then(|| Self {
            rank: axes.rank as u32,
            extents: axes.extents.map(Divisor::new),
            strides: axes.strides.map(|strides| strides.map(|stride| stride as u32)),
        })
    }
}
