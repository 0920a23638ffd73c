//! A bounds-checked wrapper around `matrixmultiply`.

use super::Real;

/// A matrix whose elements are in a slice.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    values: &'a [T],
    dims: [usize; 2],
    strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    /// Views the first `rows` rows of `values`, which is row-major.
    pub(crate) fn new(values: &'a [T], rows: usize, columns: usize) -> Self {
        Self { values: &values[..rows * columns], dims: [rows, columns], strides: [columns, 1] }
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }
}

/// Computes `c = alpha·a·b + beta·c`, where the rows of `c` start `pitch` apart. With a `beta` of zero, `c`
/// is not read.
pub(crate) fn matmul<T: Real>(
    alpha: T,
    a: Matrix<T>,
    b: Matrix<T>,
    beta: T,
    c: &mut [T],
    pitch: usize,
) {
    let ([m, k], n) = (a.dims, b.dims[1]);
    if m == 0 || n == 0 {
        return;
    }
    assert!(b.dims[0] == k && n <= pitch && (m - 1) * pitch + n <= c.len());
    let ([a_row, a_column], [b_row, b_column]) = (a.strides, b.strides);
    // SAFETY: a `Matrix` lies within its slice by construction, and the assertion says that the rows
    // of `c` lie within it and apart.
    unsafe {
        T::PRODUCT(
            m,
            k,
            n,
            alpha,
            a.values.as_ptr(),
            a_row as isize,
            a_column as isize,
            b.values.as_ptr(),
            b_row as isize,
            b_column as isize,
            beta,
            c.as_mut_ptr(),
            pitch as isize,
            1,
        );
    }
}
