//! Matrix products by cuBLASLt, whose algorithm and workspace are the caller's choice.

use std::ffi::{c_int, c_void};
use std::ptr;

use cudarc::cublas::sys::{cublasComputeType_t, cublasOperation_t, cudaDataType};

use super::cublas::{Api, Factor, Handle, Raw, Suggestion, cublas};
use super::ffi::{freed, pointer};
use crate::error::DeviceError;

// Attributes, by their numbers in cublasLt.h.
const TRANSPOSE: [u32; 2] = [3, 4];
const BATCH_COUNT: u32 = 5;
const BATCH_STRIDE: u32 = 6;
const MAX_WORKSPACE: u32 = 1;
const REDUCTION_SCHEMES: u32 = 3;
const ALIGNMENT: [u32; 4] = [5, 6, 7, 8];
/// The reduction schemes that sum in the output, and in the type of the computation.
const IN_PLACE: u32 = 1;
const IN_COMPUTE_TYPE: u32 = 2;
/// The bytes in each attribute of an algorithm, from its id to its cluster shape.
const SETTING_SIZES: [usize; 9] = [4, 4, 4, 4, 4, 4, 4, 2, 2];

/// One operand, column-major as it lies in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub(crate) operation: cublasOperation_t,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) pitch: usize,
    pub(crate) batch_stride: usize,
    /// Of its address, in bytes.
    pub(crate) alignment: u32,
}

/// A batch of products. Every number fits an `i32`, but for the batch strides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// The two factors and the output.
    pub(crate) matrices: [Matrix; 3],
    pub(crate) batch: usize,
    pub(crate) dtype: cudaDataType,
    pub(crate) compute: cublasComputeType_t,
}

impl Problem {
    fn is_double(&self) -> bool {
        self.dtype == cudaDataType::CUDA_R_64F
    }

    pub(crate) fn factor(&self, value: f64) -> Factor {
        if self.is_double() { Factor { double: value } } else { Factor { single: value as f32 } }
    }
}

struct Descriptor {
    raw: Raw,
    api: &'static Api,
    setter: unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> u32,
    destroy: unsafe extern "C" fn(Raw) -> u32,
}

/// Makes a [`Descriptor`] from the three functions of its sort.
macro_rules! descriptor {
    ($api:expr, $create:ident($($argument:expr),*), $setter:ident, $destroy:ident) => {{
        let mut raw = ptr::null_mut();
        // SAFETY: writes one descriptor.
        unsafe { cublas!($api, $create(&mut raw, $($argument),*)) }
            .map(|()| Descriptor { raw, api: $api, setter: $api.$setter, destroy: $api.$destroy })
    }};
}

impl Descriptor {
    fn set<T: Copy>(self, attribute: u32, value: T) -> Result<Self, DeviceError> {
        // SAFETY: the library checks the size against the attribute, and copies the value.
        let status = unsafe {
            (self.setter)(self.raw, attribute, ptr::from_ref(&value).cast(), size_of::<T>())
        };
        self.api.check("setting a cuBLASLt attribute", status).map(|()| self)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours, and `destroy` is the function for its sort.
        freed(
            self.api.check("destroying a cuBLASLt descriptor", unsafe { (self.destroy)(self.raw) }),
        );
    }
}

/// A problem as the library wants it described. It belongs to no handle.
pub(crate) struct Matmul {
    operation: Descriptor,
    layouts: [Descriptor; 3],
}

// SAFETY: descriptors are host memory, which the library only reads once they are set.
unsafe impl Send for Matmul {}
// SAFETY: as above.
unsafe impl Sync for Matmul {}

impl Matmul {
    pub(crate) fn new(handle: &Handle, problem: &Problem) -> Result<Self, DeviceError> {
        let (api, [a, b, _]) = (handle.api, &problem.matrices);
        let factors = if problem.is_double() { problem.dtype } else { cudaDataType::CUDA_R_32F };
        let operation = descriptor!(
            api,
            cublasLtMatmulDescCreate(problem.compute, factors),
            cublasLtMatmulDescSetAttribute,
            cublasLtMatmulDescDestroy
        )?
        .set(TRANSPOSE[0], a.operation)?
        .set(TRANSPOSE[1], b.operation)?;
        let [a, b, c] = problem.matrices.map(|matrix| {
            let (rows, columns, pitch) =
                (matrix.rows as u64, matrix.columns as u64, matrix.pitch as i64);
            descriptor!(
                api,
                cublasLtMatrixLayoutCreate(problem.dtype, rows, columns, pitch),
                cublasLtMatrixLayoutSetAttribute,
                cublasLtMatrixLayoutDestroy
            )?
            .set(BATCH_COUNT, problem.batch as i32)?
            .set(BATCH_STRIDE, matrix.batch_stride as i64)
        });
        Ok(Self { operation, layouts: [a?, b?, c?] })
    }

    /// Up to `count` algorithms that sum in `f32` at least, best first. `problem` is the one described.
    pub(crate) fn suggestions(
        &self,
        handle: &Handle,
        problem: &Problem,
        most_workspace: usize,
        count: usize,
    ) -> Result<Vec<Suggestion>, DeviceError> {
        let api = handle.api;
        let in_place = if problem.is_double() || problem.dtype == cudaDataType::CUDA_R_32F {
            IN_PLACE
        } else {
            0
        };
        let mut wishes = descriptor!(
            api,
            cublasLtMatmulPreferenceCreate(),
            cublasLtMatmulPreferenceSetAttribute,
            cublasLtMatmulPreferenceDestroy
        )?
        .set(MAX_WORKSPACE, most_workspace as u64)?
        .set(REDUCTION_SCHEMES, IN_COMPUTE_TYPE | in_place)?;
        for (attribute, matrix) in ALIGNMENT.into_iter().zip([0, 1, 2, 2]) {
            wishes = wishes.set(attribute, problem.matrices[matrix].alignment)?;
        }
        let (mut suggestions, mut found) = (vec![Suggestion::default(); count], 0);
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: it writes at most `count` suggestions, and their number.
        #[rustfmt::skip]
        unsafe {
            cublas!(api, cublasLtMatmulAlgoGetHeuristic(
                handle.raw, self.operation.raw, a, b, c, c, wishes.raw,
                count as c_int, suggestions.as_mut_ptr(), &mut found,
            ))?;
        };
        suggestions.truncate(found as usize);
        suggestions.retain(|suggestion| suggestion.status == 0);
        Ok(suggestions)
    }

    /// The numbers that tell `choice` from other algorithms, in any process with this library version.
    pub(crate) fn settings(&self, choice: &Suggestion) -> Result<Vec<u32>, DeviceError> {
        let setting = |(attribute, size)| {
            let mut bytes = [0; 4];
            // SAFETY: it writes `size` bytes, which is at most four, and needs no place to count them.
            #[rustfmt::skip]
            unsafe {
                cublas!(self.operation.api, cublasLtMatmulAlgoConfigGetAttribute(
                    &choice.algorithm, attribute, bytes.as_mut_ptr().cast(), size, ptr::null_mut(),
                ))?;
            };
            Ok(u32::from_le_bytes(bytes))
        };
        (0..).zip(SETTING_SIZES).map(setting).collect()
    }

    /// Enqueues `c = alpha·a·b + beta·c` on `stream`.
    ///
    /// # Safety
    /// `choice` was suggested for this problem. The addresses hold its matrices and `choice`'s
    /// workspace, which the work may use until it has finished.
    pub(crate) unsafe fn run(
        &self,
        (handle, stream): (&Handle, Raw),
        choice: &Suggestion,
        [alpha, beta]: [Factor; 2],
        addresses: [usize; 4],
    ) -> Result<(), DeviceError> {
        let [a, b, c, workspace] = addresses.map(pointer);
        let [a_layout, b_layout, c_layout] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the caller's promise.
        #[rustfmt::skip]
        unsafe {
            cublas!(handle.api, cublasLtMatmul(
                handle.raw, self.operation.raw, &alpha, a, a_layout, b, b_layout,
                &beta, c, c_layout, c, c_layout,
                &choice.algorithm, workspace, choice.workspace, stream,
            ))?;
        };
        Ok(())
    }
}
