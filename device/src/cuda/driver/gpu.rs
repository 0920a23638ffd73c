//! The driver's version and the GPUs that it lists.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};

use super::call::{check, driver, driver_status, status};
use super::load::api;
use crate::error::{CudaVersion, DeviceError, LoadError};
use crate::fork::Process;

/// Older drivers cannot capture a stream into an existing graph, which is how graphs are built.
const MIN_DRIVER: CudaVersion = CudaVersion::new(12, 3);
/// This is Volta. The kernels are not written for older GPUs, which current libraries have dropped
/// too.
const MIN_CAPABILITY: (u32, u32) = (7, 0);

/// The process that initialised the driver.
static INITIALISED_IN: OnceLock<Process> = OnceLock::new();

/// Whether this is a forked child of the process that initialised the driver. CUDA does not work there.
pub(crate) fn is_forked() -> bool {
    INITIALISED_IN.get().is_some_and(|process| !process.is_current())
}

/// The newest CUDA that the installed driver supports.
pub fn driver_version() -> Result<CudaVersion, DeviceError> {
    let mut version = 0;
    // SAFETY: the call writes one integer, and needs no initialisation.
    unsafe { driver!(cuDriverGetVersion(&mut version)) }?;
    Ok(CudaVersion::from_number(version.unsigned_abs()))
}

/// A GPU as the driver describes it.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// The total memory, in bytes.
    pub memory: usize,
    /// The compute capability, as its major and minor number.
    pub capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most bytes of shared memory that a block may have, once its kernel has opted in.
    pub max_shared_memory: usize,
    /// Whether pages can be mapped into reserved addresses, which is how the pool grows.
    has_virtual_memory: bool,
    pub(super) handle: CUdevice,
}

impl GpuInfo {
    fn query(ordinal: c_int) -> Result<Self, DeviceError> {
        let (mut handle, mut name, mut memory) = (0, [0u8; 256], 0);
        // SAFETY: each call writes one value. The name's last byte stays zero.
        unsafe {
            driver!(cuDeviceGet(&mut handle, ordinal))?;
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, handle))?;
            driver!(cuDeviceTotalMem_v2(&mut memory, handle))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, handle)) }
                .map(|()| value.unsigned_abs())
        };
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            memory,
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            max_shared_memory: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as usize,
            has_virtual_memory: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
            )? != 0,
            handle,
        })
    }

    /// Fails with the reason if gpulanes cannot run on this GPU, whatever libraries are installed.
    pub fn check_usable(&self) -> Result<(), LoadError> {
        let (name, capability) = (self.name.clone(), self.capability);
        if capability < MIN_CAPABILITY {
            return Err(LoadError::OldGpu { name, capability, needed: MIN_CAPABILITY });
        }
        if !self.has_virtual_memory {
            return Err(LoadError::NoVirtualMemory { name });
        }
        Ok(())
    }
}

/// Lists the GPUs by ordinal. It fails if the driver is too old, or in a forked child.
pub fn gpus() -> Result<Vec<GpuInfo>, DeviceError> {
    if is_forked() {
        return Err(LoadError::Forked.into());
    }
    let version = driver_version()?;
    if version < MIN_DRIVER {
        return Err(LoadError::OldDriver { version, needed: MIN_DRIVER }.into());
    }
    api()?.require(MIN_DRIVER)?;
    INITIALISED_IN.get_or_init(Process::current);
    // SAFETY: the flags must be zero.
    match unsafe { driver_status!(cuInit(0)) }? {
        status::NO_DEVICE => return Ok(Vec::new()),
        status => check("cuInit", status)?,
    }
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { driver!(cuDeviceGetCount(&mut count)) }?;
    (0..count).map(GpuInfo::query).collect()
}
