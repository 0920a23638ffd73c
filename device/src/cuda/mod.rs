//! The CUDA device: the driver, cuBLAS, cuDNN and NVRTC, all found at run time.
//!
//! Every driver and library resource here has an owner that frees it, and every status is checked.
//! A failure while freeing is logged, since nobody is left to hear of it.
#![allow(unsafe_code, reason = "this is the boundary to the driver and its libraries")]

mod clock;
pub(crate) mod cublas;
pub(crate) mod cublas_lt;
pub(crate) mod cudnn;
mod device;
pub(crate) mod driver;
mod exit;
pub(crate) mod foreign;
pub(crate) mod graph;
mod lane;
mod libraries;
mod memory;
mod module;
mod nvrtc;
pub(crate) mod staging;
mod turnstile;

pub use device::{GpuDevice, GpuSettings};
pub use driver::{GpuInfo, driver_version, gpus};
pub(crate) use exit::{StopAtExit, rearm_exit_hook, stop_at_exit, watch_this_thread};
pub use lane::GpuLane;
pub(crate) use lane::{Calls, LanePlan, PlanId};
pub use libraries::{Found, Libraries};
pub use module::{Function, Module, argument};
#[cfg(test)]
pub(crate) use nvrtc::compile_or_skip;
pub(crate) use turnstile::Turnstile;

/// Logs a failure to free something.
fn freed(outcome: Result<(), crate::DeviceError>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "a CUDA resource was not freed");
    }
}

/// A device address as the libraries take it.
pub(crate) fn pointer(address: usize) -> *mut std::ffi::c_void {
    std::ptr::without_provenance_mut(address)
}
