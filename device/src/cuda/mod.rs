//! The CUDA device: the driver, cuBLAS, cuDNN and NVRTC, all found at run time.
//!
//! Every driver and library resource here has an owner that frees it, and every status is checked.
//! A failure while freeing is logged, since nobody is left to hear of it.
#![allow(unsafe_code, reason = "this is the boundary to the driver and its libraries")]

mod clock;
mod compiler;
pub(crate) mod cublas;
pub(crate) mod cublas_lt;
pub(crate) mod cudnn;
mod device;
mod disk_cache;
pub(crate) mod driver;
mod exit;
mod ffi;
pub(crate) mod foreign;
pub(crate) mod graph;
mod lane;
mod libraries;
mod memory;
mod module;
mod nvrtc;
pub(crate) mod staging;
mod turnstile;

pub use compiler::{Compiler, Options};
pub use device::{GpuDevice, GpuSettings};
pub use driver::{GpuInfo, driver_version, gpus};
pub(crate) use exit::{StopAtExit, rearm_exit_hook, stop_at_exit, watch_this_thread};
use ffi::freed;
pub(crate) use ffi::pointer;
pub use lane::GpuLane;
pub(crate) use lane::{Calls, LanePlan, PlanId};
pub use libraries::{Found, Libraries};
pub use module::{Function, Module, argument};
pub(crate) use turnstile::Turnstile;

/// Compiles `source` for `capability` without a GPU. It gives `None` without NVRTC, and says so.
#[cfg(test)]
pub(crate) fn compile_or_skip(
    source: &str,
    capability: (u32, u32),
) -> Option<Result<Vec<u8>, crate::DeviceError>> {
    Some(Compiler::for_test(capability)?.compile(source, Options::default()))
}
