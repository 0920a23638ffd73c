//! A cuDNN handle, tied to one stream, and owners for cuDNN's descriptors.

pub(crate) mod backend;
pub(crate) mod bindings;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, cudnnBackendDescriptorType_t,
    cudnnDataType_t, cudnnDirectionMode_t, cudnnForwardMode_t, cudnnHandle_t, cudnnMathType_t,
    cudnnRNNAlgo_t, cudnnRNNBiasMode_t, cudnnRNNClipMode_t, cudnnRNNDataLayout_t,
    cudnnRNNInputMode_t, cudnnRNNMode_t, cudnnWgradMode_t,
};

use super::driver::Stream;
use super::ffi::{api, warn_if_not_freed};
use super::graph::between_captures;
use crate::error::DeviceError;
use crate::tensor::DType;

/// A descriptor of any type, or an address on the device.
pub(crate) type Raw = *mut c_void;

api! {
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetErrorString(u32) -> *const c_char;
    fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
    fn cudnnGraphVersionCheck() -> u32;
    fn cudnnOpsVersionCheck() -> u32;
    fn cudnnCnnVersionCheck() -> u32;
    fn cudnnAdvVersionCheck() -> u32;
    fn cudnnCreate(*mut cudnnHandle_t) -> u32;
    fn cudnnDestroy(cudnnHandle_t) -> u32;
    fn cudnnSetStream(cudnnHandle_t, Raw) -> u32;

    fn cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, *mut Raw) -> u32;
    fn cudnnBackendDestroyDescriptor(Raw) -> u32;
    fn cudnnBackendSetAttribute(
        Raw, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, i64, *const c_void
    ) -> u32;
    fn cudnnBackendGetAttribute(
        Raw, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, i64, *mut i64, *mut c_void
    ) -> u32;
    fn cudnnBackendFinalize(Raw) -> u32;
    fn cudnnBackendExecute(cudnnHandle_t, Raw, Raw) -> u32;

    fn cudnnCreateTensorDescriptor(*mut Raw) -> u32;
    fn cudnnDestroyTensorDescriptor(Raw) -> u32;
    fn cudnnSetTensorNdDescriptor(Raw, cudnnDataType_t, c_int, *const c_int, *const c_int) -> u32;
    fn cudnnCreateDropoutDescriptor(*mut Raw) -> u32;
    fn cudnnDestroyDropoutDescriptor(Raw) -> u32;
    fn cudnnSetDropoutDescriptor(Raw, cudnnHandle_t, f32, Raw, usize, u64) -> u32;
    fn cudnnCreateRNNDescriptor(*mut Raw) -> u32;
    fn cudnnDestroyRNNDescriptor(Raw) -> u32;
    fn cudnnSetRNNDescriptor_v8(
        Raw, cudnnRNNAlgo_t, cudnnRNNMode_t, cudnnRNNBiasMode_t, cudnnDirectionMode_t,
        cudnnRNNInputMode_t, cudnnDataType_t, cudnnDataType_t, cudnnMathType_t,
        i32, i32, i32, i32, Raw, u32
    ) -> u32;
    fn cudnnRNNSetClip_v9(Raw, cudnnRNNClipMode_t, f64, f64) -> u32;
    fn cudnnCreateRNNDataDescriptor(*mut Raw) -> u32;
    fn cudnnDestroyRNNDataDescriptor(Raw) -> u32;
    fn cudnnSetRNNDataDescriptor(
        Raw, cudnnDataType_t, cudnnRNNDataLayout_t, c_int, c_int, c_int, *const c_int, *mut c_void
    ) -> u32;
    fn cudnnGetRNNWeightSpaceSize(cudnnHandle_t, Raw, *mut usize) -> u32;
    fn cudnnGetRNNWeightParams(
        cudnnHandle_t, Raw, i32, usize, Raw, i32, Raw, *mut Raw, Raw, *mut Raw
    ) -> u32;
    fn cudnnGetRNNTempSpaceSizes(
        cudnnHandle_t, Raw, cudnnForwardMode_t, Raw, *mut usize, *mut usize
    ) -> u32;
    fn cudnnRNNForward(
        cudnnHandle_t, Raw, cudnnForwardMode_t, *const i32, Raw, Raw, Raw, Raw, Raw, Raw, Raw,
        Raw, Raw, Raw, usize, Raw, usize, Raw, usize, Raw
    ) -> u32;
    fn cudnnRNNBackwardData_v8(
        cudnnHandle_t, Raw, *const i32, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw,
        Raw, Raw, Raw, Raw, usize, Raw, usize, Raw, usize, Raw
    ) -> u32;
    fn cudnnRNNBackwardWeights_v8(
        cudnnHandle_t, Raw, cudnnWgradMode_t, *const i32, Raw, Raw, Raw, Raw, Raw, Raw,
        usize, Raw, usize, Raw, usize, Raw
    ) -> u32;
}

/// Makes a cuDNN call, and names it in the error.
macro_rules! cudnn {
    ($api:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($call), ($api.$call)($($argument),*))
    };
}
pub(crate) use cudnn;

/// A release of cuDNN 9 or later, as 10,000 × major + 100 × minor + patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(usize);

impl Version {
    pub(crate) const fn new(major: usize, minor: usize) -> Self {
        Self(10_000 * major + 100 * minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}

impl Api {
    pub(crate) fn version(&self) -> Version {
        // SAFETY: the call takes no argument and needs no GPU.
        Version(unsafe { (self.cudnnGetVersion)() })
    }

    /// Fails unless this cuDNN is `needed` or later. `feature` is plural, as in "bf16 RNNs".
    pub(crate) fn require(&self, needed: Version, feature: &str) -> Result<(), DeviceError> {
        match self.version() {
            version if version >= needed => Ok(()),
            version => Err(DeviceError::Unsupported(format!(
                "{feature} need cuDNN {needed} or later, and this is cuDNN {version}"
            ))),
        }
    }

    pub(crate) fn check(&self, call: &'static str, status: u32) -> Result<(), DeviceError> {
        if status == 0 {
            return Ok(());
        }
        let mut detail = [0u8; 512];
        // SAFETY: `cudnnGetLastErrorString` writes at most the given length, and
        // `cudnnGetErrorString` returns a static string for any value.
        let name = unsafe {
            (self.cudnnGetLastErrorString)(detail.as_mut_ptr().cast(), detail.len() - 1);
            CStr::from_ptr((self.cudnnGetErrorString)(status)).to_string_lossy()
        };
        let detail = CStr::from_bytes_until_nul(&detail).unwrap_or_default();
        let words = format!("{name} ({status}) {}", detail.to_string_lossy());
        let words = words.trim_end().to_owned();
        Err(match status / 1000 {
            3 => DeviceError::Unsupported(format!("{call} refused: {words}")),
            _ => DeviceError::Call { call, status: words },
        })
    }
}

pub(crate) fn data_type(dtype: DType) -> cudnnDataType_t {
    match dtype {
        DType::F32 => cudnnDataType_t::CUDNN_DATA_FLOAT,
        DType::F16 => cudnnDataType_t::CUDNN_DATA_HALF,
        DType::BF16 => cudnnDataType_t::CUDNN_DATA_BFLOAT16,
        DType::F64 => cudnnDataType_t::CUDNN_DATA_DOUBLE,
        _ => unreachable!("a layer takes only floats, and not {dtype}"),
    }
}

pub(crate) struct Handle {
    pub(crate) raw: cudnnHandle_t,
    pub(crate) api: &'static Api,
    stream: Arc<Stream>,
}

// SAFETY: a handle may move between threads as long as only one uses it at a time, and this type is
// not `Sync`.
unsafe impl Send for Handle {}

impl Handle {
    pub(super) fn new(api: &'static Api, stream: Arc<Stream>) -> Result<Self, DeviceError> {
        // The lock also keeps two handles from being created at once, which cuDNN forbids for the
        // first one.
        let context = stream.context.clone();
        between_captures(|| {
            context.with(|| {
                let mut raw = ptr::null_mut();
                // SAFETY: the call writes one handle.
                unsafe { cudnn!(api, cudnnCreate(&mut raw)) }?;
                let handle = Self { raw, api, stream };
                // SAFETY: the handle owns the stream.
                unsafe { cudnn!(api, cudnnSetStream(raw, handle.stream.raw.cast())) }?;
                Ok(handle)
            })
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used again.
        let destroy = || unsafe { cudnn!(self.api, cudnnDestroy(self.raw)) };
        warn_if_not_freed(between_captures(|| self.stream.context.with(destroy)));
    }
}

type Destroy = unsafe extern "C" fn(Raw) -> u32;

/// Owns a descriptor of any type.
pub(crate) struct Descriptor {
    pub(crate) raw: Raw,
    api: &'static Api,
    destroy: Destroy,
}

// SAFETY: a descriptor is host memory that belongs to no thread, and it is not `Sync`.
unsafe impl Send for Descriptor {}

/// Defines constructors, each from a pair of cuDNN's functions.
macro_rules! constructors {
    ($($name:ident: $create:ident, $destroy:ident;)*) => {$(
        pub(crate) fn $name(api: &'static Api) -> Result<Self, DeviceError> {
            let mut raw = ptr::null_mut();
            // SAFETY: the call writes one descriptor.
            unsafe { cudnn!(api, $create(&mut raw)) }?;
            Ok(Self { raw, api, destroy: api.$destroy })
        }
    )*};
}

impl Descriptor {
    constructors! {
        tensor: cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor;
        dropout: cudnnCreateDropoutDescriptor, cudnnDestroyDropoutDescriptor;
        rnn: cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor;
        rnn_data: cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor;
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `self` owns the descriptor, and `destroy` is the function for its type.
        let status = unsafe { (self.destroy)(self.raw) };
        warn_if_not_freed(self.api.check("destroying a cuDNN descriptor", status));
    }
}
