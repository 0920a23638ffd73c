//! Shares tensors with other libraries by DLPack, whose C structures are declared here.
#![allow(unsafe_code, reason = "exchanges raw pointers with other libraries")]

mod export;
mod import;

use std::ffi::{CStr, c_void};

use gpulanes::{DeviceKind, Scope};

pub(crate) use self::export::{Request, export};
pub(crate) use self::import::{import, is_on_gpu, release_imports, stop_releasing};

/// The values of `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// The version that is written, and the major version that is read.
const VERSION: [u32; 2] = [1, 0];
/// The bits of [`Versioned::flags`].
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// The device type and index by which DLPack knows the scope's device.
pub(crate) fn device_of(scope: &Scope) -> (i32, i32) {
    match scope.device_kind() {
        DeviceKind::Cuda(ordinal) => (CUDA, ordinal as i32),
        _ => (CPU, 0),
    }
}

/// A `DLTensor`.
#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. It may be null if the tensor is row-major.
    strides: *const i64,
    byte_offset: u64,
}

/// A `DLManagedTensor`, which is all that libraries from before version 1.0 know.
#[repr(C)]
struct Unversioned {
    tensor: RawTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: RawTensor,
}

/// What a capsule holds.
trait Managed: Sized {
    /// The capsule's name, before and after a consumer has taken the tensor.
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(tensor: RawTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;

    /// The tensor with its flags, or `None` if they have the layout of another major version.
    fn contents(&self) -> Option<(&RawTensor, u64)>;

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(tensor: RawTensor, _: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter: Some(deleter) }
    }

    fn contents(&self) -> Option<(&RawTensor, u64)> {
        Some((&self.tensor, 0))
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(tensor: RawTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            version: VERSION,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
            flags,
            tensor,
        }
    }

    fn contents(&self) -> Option<(&RawTensor, u64)> {
        (self.version[0] == VERSION[0]).then_some((&self.tensor, self.flags))
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}
