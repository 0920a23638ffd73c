//! Compiled kernels, loaded onto a GPU.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, driver};
use super::freed;
use super::graph::between_captures;
use super::libraries::Libraries;
use crate::error::DeviceError;

/// The kernels of one source text.
pub struct Module {
    raw: sys::CUmodule,
    context: Arc<Context>,
}

// SAFETY: the driver lets any number of threads use a module.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub(super) fn build(
        context: &Arc<Context>,
        libraries: &Libraries,
        source: &str,
    ) -> Result<Arc<Self>, DeviceError> {
        let cubin = libraries.nvrtc()?.cubin(source, context.info.capability)?;
        let mut raw = ptr::null_mut();
        // SAFETY: the image is a whole cubin.
        context.with(|| unsafe { driver!(cuModuleLoadData(&mut raw, cubin.as_ptr().cast())) })?;
        let context = context.clone();
        Ok(Arc::new(Self { raw, context }))
    }

    /// Finds a kernel and loads it now. Loading at its first launch could wait for other lanes.
    pub fn function(self: &Arc<Self>, name: &CStr) -> Result<Function, DeviceError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, and the name is terminated.
        let find = || unsafe { driver!(cuModuleGetFunction(&mut raw, self.raw, name.as_ptr())) };
        self.context.with(find)?;
        let _module = self.clone();
        Ok(Function { raw, _module })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is ours, and whoever launched a function kept it until the kernel finished.
        let unload = || unsafe { driver!(cuModuleUnload(self.raw)) };
        freed(between_captures(|| self.context.with(unload)));
    }
}

/// One kernel.
#[derive(Clone)]
pub struct Function {
    raw: sys::CUfunction,
    _module: Arc<Module>,
}

// SAFETY: the driver lets any number of threads launch a function.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Enqueues `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// The context is current, `stream` is one of its streams, and `arguments` point to values of
    /// the kernel's parameter types. The kernel may use the memory that they name, and `self` lives,
    /// until it has finished.
    pub unsafe fn launch(
        &self,
        stream: *mut c_void,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        let (stream, arguments, extra) = (stream.cast(), arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuLaunchKernel(
                self.raw, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra
            ))
        }
    }
}

/// `value` as an entry of [`Function::launch`]'s arguments, which are only read.
pub fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}
