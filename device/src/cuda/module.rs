//! A compiled kernel that is loaded onto a GPU, and the settings of its launch.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUfunction_attribute as Attribute, CUlaunchAttributeID as LaunchAttribute,
};
use smallvec::SmallVec;

use super::driver::{self, Context, driver, driver_has, driver_status, status};
use super::graph::{Executable, Node, between_captures};
use super::warn_if_not_freed;
use crate::error::DeviceError;

/// The grid, the blocks and the options of a kernel launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    /// The number of blocks along each axis.
    pub grid: [u32; 3],
    /// The number of threads in a block along each axis.
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory for each block.
    pub shared_memory: u32,
    /// The number of blocks in a cluster, along the first axis. More than one needs compute
    /// capability 9.0.
    pub cluster: u32,
    /// Whether the kernel may start before its predecessors have finished, which hides the time of
    /// its launch.
    pub dependent: bool,
}

impl LaunchConfig {
    /// A launch without dynamic shared memory, clusters or dependent launch.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_memory: 0, cluster: 1, dependent: false }
    }

    /// Like [`LaunchConfig::new`], in one dimension. Both numbers must fit an `i32`.
    pub fn linear(blocks: usize, threads: usize) -> Self {
        Self::new([blocks as u32, 1, 1], [threads as u32, 1, 1])
    }

    /// Turns dependent launch on.
    pub fn dependent(self) -> Self {
        Self { dependent: true, ..self }
    }
}

struct Module {
    raw: sys::CUmodule,
    context: Arc<Context>,
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: `self` owns the module, and whoever launched its function kept it alive until the
        // kernel finished.
        let unload = || unsafe { driver!(cuModuleUnload(self.raw)) };
        warn_if_not_freed(between_captures(|| self.context.with(unload)));
    }
}

/// One kernel, with the module that holds its code.
pub(crate) struct Function {
    raw: sys::CUfunction,
    module: Module,
}

// SAFETY: the driver lets any number of threads use a function and its module.
unsafe impl Send for Function {}
// SAFETY: the reason for `Send` holds for `Sync` too.
unsafe impl Sync for Function {}

impl Function {
    /// Loads the kernel `name` from a compiler's `image` now. Loading it at its first launch could wait
    /// for other lanes.
    pub(crate) fn load(
        context: &Arc<Context>,
        image: &[u8],
        name: &str,
    ) -> Result<Self, DeviceError> {
        let missing = || {
            DeviceError::Unsupported(format!(
                "the source has no `extern \"C\" __global__` function {name:?}"
            ))
        };
        let terminated = CString::new(name).map_err(|_| missing())?;
        context.with(|| {
            let (mut module, mut raw) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the image is complete, and the call writes one handle.
            unsafe { driver!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }?;
            let module = Module { raw: module, context: context.clone() };
            // SAFETY: the module is loaded, and the name ends in a zero byte.
            match unsafe {
                driver_status!(cuModuleGetFunction(&mut raw, module.raw, terminated.as_ptr()))
            }? {
                status::NOT_FOUND | status::INVALID_VALUE => Err(missing()),
                status => {
                    driver::check("cuModuleGetFunction", status).map(|()| Self { raw, module })
                }
            }
        })
    }

    /// Raises the kernel's limit on dynamic shared memory, which is 48 KiB by default.
    pub(crate) fn allow_shared_memory(&self, bytes: usize) -> Result<(), DeviceError> {
        self.set(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as c_int)
    }

    /// Allows clusters of more than 8 blocks.
    pub(crate) fn allow_large_clusters(&self) -> Result<(), DeviceError> {
        self.set(Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    }

    fn set(&self, attribute: Attribute, value: c_int) -> Result<(), DeviceError> {
        // SAFETY: the function is loaded, and the driver checks the value.
        self.module
            .context
            .with(|| unsafe { driver!(cuFuncSetAttribute(self.raw, attribute, value)) })
    }

    /// Returns how many clusters of such a launch can run at once on an idle GPU.
    pub(crate) fn max_active_clusters(&self, config: &LaunchConfig) -> Result<usize, DeviceError> {
        let config = LaunchConfig { dependent: false, ..*config };
        let (mut attributes, mut count) = (launch_attributes(&config), 0);
        let config = raw_config(&config, ptr::null_mut(), &mut attributes);
        // SAFETY: the call writes one integer, and the attributes outlive it.
        let query =
            || unsafe { driver!(cuOccupancyMaxActiveClusters(&mut count, self.raw, &config)) };
        self.module.context.with(query)?;
        Ok(count.unsigned_abs() as usize)
    }

    /// Returns the size in bytes of each parameter, or `None` if the driver is too old to report
    /// them. Without their `count`, it asks until the driver refuses.
    pub(crate) fn parameter_sizes(
        &self,
        count: Option<usize>,
    ) -> Result<Option<Vec<usize>>, DeviceError> {
        if !driver_has!(cuFuncGetParamInfo) {
            return Ok(None);
        }
        self.module.context.with(|| {
            let mut sizes = Vec::new();
            while count != Some(sizes.len()) {
                let mut size = 0;
                // SAFETY: the call writes two integers.
                match unsafe {
                    driver_status!(cuFuncGetParamInfo(self.raw, sizes.len(), &mut 0, &mut size))
                }? {
                    status::INVALID_VALUE => break,
                    status => driver::check("cuFuncGetParamInfo", status)?,
                }
                sizes.push(size);
            }
            Ok(Some(sizes))
        })
    }

    /// # Safety
    /// The context is current, `stream` is one of its streams, and `arguments` point to values of
    /// the kernel's parameter types. The kernel may use the memory that they name, and `self` lives,
    /// until it has finished. A dependent kernel itself waits for its predecessors.
    pub(crate) unsafe fn launch(
        &self,
        stream: *mut c_void,
        config: &LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        let LaunchConfig { grid: [x, y, z], block: [a, b, c], shared_memory, .. } = *config;
        let (stream, arguments, extra) = (stream.cast(), arguments.as_mut_ptr(), ptr::null_mut());
        let mut attributes = launch_attributes(config);
        if attributes.is_empty() {
            // SAFETY: the caller meets this function's contract.
            return unsafe {
                driver!(cuLaunchKernel(
                    self.raw,
                    x,
                    y,
                    z,
                    a,
                    b,
                    c,
                    shared_memory,
                    stream,
                    arguments,
                    extra
                ))
            };
        }
        let config = raw_config(config, stream, &mut attributes);
        // SAFETY: the caller meets this function's contract, and the attributes outlive the call.
        unsafe { driver!(cuLaunchKernelEx(&config, self.raw, arguments, extra)) }
    }

    /// Gives `node` another grid and other arguments. Launches that `graph` has had keep theirs.
    ///
    /// # Safety
    /// The context is current, `node` is a launch of this kernel in `graph`, and `arguments` point to values of
    /// its parameter types.
    pub(crate) unsafe fn set_node(
        &self,
        graph: &mut Executable,
        node: Node,
        config: &LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        let LaunchConfig { grid: [x, y, z], block: [a, b, c], shared_memory, .. } = *config;
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS_v2 {
            func: self.raw,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: a,
            blockDimY: b,
            blockDimZ: c,
            sharedMemBytes: shared_memory,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        // SAFETY: the caller meets this function's contract, and the driver copies the arguments.
        unsafe { driver!(cuGraphExecKernelNodeSetParams_v2(graph.raw, node.0, &parameters)) }
    }
}

/// The result points to `attributes`.
fn raw_config(
    config: &LaunchConfig,
    stream: sys::CUstream,
    attributes: &mut [sys::CUlaunchAttribute],
) -> sys::CUlaunchConfig {
    let LaunchConfig { grid: [x, y, z], block: [a, b, c], shared_memory, .. } = *config;
    sys::CUlaunchConfig {
        gridDimX: x,
        gridDimY: y,
        gridDimZ: z,
        blockDimX: a,
        blockDimY: b,
        blockDimZ: c,
        sharedMemBytes: shared_memory,
        hStream: stream,
        numAttrs: attributes.len() as u32,
        attrs: attributes.as_mut_ptr(),
    }
}

fn launch_attributes(config: &LaunchConfig) -> SmallVec<[sys::CUlaunchAttribute; 2]> {
    let mut attributes = SmallVec::new();
    let mut add = |id, value| attributes.push(sys::CUlaunchAttribute { id, pad: [0; 4], value });
    if config.cluster > 1 {
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (config.cluster, 1, 1);
        add(LaunchAttribute::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value);
    }
    if config.dependent {
        let value = sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 };
        add(LaunchAttribute::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value);
    }
    attributes
}
