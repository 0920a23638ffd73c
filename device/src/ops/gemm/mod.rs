//! Matrix products.

mod cpu;
mod gpu;

use std::time::Duration;

use crate::backend::{Op, Progress};
use crate::cpu::Host;
use crate::cuda::GpuLane;
use crate::error::DeviceError;
use crate::view::{DType, Geometry, Operand};

/// The largest extent or stride of a matrix, and the largest batch.
pub const MAX_EXTENT: usize = i32::MAX as usize;

/// `c = alpha·a·b + beta·c`, summed in `f32`.
///
/// The operands are `a`, `b` and `c`, of one dtype. Each is a matrix or a batch of them for which
/// [`is_blas_layout`] holds. A batch of one serves every product, and `c` overlaps neither input.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// Scales the product.
    pub alpha: f32,
    /// Scales what `c` held. If it is zero, `c` is not read.
    pub beta: f32,
    /// See [`Numerics::tf32`](super::Numerics::tf32).
    pub tf32: bool,
}

/// The time of a product.
pub fn cost(dtype: DType, a: &Geometry, b: &Geometry, c: &Geometry) -> Duration {
    let flops = 2.0 * c.len() as f64 * Matrices::of(a).columns as f64;
    super::estimate(flops, (a.len() + b.len() + c.len()) * dtype.size(), dtype)
}

/// Whether the rows or the columns have no gaps, and no number exceeds [`MAX_EXTENT`].
pub fn is_blas_layout(geometry: &Geometry) -> bool {
    let matrices = Matrices::of(geometry);
    let pitch = matrices.column_pitch().or(matrices.transposed().column_pitch());
    let numbers = |pitch| [pitch, matrices.batch, matrices.rows, matrices.columns];
    geometry.is_empty()
        || pitch.is_some_and(|pitch| numbers(pitch).iter().all(|&n| n <= MAX_EXTENT))
}

/// A geometry of rank two or three, by name.
#[derive(Clone, Copy)]
struct Matrices {
    batch: usize,
    rows: usize,
    columns: usize,
    /// Zero for a batch of one, which is then repeated.
    batch_stride: usize,
    row_stride: usize,
    column_stride: usize,
}

impl Matrices {
    fn of(Geometry { dims, strides }: &Geometry) -> Self {
        let row = dims.len() - 2;
        let batch = dims[..row].iter().product();
        Self {
            batch,
            rows: dims[row],
            columns: dims[row + 1],
            batch_stride: if batch > 1 { strides[0] } else { 0 },
            row_stride: strides[row],
            column_stride: strides[row + 1],
        }
    }

    fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// The leading dimension, if it is column-major.
    fn column_pitch(&self) -> Option<usize> {
        let pitch = if self.columns > 1 { self.column_stride } else { self.rows };
        (self.rows <= 1 || self.row_stride == 1).then_some(pitch.max(self.rows).max(1))
    }
}

impl Op for Gemm {
    fn name(&self) -> &str {
        "gemm"
    }

    fn run_on_cpu(&self, mut host: Host<'_>) -> Result<(), DeviceError> {
        cpu::run(self, &mut host);
        Ok(())
    }

    unsafe fn issue_on_gpu(
        &self,
        lane: &mut GpuLane,
        operands: &[Operand],
        _: usize,
    ) -> Result<Progress, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { gpu::issue(self, lane, &operands[0], &operands[1], &operands[2]) }?;
        Ok(Progress::Issued)
    }
}
