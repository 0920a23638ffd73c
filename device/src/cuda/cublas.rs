//! A cuBLAS handle, tied to one stream and one workspace.

use std::ffi::{CStr, c_char, c_int, c_longlong, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t,
    cudaDataType,
};

use super::driver::Stream;
use super::ffi::{api, pointer, warn_if_not_freed};
use super::graph::between_captures;
use super::memory::DeviceBuffer;
use crate::error::DeviceError;

/// A descriptor of any type, or an address on the device.
pub(super) type Raw = *mut c_void;

/// A cuBLASLt kernel with its settings. Its bytes are opaque, so compare
/// [`Matmul::settings`](super::cublas_lt::Matmul::settings) instead.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Algorithm([u64; 8]);

/// An algorithm that cuBLASLt's heuristics suggest. It has the layout of
/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Suggestion {
    pub(super) algorithm: Algorithm,
    pub(crate) workspace: usize,
    pub(super) status: u32,
    waves: f32,
    reserved: [c_int; 4],
}

/// An alpha or a beta, which cuBLAS reads as a value of its compute type.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Scalar {
    pub(super) single: f32,
    pub(super) double: f64,
}

api! {
    fn cublasGetProperty(c_int, *mut c_int) -> u32;
    fn cublasGetStatusName(u32) -> *const c_char;
    fn cublasCreate_v2(*mut cublasHandle_t) -> u32;
    fn cublasDestroy_v2(cublasHandle_t) -> u32;
    fn cublasSetStream_v2(cublasHandle_t, *mut c_void) -> u32;
    fn cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize) -> u32;
    fn cublasSetMathMode(cublasHandle_t, cublasMath_t) -> u32;
    fn cublasGemmStridedBatchedEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const Scalar,
        *const c_void, cudaDataType, c_int, c_longlong,
        *const c_void, cudaDataType, c_int, c_longlong, *const Scalar,
        *mut c_void, cudaDataType, c_int, c_longlong,
        c_int, cublasComputeType_t, cublasGemmAlgo_t
    ) -> u32;

    // These functions belong to cuBLASLt, which cuBLAS links to. They accept a cuBLAS handle.
    fn cublasLtMatmulDescCreate(*mut Raw, cublasComputeType_t, cudaDataType) -> u32;
    fn cublasLtMatmulDescSetAttribute(Raw, u32, *const c_void, usize) -> u32;
    fn cublasLtMatmulDescDestroy(Raw) -> u32;
    fn cublasLtMatrixLayoutCreate(*mut Raw, cudaDataType, u64, u64, i64) -> u32;
    fn cublasLtMatrixLayoutSetAttribute(Raw, u32, *const c_void, usize) -> u32;
    fn cublasLtMatrixLayoutDestroy(Raw) -> u32;
    fn cublasLtMatmulPreferenceCreate(*mut Raw) -> u32;
    fn cublasLtMatmulPreferenceSetAttribute(Raw, u32, *const c_void, usize) -> u32;
    fn cublasLtMatmulPreferenceDestroy(Raw) -> u32;
    fn cublasLtMatmulAlgoGetHeuristic(
        cublasHandle_t, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut Suggestion, *mut c_int
    ) -> u32;
    fn cublasLtMatmulAlgoConfigGetAttribute(
        *const Algorithm, u32, *mut c_void, usize, *mut usize
    ) -> u32;
    fn cublasLtMatmul(
        cublasHandle_t, Raw, *const Scalar, Raw, Raw, Raw, Raw, *const Scalar, Raw, Raw, Raw, Raw,
        *const Algorithm, Raw, usize, Raw
    ) -> u32;
}

/// Makes a cuBLAS call, and names it in the error.
macro_rules! cublas {
    ($api:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($call), ($api.$call)($($argument),*))
    };
}
pub(crate) use cublas;

impl Api {
    pub(crate) fn check(&self, call: &'static str, status: u32) -> Result<(), DeviceError> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the call returns a static string for any value.
        let name = unsafe { CStr::from_ptr((self.cublasGetStatusName)(status)) };
        let status = format!("{} ({status})", name.to_string_lossy());
        Err(DeviceError::Call { call, status })
    }

    pub(super) fn version(&self) -> Result<String, DeviceError> {
        let mut parts = [0; 3];
        for (property, part) in (0..).zip(&mut parts) {
            // SAFETY: properties 0 to 2 are the parts of the version, and the call writes one
            // integer.
            unsafe { cublas!(self, cublasGetProperty(property, part)) }?;
        }
        Ok(format!("{}.{}.{}", parts[0], parts[1], parts[2]))
    }
}

pub(crate) struct Handle {
    pub(crate) raw: cublasHandle_t,
    pub(crate) api: &'static Api,
    workspace: DeviceBuffer,
    stream: Arc<Stream>,
}

// SAFETY: a handle may move between threads as long as only one uses it at a time, and this type is
// not `Sync`.
unsafe impl Send for Handle {}

impl Handle {
    /// Makes a handle. One that is used only to capture graphs must have no workspace of its own,
    /// because all those graphs would share it.
    pub(super) fn new(
        api: &'static Api,
        stream: Arc<Stream>,
        has_workspace: bool,
    ) -> Result<Self, DeviceError> {
        let context = stream.context.clone();
        // NVIDIA recommends these sizes for Hopper and later, and for earlier GPUs.
        let recommended = if context.info.capability.0 >= 9 { 32 << 20 } else { 4 << 20 };
        let workspace_len = if has_workspace { recommended } else { 0 };
        let workspace = DeviceBuffer::new(&context, workspace_len.max(1))?;
        between_captures(|| {
            context.with(|| {
                let mut raw = ptr::null_mut();
                // SAFETY: the call writes one handle.
                unsafe { cublas!(api, cublasCreate_v2(&mut raw)) }?;
                let handle = Self { raw, api, workspace, stream };
                let workspace = pointer(handle.workspace.address);
                let strict = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
                // SAFETY: the handle owns the stream and the workspace. Setting the stream discards the
                // workspace, so it comes first.
                unsafe {
                    cublas!(api, cublasSetStream_v2(raw, handle.stream.raw.cast()))?;
                    cublas!(api, cublasSetWorkspace_v2(raw, workspace, workspace_len))?;
                    cublas!(api, cublasSetMathMode(raw, strict))?;
                }
                Ok(handle)
            })
        })
    }

    /// Sets the workspace, by address and length, of a handle that has none of its own.
    ///
    /// # Safety
    /// Work that later calls on this handle enqueue may use these bytes until it has finished.
    pub(crate) unsafe fn set_workspace(
        &self,
        workspace: Option<(usize, usize)>,
    ) -> Result<(), DeviceError> {
        let (address, len) = workspace.unwrap_or((self.workspace.address, 0));
        // SAFETY: the caller meets this function's contract.
        unsafe { cublas!(self.api, cublasSetWorkspace_v2(self.raw, pointer(address), len)) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used again.
        let destroy = || unsafe { cublas!(self.api, cublasDestroy_v2(self.raw)) };
        warn_if_not_freed(between_captures(|| self.stream.context.with(destroy)));
    }
}
