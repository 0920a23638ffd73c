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
pub(crate) mod driver;
mod exit;
mod ffi;
pub(crate) mod foreign;
pub(crate) mod graph;
mod handles;
mod lane;
mod libraries;
mod memory;
mod module;
mod mutex;
mod nvrtc;
mod plan_id;
pub(crate) mod staging;
mod tensor_map;

pub use compiler::{Compiler, Options};
pub(crate) use device::Gpu;
pub use driver::{GpuInfo, driver_version, gpus};
pub(crate) use exit::{StopAtExit, rearm_exit_hook, stop_at_exit, watch_this_thread};
use ffi::freed;
pub(crate) use ffi::pointer;
pub(crate) use handles::{PlanningHandles, call};
pub use lane::Lane;
pub(crate) use lane::{Calls, LanePlan, Purpose};
pub use libraries::{Found, Libraries};
pub(crate) use module::Function;
pub use module::LaunchConfig;
pub(crate) use mutex::GpuMutex;
pub(crate) use plan_id::PlanId;
pub use tensor_map::{Swizzle, TensorMap};

/// Each lane has this many events, and records them in turn.
pub const EVENTS_PER_LANE: usize = 32;
