//! Tensors in the host's memory.

use std::fmt;
use std::ops::Deref;

use bytes::Bytes;
use gpulanes::{Element, Pinned};
use smallvec::SmallVec;

use crate::element::{ElementType, Scalar};
use crate::error::{Error, Result, invalid, unsupported};

const _: () = assert!(cfg!(target_endian = "little"), "a model's bytes are used as they are");

/// The most axes of a tensor on a device.
const MAX_AXES: usize = 8;
/// This is more than any memory holds, yet small enough that no size times a stride overflows.
const MAX_ELEMENTS: usize = 1 << 40;

/// A tensor on the host, in row-major order. Clones share the elements.
#[derive(Clone)]
pub struct Array {
    element: ElementType,
    /// Most shapes need no allocation, which keeps a clone cheap.
    shape: SmallVec<[usize; 4]>,
    bytes: Bytes,
}

/// The bytes of a collection of elements.
struct Elements<C>(C);

impl<C: Deref<Target = [T]>, T: Scalar> AsRef<[u8]> for Elements<C> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Array {
    /// Makes an array of `elements`. A `Vec` is not copied.
    pub fn new<T: Scalar>(
        elements: impl Into<Vec<T>>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self, Error> {
        Self::from_bytes(T::ELEMENT, Elements(elements.into()), shape)
    }

    /// Makes an array of elements from [`Scope::pinned`](gpulanes::Scope::pinned), which a GPU reads in place.
    pub fn from_pinned<T: Scalar + Element>(
        elements: Pinned<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self, Error> {
        Self::from_bytes(T::ELEMENT, Elements(elements), shape)
    }

    /// Makes an array of elements that are given as little-endian bytes, at any alignment.
    pub fn from_bytes(
        element: ElementType,
        bytes: impl AsRef<[u8]> + Send + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self, Error> {
        Self::checked(element, Bytes::from_owner(bytes), shape.as_ref())
            .map_err(|problem| Error::argument(problem.into_text()))
    }

    /// The type of the array's elements.
    pub fn element_type(&self) -> ElementType {
        self.element
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Copies the elements into a `Vec`. It fails if they have another type; see [`Array::cast`].
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>, Error> {
        if self.element != T::ELEMENT {
            let (found, requested) = (self.element, T::ELEMENT);
            return Err(Error::argument(format_args!("the array is {found}, not {requested}")));
        }
        Ok(self.bytes.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }

    /// Converts each element to another type. Floats round to the nearest value.
    /// Integers are truncated towards zero, and wrap if they do not fit.
    #[must_use]
    pub fn cast(&self, element: ElementType) -> Self {
        match self.element {
            own if own == element => self.clone(),
            own if own.is_float() => Self::of_numbers(element, self.numbers(), &self.shape),
            _ => Self::of_integers(element, self.integers(), &self.shape),
        }
    }

    pub(crate) fn checked(element: ElementType, bytes: Bytes, shape: &[usize]) -> Result<Self> {
        let (needed, found) = (element_count(shape)? * element.size(), bytes.len());
        if needed != found {
            return Err(invalid!(
                "{element} {shape:?} takes {needed} bytes, but there are {found}"
            ));
        }
        Ok(Self { element, shape: shape.into(), bytes })
    }

    /// Converts `numbers`, which has one for each element of `shape`.
    pub(crate) fn of_numbers(
        element: ElementType,
        numbers: impl IntoIterator<Item = f64>,
        shape: &[usize],
    ) -> Self {
        Self { element, shape: shape.into(), bytes: element.encode(numbers.into_iter()).into() }
    }

    /// Like [`Self::of_numbers`], but exact.
    pub(crate) fn of_integers(
        element: ElementType,
        integers: impl IntoIterator<Item = i128>,
        shape: &[usize],
    ) -> Self {
        let bytes = element.encode_integers(integers.into_iter()).into();
        Self { element, shape: shape.into(), bytes }
    }

    /// Copies the elements at `offsets` bit for bit. There is an offset for each element of `shape`.
    pub(crate) fn picked(&self, offsets: impl Iterator<Item = usize>, shape: &[usize]) -> Self {
        let size = self.element.size();
        let bytes = offsets.flat_map(|offset| &self.bytes[offset * size..][..size]).copied();
        Self { element: self.element, shape: shape.into(), bytes: bytes.collect() }
    }

    /// Copies the elements at `index` along the first axis, so that they do not keep the others alive.
    pub(crate) fn row(&self, index: usize) -> Self {
        let size = self.bytes.len() / self.shape[0];
        let bytes = Bytes::copy_from_slice(&self.bytes[index * size..][..size]);
        Self { element: self.element, shape: self.shape[1..].into(), bytes }
    }

    pub(crate) fn numbers(&self) -> Vec<f64> {
        self.element.decode(&self.bytes)
    }

    /// The elements of an array that has no floats.
    pub(crate) fn integers(&self) -> Vec<i128> {
        self.element.decode_integers(&self.bytes)
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        self.bytes
    }

    pub(crate) fn shared_bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.element.size()
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} {:?})", self.element, self.shape)
    }
}

/// Returns the number of elements, or refuses a shape that exceeds the limits. An extent of zero does
/// not exempt the other extents from the limit.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_AXES {
        return Err(unsupported!("a tensor has {} axes, and the limit is {MAX_AXES}", shape.len()));
    }
    let span = shape.iter().try_fold(1usize, |span, &extent| span.checked_mul(extent.max(1)));
    match span.is_some_and(|span| span <= MAX_ELEMENTS) {
        true => Ok(shape.iter().product()),
        false => Err(invalid!("the shape {shape:?} has more than {MAX_ELEMENTS} elements")),
    }
}
