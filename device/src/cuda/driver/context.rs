//! The owner of a GPU's context.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::call::driver;
use super::gpu::{GpuInfo, gpus};
use crate::cuda::ffi::freed;
use crate::error::{DeviceError, LoadError};

/// A reference to a GPU's primary context, which the rest of the process may share.
pub(crate) struct Context {
    raw: sys::CUcontext,
    pub(crate) info: GpuInfo,
}

// SAFETY: the driver lets any number of threads use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn retain(ordinal: usize) -> Result<Arc<Self>, DeviceError> {
        let gpus = gpus()?;
        let count = gpus.len();
        let info =
            (gpus.into_iter().nth(ordinal)).ok_or(LoadError::NoSuchGpu { ordinal, count })?;
        info.check_usable()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is the driver's own.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, info.handle)) }?;
        Ok(Arc::new(Self { raw, info }))
    }

    pub(crate) fn device(&self) -> sys::CUdevice {
        self.info.handle
    }

    /// Makes it current for good, on a thread of ours.
    pub(crate) fn bind(&self) -> Result<(), DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxSetCurrent(self.raw)) }
    }

    /// Makes it current for `body` alone, so a caller's thread keeps its own context.
    pub(crate) fn with<T>(
        &self,
        body: impl FnOnce() -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw)) }?;
        let outcome = body();
        // SAFETY: undoes the push above.
        let popped = unsafe { driver!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        outcome.and_then(|value| popped.map(|()| value))
    }

    /// The bytes that nobody has taken on the GPU.
    pub(crate) fn free_memory(&self) -> Result<usize, DeviceError> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes two integers.
        self.with(|| unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: undoes our one retain. All that was made in the context held an `Arc` of it.
        freed(unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.info.handle)) });
    }
}
