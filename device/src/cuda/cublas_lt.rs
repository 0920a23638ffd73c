//! Matrix products by cuBLASLt, for which the caller chooses the algorithm and supplies the
//! workspace.

use std::ffi::{c_int, c_void};
use std::ptr;

use cudarc::cublas::sys::{cublasComputeType_t, cublasOperation_t, cudaDataType};

use super::cublas::{Api, Handle, Raw, Scalar, Suggestion, cublas};
use super::ffi::{pointer, warn_if_not_freed};
use crate::error::DeviceError;

// These are the numbers of the attributes in cublasLt.h.
const TRANSPOSE: [u32; 2] = [3, 4];
const BATCH_COUNT: u32 = 5;
const BATCH_STRIDE: u32 = 6;
const MAX_WORKSPACE: u32 = 1;
const REDUCTION_SCHEMES: u32 = 3;
const ALIGNMENT: [u32; 4] = [5, 6, 7, 8];
/// The reduction schemes that keep partial sums in the output, and in the compute type.
const IN_PLACE: u32 = 1;
const IN_COMPUTE_TYPE: u32 = 2;
/// The size in bytes of each attribute of an algorithm, from its id to its cluster shape.
const SETTING_SIZES: [usize; 9] = [4, 4, 4, 4, 4, 4, 4, 2, 2];

/// The layout of one operand in memory, described as a column-major matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub(crate) operation: cublasOperation_t,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) pitch: usize,
    pub(crate) batch_stride: usize,
    /// The alignment of the matrix's address, in bytes.
    pub(crate) alignment: u32,
}

/// A batch of matrix products. Every number except the batch strides fits an `i32`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// The two inputs and then the output.
    pub(crate) matrices: [Matrix; 3],
    pub(crate) batch: usize,
    pub(crate) dtype: cudaDataType,
    pub(crate) compute: cublasComputeType_t,
}

impl Problem {
    fn is_double(&self) -> bool {
        self.dtype == cudaDataType::CUDA_R_64F
    }

    pub(crate) fn scalar(&self, value: f64) -> Scalar {
        if self.is_double() { Scalar { double: value } } else { Scalar { single: value as f32 } }
    }
}

struct Descriptor {
    raw: Raw,
    api: &'static Api,
    setter: unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> u32,
    destroy: unsafe extern "C" fn(Raw) -> u32,
}

/// Makes a [`Descriptor`] from the functions that create, set and destroy its type.
macro_rules! descriptor {
    ($api:expr, $create:ident($($argument:expr),*), $setter:ident, $destroy:ident) => {{
        let mut raw = ptr::null_mut();
        // SAFETY: the call writes one descriptor.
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
        // SAFETY: `self` owns the descriptor, and `destroy` is the function for its type.
        warn_if_not_freed(
            self.api.check("destroying a cuBLASLt descriptor", unsafe { (self.destroy)(self.raw) }),
        );
    }
}

/// The cuBLASLt descriptors of a [`Problem`]. They can be used with any handle.
pub(crate) struct Matmul {
    operation: Descriptor,
    layouts: [Descriptor; 3],
}

// SAFETY: descriptors are host memory, which the library only reads once they are set.
unsafe impl Send for Matmul {}
// SAFETY: the reason for `Send` holds for `Sync` too.
unsafe impl Sync for Matmul {}

impl Matmul {
    pub(crate) fn new(handle: &Handle, problem: &Problem) -> Result<Self, DeviceError> {
        let (api, [a, b, _]) = (handle.api, &problem.matrices);
        let scalar_type =
            if problem.is_double() { problem.dtype } else { cudaDataType::CUDA_R_32F };
        let operation = descriptor!(
            api,
            cublasLtMatmulDescCreate(problem.compute, scalar_type),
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

    /// Returns up to `count` algorithms that accumulate in at least `f32`, best first. `problem`
    /// must be the one that `self` was made from.
    pub(crate) fn suggestions(
        &self,
        handle: &Handle,
        problem: &Problem,
        max_workspace: usize,
        count: usize,
    ) -> Result<Vec<Suggestion>, DeviceError> {
        let api = handle.api;
        let in_place = if problem.is_double() || problem.dtype == cudaDataType::CUDA_R_32F {
            IN_PLACE
        } else {
            0
        };
        let mut preference = descriptor!(
            api,
            cublasLtMatmulPreferenceCreate(),
            cublasLtMatmulPreferenceSetAttribute,
            cublasLtMatmulPreferenceDestroy
        )?
        .set(MAX_WORKSPACE, max_workspace as u64)?
        .set(REDUCTION_SCHEMES, IN_COMPUTE_TYPE | in_place)?;
        for (attribute, matrix) in ALIGNMENT.into_iter().zip([0, 1, 2, 2]) {
            preference = preference.set(attribute, problem.matrices[matrix].alignment)?;
        }
        let (mut suggestions, mut found) = (vec![Suggestion::default(); count], 0);
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the call writes at most `count` suggestions, and their number.
        #[rustfmt::skip]
        unsafe {
            cublas!(api, cublasLtMatmulAlgoGetHeuristic(
                handle.raw, self.operation.raw, a, b, c, c, preference.raw,
                count as c_int, suggestions.as_mut_ptr(), &mut found,
            ))?;
        };
        suggestions.truncate(found as usize);
        suggestions.retain(|suggestion| suggestion.status == 0);
        Ok(suggestions)
    }

    /// Returns the numbers that identify `choice` in any process that has this version of cuBLAS.
    pub(crate) fn settings(&self, choice: &Suggestion) -> Result<Vec<u32>, DeviceError> {
        let setting = |(attribute, size)| {
            let mut bytes = [0; 4];
            // SAFETY: the call writes `size` bytes, which is at most four. It accepts null in place
            // of the count of bytes written.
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
        [alpha, beta]: [Scalar; 2],
        addresses: [usize; 4],
    ) -> Result<(), DeviceError> {
        let [a, b, c, workspace] = addresses.map(pointer);
        let [a_layout, b_layout, c_layout] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the caller meets this function's contract.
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
