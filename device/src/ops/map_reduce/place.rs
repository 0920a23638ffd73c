//! The inputs and outputs of a pass.

use crate::tensor::{DType, Geometry, Operand, TensorDesc, View};

/// Elements of one of the task's operands.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// The operand's index, or `None` for the scratch memory.
    pub(super) operand: Option<usize>,
    /// The elements. The view's address is an offset from the operand's address.
    pub(super) view: View,
    /// The operand is known to start at a multiple of 16 bytes.
    pub(super) is_aligned: bool,
}

impl Place {
    /// Returns the whole of the operand with this index.
    pub fn operand(index: usize, dtype: DType, geometry: Geometry) -> Self {
        Self { operand: Some(index), view: View { address: 0, dtype, geometry }, is_aligned: false }
    }

    /// Says whether the operand starts at a multiple of 16 bytes, which lets some passes move
    /// several elements at once.
    pub fn aligned(self, is_aligned: bool) -> Self {
        Self { is_aligned, ..self }
    }

    pub(super) fn desc(&self) -> TensorDesc {
        TensorDesc {
            geometry: self.view.geometry,
            aligned: self.is_aligned && self.view.is_aligned(),
        }
    }

    /// Divides `axis` of `dims` into `groups` and their members. The place broadcasts to `dims`, and
    /// the result broadcasts alike.
    pub fn grouped(mut self, dims: &[usize], axis: usize, groups: usize) -> Self {
        while self.geometry().dims.len() < dims.len() {
            self = self.with_axis(0);
        }
        let Geometry { dims, strides } = &mut self.view.geometry;
        let groups = if dims[axis] == 1 { 1 } else { groups };
        dims[axis] /= groups;
        strides.insert(axis, strides[axis] * dims[axis]);
        dims.insert(axis, groups);
        self
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// Returns the extents and strides of the elements.
    pub fn geometry(&self) -> &Geometry {
        &self.view.geometry
    }

    /// See [`View::narrow`].
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        Self { view: self.view.narrow(axis, start, len), ..*self }
    }

    /// Returns the same elements with an axis of extent one before `axis`.
    pub fn with_axis(mut self, axis: usize) -> Self {
        self.view.geometry.dims.insert(axis, 1);
        self.view.geometry.strides.insert(axis, 0);
        self
    }

    /// Returns the same elements with `axis` moved to the end.
    pub(super) fn with_last(mut self, axis: usize) -> Self {
        self.view.geometry.dims[axis..].rotate_left(1);
        self.view.geometry.strides[axis..].rotate_left(1);
        self
    }

    /// Returns the elements broadcast to `dims`, which can only be read.
    pub(super) fn broadcast(mut self, dims: &[usize]) -> Self {
        self.view.geometry = self.view.geometry.broadcast(dims);
        self
    }

    /// Returns sliding windows of `len` elements along `axis`. The windows form a new last axis,
    /// and `axis` shrinks by `len - 1`.
    pub fn windows(mut self, axis: usize, len: usize) -> Self {
        let Geometry { dims, strides } = &mut self.view.geometry;
        dims[axis] -= len - 1;
        dims.push(len);
        strides.push(strides[axis]);
        self
    }

    /// Returns these elements as an output that is overwritten.
    pub fn sink(self) -> Sink {
        Sink { place: self, accumulate: false }
    }

    pub(super) fn locate(&self, operands: &[Operand]) -> View {
        let start = operands[self.operand.unwrap_or(operands.len() - 1)].address;
        View { address: start + self.view.address, ..self.view }
    }
}

/// An input of a formula. It broadcasts to the pass's shape.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// Elements in memory.
    Memory(Place),
    /// One number.
    Constant(f64),
    /// Each element is its own offset in this geometry.
    Position(Geometry),
}

impl From<Place> for Source {
    fn from(place: Place) -> Self {
        Self::Memory(place)
    }
}

impl From<f64> for Source {
    fn from(value: f64) -> Self {
        Self::Constant(value)
    }
}

/// An output of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    /// The elements that are written.
    pub place: Place,
    /// The output is added to what the elements hold.
    pub accumulate: bool,
}
