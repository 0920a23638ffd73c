//! The owner of a GPU's context.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::call::driver;
use super::gpu::{GpuInfo, gpus};
use crate::cuda::ffi::warn_if_not_freed;
use crate::error::{DeviceError, LoadError};

/// A reference to a GPU's primary context, which the rest of the process may share.
pub(crate) struct Context {
    raw: sys::CUcontext,
    pub(crate) info: GpuInfo,
}

// SAFETY: the driver lets any number of threads use a context.
unsafe impl Send for Context {}
// SAFETY: the reason for `Send` holds for `Sync` too.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn retain(ordinal: usize) -> Result<Arc<Self>, DeviceError> {
        let gpus = gpus()?;
        let count = gpus.len();
        let info =
            (gpus.into_iter().nth(ordinal)).ok_or(LoadError::NoSuchGpu { ordinal, count })?;
        info.check_usable()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the device's handle came from the driver.
        unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, info.handle)) }?;
        Ok(Arc::new(Self { raw, info }))
    }

    pub(crate) fn device(&self) -> sys::CUdevice {
        self.info.handle
    }

    /// Makes the context current on this thread permanently. Only the runtime's own threads may do
    /// that.
    pub(crate) fn bind(&self) -> Result<(), DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxSetCurrent(self.raw)) }
    }

    /// Makes the context current only while `body` runs, so that a caller's thread keeps its own
    /// context.
    pub(crate) fn with<T>(
        &self,
        body: impl FnOnce() -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw)) }?;
        let outcome = body();
        // SAFETY: this undoes the push above.
        let popped = unsafe { driver!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        outcome.and_then(|value| popped.map(|()| value))
    }

    /// Returns the bytes of the GPU's memory that no process has allocated.
    pub(crate) fn free_memory(&self) -> Result<usize, DeviceError> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two integers.
        self.with(|| unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retain in `retain`. Every resource of the context held an
        // `Arc` of it, so none is left.
        warn_if_not_freed(unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.info.handle)) });
    }
}
