//! A tensor as a batch of matrices.

use crate::tensor::Geometry;

/// The largest extent or stride of a matrix, and the largest batch.
pub const MAX_EXTENT: usize = i32::MAX as usize;

/// Returns whether the rows or the columns have no gaps, and no number exceeds [`MAX_EXTENT`].
pub fn is_blas_layout(geometry: &Geometry) -> bool {
    let matrices = Matrices::of(geometry);
    let pitch = matrices.column_pitch().or(matrices.transposed().column_pitch());
    let numbers = |pitch| [pitch, matrices.batch, matrices.rows, matrices.columns];
    geometry.is_empty()
        || pitch.is_some_and(|pitch| numbers(pitch).iter().all(|&n| n <= MAX_EXTENT))
}

/// A geometry of rank one to three, with its axes named. Rank one is a single row.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub(super) batch: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// This is zero for a batch of one, whose matrix is then repeated.
    pub(super) batch_stride: usize,
    row_stride: usize,
    column_stride: usize,
}

impl Matrices {
    pub(super) fn of(Geometry { dims, strides }: &Geometry) -> Self {
        let (row, column) = (dims.len().checked_sub(2), dims.len() - 1);
        let batch = dims[..row.unwrap_or(0)].iter().product();
        Self {
            batch,
            rows: row.map_or(1, |row| dims[row]),
            columns: dims[column],
            batch_stride: if batch > 1 { strides[0] } else { 0 },
            row_stride: row.map_or(0, |row| strides[row]),
            column_stride: strides[column],
        }
    }

    pub(super) fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// Returns the leading dimension, if the matrices are column-major.
    pub(super) fn column_pitch(&self) -> Option<usize> {
        let pitch = if self.columns > 1 { self.column_stride } else { self.rows };
        (self.rows <= 1 || self.row_stride == 1).then_some(pitch.max(self.rows).max(1))
    }
}
