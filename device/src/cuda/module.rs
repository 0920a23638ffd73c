//! Compiled kernels, loaded onto a GPU.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{self, Context, driver, driver_has, driver_status, status};
use super::graph::between_captures;
use super::libraries::Libraries;
use super::{GpuLane, freed};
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
        let compiler = libraries.compiler(&context.info)?;
        let compile = || compiler.compile(source, super::Options::default());
        let cubin = super::disk_cache::get_or_compile((source, compiler.identity()), compile)?;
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
        let module = self.clone();
        Ok(Function { raw, module })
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
    module: Arc<Module>,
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
        // SAFETY: the caller's promise.
        unsafe { self.launch_grid(stream, [[blocks, 1, 1], [threads, 1, 1]], 0, arguments) }
    }

    /// The same on a lane. In a graph, the kernel may start before those that it follows have finished,
    /// which hides the time that a launch takes.
    ///
    /// # Safety
    /// As for [`Function::launch`], and each thread calls `follow_predecessors` of `elements.cuh`.
    pub(crate) unsafe fn launch_early(
        &self,
        lane: &GpuLane,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        if !lane.starts_kernels_early() {
            // SAFETY: the caller's promise.
            return unsafe { self.launch(lane.raw_stream(), blocks, threads, arguments) };
        }
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: lane.raw_stream().cast(),
            attrs: &mut attribute,
            numAttrs: 1,
        };
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuLaunchKernelEx(&config, self.raw, arguments.as_mut_ptr(), ptr::null_mut()))
        }
    }

    /// [`Function::launch`] in three dimensions, with dynamic shared memory.
    ///
    /// # Safety
    /// As for [`Function::launch`].
    pub(crate) unsafe fn launch_grid(
        &self,
        stream: *mut c_void,
        [[x, y, z], [a, b, c]]: [[u32; 3]; 2],
        shared: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        let (stream, arguments, extra) = (stream.cast(), arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuLaunchKernel(self.raw, x, y, z, a, b, c, shared, stream, arguments, extra))
        }
    }

    /// The bytes of each parameter, unless the driver is too old to tell.
    pub(crate) fn parameters(&self) -> Result<Option<Vec<usize>>, DeviceError> {
        if !driver_has!(cuFuncGetParamInfo) {
            return Ok(None);
        }
        self.module.context.with(|| {
            let mut sizes = Vec::new();
            loop {
                let mut size = 0;
                // SAFETY: writes two integers.
                match unsafe {
                    driver_status!(cuFuncGetParamInfo(self.raw, sizes.len(), &mut 0, &mut size))
                }? {
                    status::INVALID_VALUE => return Ok(Some(sizes)),
                    status => driver::check("cuFuncGetParamInfo", status)?,
                }
                sizes.push(size);
            }
        })
    }
}

/// `value` as an entry of [`Function::launch`]'s arguments, which are only read.
pub fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}
