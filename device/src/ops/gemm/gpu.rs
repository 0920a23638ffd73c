//! Matrix products by cuBLAS, which is column-major.

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cudaDataType};

use super::{Gemm, Matrices};
use crate::cuda::cublas::cublas;
use crate::cuda::{GpuLane, pointer};
use crate::error::DeviceError;
use crate::ops::elementwise::Combine;
use crate::view::{DType, View};

/// # Safety
/// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu).
pub(super) unsafe fn issue(
    op: &Gemm,
    lane: &GpuLane,
    a: &View,
    b: &View,
    c: &View,
) -> Result<(), DeviceError> {
    if c.geometry.is_empty() {
        return Ok(());
    }
    if a.geometry.is_empty() && op.beta == 0.0 {
        // SAFETY: the caller's promise.
        return unsafe { Combine::default().issue(lane, [], c) };
    }
    let [mut left, mut right, mut out] = [a, b, c].map(|view| Matrices::of(&view.geometry));
    let [mut left_at, mut right_at, out_at] = [a, b, c].map(|view| pointer(view.address));
    if out.column_pitch().is_none() {
        // A row-major product is the column-major product of the transposes, in reverse.
        (left, right, out) = (right.transposed(), left.transposed(), out.transposed());
        (left_at, right_at) = (right_at, left_at);
    }
    let [(left_op, left_pitch), (right_op, right_pitch), (_, out_pitch)] =
        [left, right, out].map(|matrices| match matrices.column_pitch() {
            Some(pitch) => (CUBLAS_OP_N, pitch),
            // Only an empty input is neither, and it is never read.
            None => (
                CUBLAS_OP_T,
                matrices.transposed().column_pitch().unwrap_or(matrices.columns.max(1)),
            ),
        });
    let dtype = match c.dtype {
        DType::F32 => cudaDataType::CUDA_R_32F,
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
    };
    let compute = match op.tf32 && c.dtype == DType::F32 {
        true => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
        false => cublasComputeType_t::CUBLAS_COMPUTE_32F,
    };
    let handle = lane.cublas()?;
    // SAFETY: the caller's promise. The numbers describe exactly the three views, and fit their C
    // types because each view has a BLAS layout.
    #[rustfmt::skip]
    unsafe {
        cublas!(handle.api, cublasGemmStridedBatchedEx(
            handle.raw, left_op, right_op,
            out.rows as i32, out.columns as i32, left.columns as i32, &op.alpha,
            left_at, dtype, left_pitch as i32, left.batch_stride as i64,
            right_at, dtype, right_pitch as i32, right.batch_stride as i64, &op.beta,
            out_at, dtype, out_pitch as i32, out.batch_stride as i64,
            out.batch as i32, compute, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        ))?;
    };
    Ok(())
}
