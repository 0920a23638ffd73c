//! Owners of the resources of the CUDA driver, cuBLAS, cuDNN and NVRTC, which are all loaded at run
//! time.
//!
//! Every resource has an owner that frees it, and every status is checked. A failure while freeing
//! is logged, because a destructor cannot return it.
#![allow(unsafe_code, reason = "this is the boundary to the driver and its libraries")]

mod clock;
mod compiler;
pub(crate) mod cublas;
pub(crate) mod cublas_lt;
pub(crate) mod cudnn;
mod device;
pub(crate) mod driver;
mod exit;
mod ffi;
pub(crate) mod foreign;
pub(crate) mod graph;
mod handles;
mod host_copy;
mod lane;
mod libraries;
mod memory;
mod module;
mod mutex;
mod nvrtc;
mod pinned;
mod plan_id;
pub(crate) mod staging;
mod tensor_map;

pub use compiler::{Compiler, Options};
pub(crate) use device::Gpu;
pub use driver::{GpuInfo, driver_version, gpus};
pub(crate) use exit::{StopAtExit, install_exit_guard, register_exit_handler, stop_at_exit};
pub(crate) use ffi::pointer;
use ffi::warn_if_not_freed;
pub(crate) use handles::{PlanningHandles, call};
pub(crate) use host_copy::HostCopier;
pub use lane::Lane;
pub(crate) use lane::{Calls, LanePlan, Purpose};
pub use libraries::{Found, Libraries};
pub(crate) use module::Function;
pub use module::LaunchConfig;
pub(crate) use mutex::GpuMutex;
pub use pinned::{PinnedBlock, PinnedPool};
pub(crate) use plan_id::PlanId;
pub use staging::Sink;
pub use tensor_map::{Swizzle, TensorMap};

/// Each lane has this many events, and reuses them in rotation.
pub const EVENTS_PER_LANE: usize = 32;
