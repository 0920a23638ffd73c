//! Element types, and the layout of elements in device memory.

use std::hash::{Hash, Hasher};

use tinyvec::ArrayVec;

use super::dtype::DType;

/// The most dimensions that a tensor may have.
pub const MAX_RANK: usize = 8;

/// Extents or strides, counted in elements. A submit copies dozens of these, so they are plain data.
pub type Dims = ArrayVec<[usize; MAX_RANK]>;

/// Copies `values` into a [`Dims`].
///
/// # Panics
/// If there are more than [`MAX_RANK`] values.
#[inline]
pub fn dims_of(values: &[usize]) -> Dims {
    let padded = std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0));
    Dims::from_array_len(padded, values.len())
}

/// Logical extents, and the stride of each.
///
/// The product of the non-zero extents fits an `isize`: whoever makes one from a user's numbers
/// checks that first.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Geometry {
    /// The extent of each axis.
    pub dims: Dims,
    /// The stride of each axis, in elements.
    pub strides: Dims,
}

impl Geometry {
    /// A dense row-major geometry.
    pub fn contiguous(dims: &[usize]) -> Self {
        Self::packed(dims, (0..dims.len()).rev())
    }

    /// A dense geometry for `[N, C, spatial…]` with `C` innermost.
    pub fn channels_last(dims: &[usize]) -> Self {
        Self::packed(dims, channels_last_order(dims.len()))
    }

    /// A dense geometry that is either channels-last or row-major.
    pub fn packed_as(dims: &[usize], channels_last: bool) -> Self {
        match channels_last {
            true => Self::channels_last(dims),
            false => Self::contiguous(dims),
        }
    }

    /// Broadcasts to `dims` as NumPy would, with strides of zero.
    pub(crate) fn broadcast(&self, dims: &[usize]) -> Self {
        let mut strides = Dims::from_array_len([0; MAX_RANK], dims.len() - self.dims.len());
        let own = self.dims.iter().zip(&self.strides);
        strides.extend(own.map(|(&dim, &stride)| if dim == 1 { 0 } else { stride }));
        let dims = dims_of(dims);
        Self { dims, strides }
    }

    fn packed(dims: &[usize], inner_to_outer: impl Iterator<Item = usize>) -> Self {
        let mut strides = Dims::from_array_len([0; MAX_RANK], dims.len());
        let mut stride = 1;
        for axis in inner_to_outer {
            strides[axis] = stride;
            stride *= dims[axis].max(1);
        }
        Self { dims: dims_of(dims), strides }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.dims.contains(&0)
    }

    /// The distance from the first element to just past the last.
    #[inline]
    pub fn span(&self) -> usize {
        let reach = |span, (dim, stride): (&usize, _)| Some(span + dim.checked_sub(1)? * stride);
        self.axes().try_fold(1, reach).unwrap_or(0)
    }

    /// Whether the elements leave no gaps, in whatever order. The answer is meaningless for a
    /// broadcast geometry.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.span() == self.len()
    }

    /// Whether the elements are in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_packed((0..self.dims.len()).rev())
    }

    /// Whether the elements are in channels-last order without gaps.
    pub fn is_channels_last(&self) -> bool {
        self.is_packed(channels_last_order(self.dims.len()))
    }

    /// Whether there is a channel axis and it is innermost. Gaps are allowed.
    #[inline]
    pub fn has_innermost_channels(&self) -> bool {
        self.dims.len() > 2 && self.strides[1] == 1
    }

    /// Whether each pixel's channels can be accessed as vectors of `width` elements, each starting
    /// at a multiple of `width`. The geometry must have at least two axes.
    pub(crate) fn has_channel_packets(&self, width: usize) -> bool {
        let Self { dims, strides } = self;
        let is_whole = |axis: usize| dims[axis] == 1 || strides[axis].is_multiple_of(width);
        strides[1] == 1
            && dims[1].is_multiple_of(width)
            && (0..dims.len()).filter(|&axis| axis != 1).all(is_whole)
    }

    /// Whether both map each index to the same offset. The stride of an axis of extent one is
    /// ignored.
    pub fn same_order(&self, other: &Self) -> bool {
        let same = |axis: usize| self.dims[axis] == 1 || self.strides[axis] == other.strides[axis];
        self.dims == other.dims && (0..self.dims.len()).all(same)
    }

    #[inline]
    fn axes(&self) -> impl Iterator<Item = (&usize, &usize)> {
        self.dims.iter().zip(&self.strides)
    }

    fn is_packed(&self, mut inner_to_outer: impl Iterator<Item = usize>) -> bool {
        let mut stride = 1;
        self.is_empty()
            || inner_to_outer.all(|axis| {
                let in_place = self.dims[axis] == 1 || self.strides[axis] == stride;
                stride *= self.dims[axis];
                in_place
            })
    }
}

// Every submit of an op with a cached plan hashes and compares several geometries. The derived code
// makes a function call for each slice, and takes three times as long.
impl PartialEq for Geometry {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.dims.len() == other.dims.len() && self.axes().zip(other.axes()).all(|(a, b)| a == b)
    }
}

impl Hash for Geometry {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.axes().for_each(|(dim, stride)| hasher.write_usize(dim ^ stride.rotate_left(32)));
    }
}

fn channels_last_order(rank: usize) -> impl Iterator<Item = usize> {
    (1..rank.min(2)).chain((2..rank).rev()).chain(0..rank.min(1))
}

/// Typed elements at an address on the device.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// The address of the first element.
    pub address: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The extents and strides.
    pub geometry: Geometry,
}

impl View {
    /// A view of scratch memory that covers at least `bytes` bytes.
    pub fn of_bytes(address: usize, bytes: usize) -> Self {
        let geometry = Geometry::contiguous(&[bytes.div_ceil(DType::F16.size())]);
        Self { address, dtype: DType::F16, geometry }
    }

    /// The extents.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.geometry.dims
    }

    /// The bytes that the elements take, not counting gaps.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.geometry.len() * self.dtype.size()
    }

    /// Whether the address is a multiple of 16 bytes, as the libraries' vector accesses need.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.address.is_multiple_of(16)
    }

    /// The properties of the view that a plan depends on.
    #[inline]
    pub fn desc(&self) -> TensorDesc {
        TensorDesc { geometry: self.geometry, aligned: self.is_aligned() }
    }

    /// Returns a view of the same dtype with another geometry, which starts `offset` elements
    /// further on.
    pub fn with(&self, offset: usize, geometry: Geometry) -> Self {
        Self { address: self.address + offset * self.dtype.size(), dtype: self.dtype, geometry }
    }

    /// Returns the part with the indices `start..start + len` along `axis`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut geometry = self.geometry;
        geometry.dims[axis] = len;
        // An empty part could otherwise start past the end of its block.
        let offset = match geometry.is_empty() {
            true => 0,
            false => start * geometry.strides[axis],
        };
        self.with(offset, geometry)
    }
}

/// A view without its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    /// The extents and strides.
    pub geometry: Geometry,
    /// See [`View::is_aligned`].
    pub aligned: bool,
}

/// What a task does with an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The task only reads the operand.
    Read,
    /// The task writes all of the operand, and does not depend on what it held.
    Overwrite,
    /// The task reads and writes the operand.
    Update,
    /// The operand is temporary memory that only this task uses.
    Scratch,
}

/// Memory that a task has declared.
#[derive(Clone, Debug)]
pub struct Operand {
    /// The elements.
    pub view: View,
    /// What the task does with them.
    pub access: Access,
    /// Whether the operand's block was allocated for this task. If so, the view is all of it.
    pub fresh: bool,
}

impl std::ops::Deref for Operand {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_last_puts_the_second_axis_innermost() {
        let geometry = Geometry::channels_last(&[2, 3, 4, 5]);
        assert_eq!(geometry.strides[..], [60, 1, 15, 3]);
        assert!(geometry.is_channels_last() && geometry.is_dense() && !geometry.is_contiguous());
        assert!(Geometry::channels_last(&[2, 1, 4, 5]).is_contiguous());
        assert!(Geometry::channels_last(&[7]).is_contiguous());
        assert_eq!(Geometry::channels_last(&[]).len(), 1);
    }

    #[test]
    fn channel_packets_need_whole_pixels_and_strides() {
        let has_packets = |dims: [usize; 3], strides: [usize; 3]| {
            let mut geometry = Geometry::contiguous(&dims);
            geometry.strides.copy_from_slice(&strides);
            geometry.has_channel_packets(8)
        };
        assert!(has_packets([2, 8, 3], [48, 1, 16]) && has_packets([1, 8, 3], [7, 1, 8]));
        assert!(!has_packets([2, 8, 3], [28, 1, 8]) && !has_packets([2, 8, 3], [48, 1, 12]));
        assert!(!has_packets([2, 4, 3], [48, 1, 16]) && !has_packets([2, 8, 1], [64, 8, 1]));
    }
}
