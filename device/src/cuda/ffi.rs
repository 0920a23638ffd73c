//! Helpers that the bindings of all of NVIDIA's libraries share.

use std::ffi::c_void;

use crate::error::DeviceError;

/// Defines `Api`, a table of a library's functions. Statuses are plain integers.
macro_rules! api {
    ($(fn $name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "these are the C declarations")]
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Api {
            /// Looks up every function in `library`. If one is missing, the error is its name.
            ///
            /// # Safety
            /// `library` is the one that declares these functions.
            pub(in crate::cuda) unsafe fn bind(
                library: &'static libloading::Library,
            ) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the caller meets this function's contract, and the library is never
                    // unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,
                )*})
            }
        }
    };
}
pub(super) use api;

/// Logs a failure to free something, which a destructor cannot return.
pub(super) fn warn_if_not_freed(outcome: Result<(), DeviceError>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "a CUDA resource was not freed");
    }
}

/// Converts a device address to the pointer that the libraries take.
pub(crate) fn pointer(address: usize) -> *mut c_void {
    std::ptr::without_provenance_mut(address)
}
