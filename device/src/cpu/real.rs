//! The two types that the host computes in.

use std::iter::Sum;

use bytemuck::Pod;
use num_traits::{Float, NumAssign};

use crate::tensor::DType;

/// The type of `matrixmultiply`'s functions. They take the extents, alpha, each input with its
/// strides, beta, and the output with its strides.
type Product<T> = unsafe fn(
    usize,
    usize,
    usize,
    T,
    *const T,
    isize,
    isize,
    *const T,
    isize,
    isize,
    T,
    *mut T,
    isize,
    isize,
);

/// The type that the CPU computes in: `f64` for tensors of that dtype, and otherwise `f32`.
pub(crate) trait Real: Float + NumAssign + Sum + Pod + Into<f64> {
    const DTYPE: DType;
    const PRODUCT: Product<Self>;

    /// Rounds `value` to this type.
    fn of(value: f64) -> Self;
}

impl Real for f32 {
    const DTYPE: DType = DType::F32;
    const PRODUCT: Product<Self> = matrixmultiply::sgemm;

    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    const DTYPE: DType = DType::F64;
    const PRODUCT: Product<Self> = matrixmultiply::dgemm;

    fn of(value: f64) -> Self {
        value
    }
}
