//! Calls into the driver, and turns their statuses into errors.

use std::ffi::CStr;
use std::ptr;

use crate::error::DeviceError;

/// The statuses that callers tell apart, by their names in `cuda.h`.
pub(crate) mod status {
    pub(crate) const SUCCESS: u32 = 0;
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const NO_DEVICE: u32 = 100;
    pub(crate) const NOT_FOUND: u32 = 500;
    pub(crate) const NOT_READY: u32 = 600;
}

/// Statuses after which the context is unusable until the process ends.
const STICKY: [u32; 17] =
    [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// Makes a driver call and gives its status as a `u32`. It fails only if there is no such function.
macro_rules! driver_status {
    ($call:ident($($argument:expr),* $(,)?)) => {
        match $crate::cuda::driver::api().and_then(|api| api.$call.get()) {
            Ok(function) => Ok(function($($argument),*)),
            Err(error) => Err::<u32, $crate::error::DeviceError>(error),
        }
    };
}
pub(crate) use driver_status;

/// Makes a driver call, and names it in the error.
macro_rules! driver {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::driver_status!($call($($argument),*))
            .and_then(|status| $crate::cuda::driver::check(stringify!($call), status))
    };
}
pub(crate) use driver;

/// Whether the installed driver has a function that is newer than the oldest supported driver.
macro_rules! driver_has {
    ($call:ident) => {
        $crate::cuda::driver::api().is_ok_and(|api| api.$call.exists())
    };
}
pub(crate) use driver_has;

/// Turns the status of the function `call` into an error, unless it is success.
#[inline]
pub(crate) fn check(call: &'static str, status: u32) -> Result<(), DeviceError> {
    if status == status::SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &'static str, status: u32) -> DeviceError {
    match status {
        status::OUT_OF_MEMORY => DeviceError::OutOfMemory { call },
        _ if STICKY.contains(&status) => DeviceError::Fatal { call, status: describe(status) },
        _ => DeviceError::Call { call, status: describe(status) },
    }
}

/// Gives a status's name and number, as in `CUDA_ERROR_LAUNCH_FAILED (719)`.
fn describe(status: u32) -> String {
    let mut name = ptr::null();
    // SAFETY: the call points `name` at a static string, or leaves it null for a status that the
    // driver does not know.
    let name = unsafe {
        let known =
            matches!(driver_status!(cuGetErrorName(status, &mut name)), Ok(status::SUCCESS));
        (known && !name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
    };
    format!("{} ({status})", name.as_deref().unwrap_or("an unknown status"))
}
