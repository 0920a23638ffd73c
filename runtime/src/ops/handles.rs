//! Raw CUDA handles, in types that depend on no bindings.

use std::ffi::c_void;
use std::ptr;

macro_rules! raw_handles {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub(super) usize);

        impl $name {
            /// Wraps a raw value, cast from the type of your bindings.
            pub fn from_ptr(raw: *mut c_void) -> Self {
                Self(raw.expose_provenance())
            }

            /// The raw value, to be cast to the type of your bindings.
            pub fn as_ptr(self) -> *mut c_void {
                ptr::with_exposed_provenance_mut(self.0)
            }
        }
    )*};
}

raw_handles! {
    /// A lane's `CUstream`, which is also a `cudaStream_t`.
    CudaStream;
    /// A `CUevent`, which is also a `cudaEvent_t`.
    CudaEvent;
    /// A lane's `cublasHandle_t`, with its stream and workspace set.
    CublasHandle;
    /// A lane's `cudnnHandle_t`, with its stream set.
    CudnnHandle;
    /// An address in a device's memory. For the CPU device it is a host address.
    DevicePointer;
}
