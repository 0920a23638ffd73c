//! The driver has 8 hardware queues unless it is asked for more, and lanes that share one take turns.
#![allow(unsafe_code, reason = "sets a variable of the environment")]

use std::env;

const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const USUAL: usize = 8;

/// More queues make the driver start more slowly, so they are asked for only where they help.
///
/// # Safety
/// The process has only this thread.
pub unsafe fn ask_for(lanes: usize) {
    if lanes > USUAL && env::var_os(VARIABLE).is_none() {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(VARIABLE, "32") };
    }
}
