//! Requests more hardware queues from the driver. It has 8 by default, and lanes that share one cannot
//! overlap.
#![allow(unsafe_code, reason = "sets a variable of the environment")]

use std::env;

const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const DEFAULT_QUEUES: usize = 8;

/// More queues make the driver start more slowly, so they are asked for only where they help.
///
/// # Safety
/// The process has only this thread.
pub unsafe fn request_for(lanes: usize) {
    if lanes > DEFAULT_QUEUES && env::var_os(VARIABLE).is_none() {
        // SAFETY: the caller guarantees that no other thread exists to read the environment.
        unsafe { env::set_var(VARIABLE, "32") };
    }
}
