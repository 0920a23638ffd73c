//! One call to cuBLAS, which is column-major.

use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cudaDataType};

use crate::backend::{GpuDevice, GpuLane};
use crate::cuda::cublas::{Suggestion, cublas};
use crate::cuda::cublas_lt::{Matmul, Matrix, Problem};
use crate::cuda::pointer;
use crate::error::DeviceError;
use crate::ops::gemm::matrices::Matrices;
use crate::ops::gemm::{Factors, Product};
use crate::tensor::DType;

/// The multiplication of a [`Product`], without its bias and its epilogue.
#[derive(Clone)]
pub(super) struct Call {
    problem: Problem,
    /// The factors are swapped, because a row-major product is the column-major product of the
    /// transposes, in reverse.
    reversed: bool,
    /// The cuBLASLt algorithm. Without one, cuBLAS chooses at each call and uses its handle's
    /// workspace.
    choice: Option<(Arc<Matmul>, Suggestion)>,
}

impl Call {
    /// Returns a call that leaves the choice of algorithm to cuBLAS. It is used for an empty
    /// product, and whenever cuBLASLt suggests no algorithm.
    pub(super) fn plain(product: &Product) -> Self {
        let [a, b, c] = product
            .operands
            .each_ref()
            .map(|operand| (Matrices::of(&operand.geometry), operand.aligned));
        let reversed = c.0.column_pitch().is_none();
        let operands = match reversed {
            true => [b, a, c].map(|(matrices, aligned)| (matrices.transposed(), aligned)),
            false => [a, b, c],
        };
        let problem = Problem {
            matrices: operands
                .map(|(matrices, aligned)| in_memory(matrices, aligned, product.dtype)),
            batch: c.0.batch,
            dtype: match product.dtype {
                DType::F32 => cudaDataType::CUDA_R_32F,
                DType::F16 => cudaDataType::CUDA_R_16F,
                DType::BF16 => cudaDataType::CUDA_R_16BF,
                DType::F64 => cudaDataType::CUDA_R_64F,
                other => unreachable!("a product takes only floats, and not {other}"),
            },
            compute: match product.dtype {
                DType::F64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
                DType::F32 if product.numerics.tf32 => {
                    cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
                }
                _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
            },
        };
        Self { problem, reversed, choice: None }
    }

    /// Returns a call for each of up to `count` algorithms, best first.
    pub(super) fn suggested(
        product: &Product,
        gpu: &GpuDevice,
        max_workspace: usize,
        count: usize,
    ) -> Result<Vec<Self>, DeviceError> {
        if product.operands.iter().any(|operand| operand.geometry.is_empty()) {
            return Ok(Vec::new());
        }
        let Self { problem, reversed, .. } = Self::plain(product);
        gpu.handles().with_cublas(|handle| {
            let matmul = Arc::new(Matmul::new(handle, &problem)?);
            let suggestions = matmul
                .suggestions(handle, &problem, max_workspace, count)
                .unwrap_or_else(|error| {
                    tracing::debug!(?problem, %error, "cuBLASLt has no algorithm");
                    Vec::new()
                });
            let call =
                |suggestion| Self { problem, reversed, choice: Some((matmul.clone(), suggestion)) };
            Ok(suggestions.into_iter().map(call).collect())
        })
    }

    /// Returns the name that the tuning cache stores for the call.
    pub(super) fn name(&self) -> Result<String, DeviceError> {
        let settings = self.choice.as_ref().map(|(matmul, choice)| matmul.settings(choice));
        let numbers = settings.transpose()?.into_iter().flatten();
        Ok(numbers.fold("algorithm".into(), |name, number| format!("{name} {number}")))
    }

    pub(super) fn is_plain(&self) -> bool {
        self.choice.is_none()
    }

    pub(super) fn workspace(&self) -> usize {
        self.choice.as_ref().map_or(0, |(_, suggestion)| suggestion.workspace)
    }

    /// # Safety
    /// As for [`Op::issue_on_gpu`](crate::Op::issue_on_gpu). The addresses are those of `a`, `b` and `c`
    /// of the product that this was made for, and of its workspace.
    pub(super) unsafe fn issue(
        &self,
        Factors { alpha, beta }: Factors,
        lane: &GpuLane,
        mut addresses: [usize; 4],
    ) -> Result<(), DeviceError> {
        if self.reversed {
            addresses.swap(0, 1);
        }
        let (handle, [alpha, beta]) =
            (lane.cublas()?, [alpha, beta].map(|value| self.problem.scalar(value)));
        if let Some((matmul, suggestion)) = &self.choice {
            // SAFETY: the caller meets this function's contract.
            return unsafe {
                matmul.run((handle, lane.raw_stream()), suggestion, [alpha, beta], addresses)
            };
        }

        let Problem { matrices: [left, right, out], batch, dtype, compute } = self.problem;
        let [left_at, right_at, out_at, _] = addresses.map(pointer);
        let terms = if left.operation == CUBLAS_OP_N { left.columns } else { left.rows };
        // SAFETY: the caller meets this function's contract. The numbers describe exactly the three
        // views, and fit their C types because each view has a BLAS layout.
        #[rustfmt::skip]
        unsafe {
            cublas!(handle.api, cublasGemmStridedBatchedEx(
                handle.raw, left.operation, right.operation,
                out.rows as i32, out.columns as i32, terms as i32, &alpha,
                left_at, dtype, left.pitch as i32, left.batch_stride as i64,
                right_at, dtype, right.pitch as i32, right.batch_stride as i64, &beta,
                out_at, dtype, out.pitch as i32, out.batch_stride as i64,
                batch as i32, compute, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))?;
        };
        Ok(())
    }
}

fn in_memory(matrices: Matrices, aligned: bool, dtype: DType) -> Matrix {
    let (operation, stored) = match matrices.column_pitch() {
        Some(_) => (CUBLAS_OP_N, matrices),
        None => (CUBLAS_OP_T, matrices.transposed()),
    };
    let all_aligned = aligned && (stored.batch_stride * dtype.size()).is_multiple_of(16);
    Matrix {
        operation,
        rows: stored.rows,
        columns: stored.columns,
        // Only an empty operand is neither column-major nor row-major, and it is never accessed.
        pitch: stored.column_pitch().unwrap_or(stored.rows.max(1)),
        batch_stride: stored.batch_stride,
        alignment: if all_aligned { 16 } else { dtype.size() as u32 },
    }
}
