//! The driver's functions, as `cuda.h` declares them.
//!
//! A newer driver may write a value that no Rust enum knows, which would be undefined behaviour. So
//! statuses and all other enums that the driver writes are plain integers here.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS_v2, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent,
    CUfunction, CUfunction_attribute, CUgraph, CUgraphEdgeData, CUgraphExec, CUgraphNode, CUkernel,
    CUlaunchConfig, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp,
    CUmemGenericAllocationHandle, CUmodule, CUstream, CUstreamCaptureMode, CUtensorMap,
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};
use libloading::Library;

use crate::error::{CudaVersion, DeviceError};

/// A function of the driver, which an old driver may lack.
pub(crate) struct Entry<F> {
    function: Option<F>,
    name: &'static str,
    /// The first version of CUDA whose driver has the function.
    since: CudaVersion,
}

impl<F: Copy> Entry<F> {
    /// # Safety
    /// `F` is the type of the function `name`, and the entry is not used once `library` is closed.
    unsafe fn bind(library: &Library, name: &'static str, since: CudaVersion) -> Self {
        // SAFETY: the caller meets this function's contract.
        let function = unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol);
        Self { function, name, since }
    }

    pub(crate) fn exists(&self) -> bool {
        self.function.is_some()
    }

    /// Returns the function, or an error that names the version of the driver that is needed.
    #[inline]
    pub(crate) fn get(&self) -> Result<F, DeviceError> {
        self.function.ok_or_else(|| missing(self.name, self.since))
    }
}

#[cold]
fn missing(name: &str, since: CudaVersion) -> DeviceError {
    DeviceError::Unsupported(format!(
        "the NVIDIA driver lacks {name}; update it to one for CUDA {since} or later"
    ))
}

macro_rules! driver_api {
    ($(since($major:literal, $minor:literal) { $(fn $name:ident($($parameter:ty),*);)* })*) => {
        /// The table of the driver's functions. Each returns a status.
        #[allow(non_snake_case, clippy::type_complexity, reason = "these are the C declarations")]
        pub(crate) struct Api {
            $($(pub(crate) $name: Entry<unsafe extern "C" fn($($parameter),*) -> u32>,)*)*
        }

        impl Api {
            /// # Safety
            /// `library` is NVIDIA's driver, and the table is not used once it is closed.
            pub(super) unsafe fn bind(library: &Library) -> Self {
                Self {$($(
                    // SAFETY: the caller meets this function's contract.
                    $name: unsafe {
                        Entry::bind(library, stringify!($name), CudaVersion::new($major, $minor))
                    },
                )*)*}
            }

            /// Fails unless the table has every function that a driver for `version` should have.
            pub(super) fn require(&self, version: CudaVersion) -> Result<(), DeviceError> {
                $($(if self.$name.since <= version {
                    self.$name.get()?;
                })*)*
                Ok(())
            }
        }
    };
}

driver_api! {
    since(12, 0) {
        fn cuInit(c_uint);
        fn cuDriverGetVersion(*mut c_int);
        fn cuGetErrorName(u32, *mut *const c_char);

        fn cuDeviceGetCount(*mut c_int);
        fn cuDeviceGet(*mut CUdevice, c_int);
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        fn cuDeviceTotalMem_v2(*mut usize, CUdevice);

        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        fn cuDevicePrimaryCtxRelease_v2(CUdevice);
        fn cuCtxSetCurrent(CUcontext);
        fn cuCtxPushCurrent_v2(CUcontext);
        fn cuCtxPopCurrent_v2(*mut CUcontext);
        fn cuCtxSynchronize();
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);

        fn cuStreamCreate(*mut CUstream, c_uint);
        fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        fn cuStreamDestroy_v2(CUstream);
        fn cuStreamQuery(CUstream);
        fn cuStreamSynchronize(CUstream);
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
        fn cuStreamIsCapturing(CUstream, *mut u32);
        fn cuStreamEndCapture(CUstream, *mut CUgraph);
        fn cuThreadExchangeStreamCaptureMode(*mut u32);

        fn cuEventCreate(*mut CUevent, c_uint);
        fn cuEventDestroy_v2(CUevent);
        fn cuEventRecord(CUevent, CUstream);
        fn cuEventQuery(CUevent);
        fn cuEventElapsedTime(*mut f32, CUevent, CUevent);

        fn cuMemGetInfo_v2(*mut usize, *mut usize);
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
        fn cuMemFree_v2(CUdeviceptr);
        fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        fn cuMemFreeHost(*mut c_void);
        fn cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
        fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);

        fn cuMemGetAllocationGranularity(
            *mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags
        );
        fn cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
        fn cuMemAddressFree(CUdeviceptr, usize);
        fn cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64);
        fn cuMemRelease(CUmemGenericAllocationHandle);
        fn cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
        fn cuMemUnmap(CUdeviceptr, usize);
        fn cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);

        fn cuModuleLoadData(*mut CUmodule, *const c_void);
        fn cuModuleUnload(CUmodule);
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        fn cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
        fn cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
        fn cuOccupancyMaxActiveClusters(*mut c_int, CUfunction, *const CUlaunchConfig);
        fn cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
            *mut *mut c_void, *mut *mut c_void
        );
        fn cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
        fn cuTensorMapEncodeTiled(
            *mut CUtensorMap, CUtensorMapDataType, u32, *mut c_void, *const u64, *const u64,
            *const u32, *const u32, CUtensorMapInterleave, CUtensorMapSwizzle,
            CUtensorMapL2promotion, CUtensorMapFloatOOBfill
        );

        fn cuGraphCreate(*mut CUgraph, c_uint);
        fn cuGraphDestroy(CUgraph);
        fn cuGraphGetNodes(CUgraph, *mut CUgraphNode, *mut usize);
        fn cuGraphNodeGetType(CUgraphNode, *mut u32);
        fn cuGraphKernelNodeGetParams_v2(CUgraphNode, *mut CUDA_KERNEL_NODE_PARAMS_v2);
        fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        fn cuGraphExecKernelNodeSetParams_v2(
            CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS_v2
        );
        fn cuGraphExecDestroy(CUgraphExec);
        fn cuGraphLaunch(CUgraphExec, CUstream);
    }
    since(12, 3) {
        fn cuStreamBeginCaptureToGraph(
            CUstream, CUgraph, *const CUgraphNode, *const CUgraphEdgeData, usize, CUstreamCaptureMode
        );
        fn cuStreamUpdateCaptureDependencies_v2(
            CUstream, *mut CUgraphNode, *const CUgraphEdgeData, usize, c_uint
        );
        fn cuStreamGetCaptureInfo_v3(
            CUstream, *mut u32, *mut u64, *mut CUgraph, *mut *const CUgraphNode,
            *mut *const CUgraphEdgeData, *mut usize
        );
        fn cuFuncGetName(*mut *const c_char, CUfunction);
        fn cuKernelGetName(*mut *const c_char, CUkernel);
    }
    since(12, 4) {
        fn cuFuncGetParamInfo(CUfunction, usize, *mut usize, *mut usize);
    }
}
