//! Host memory, and safe access to it for the CPU forms of ops.
#![allow(unsafe_code, reason = "this is the boundary to host memory")]

mod host;
mod limits;
pub(crate) mod matmul;
pub(crate) mod memory;
mod real;

pub(crate) use host::pieces;
pub use host::{Host, HostSlice};
pub(crate) use limits::{free_address_space, memory_bytes};
pub(crate) use real::Real;

use crate::tensor::View;

/// Fills `view` with one-bits, which are NaN in every float dtype.
///
/// # Safety
/// The view is dense and mapped, and no other thread uses it.
pub(crate) unsafe fn poison(view: &View) {
    // SAFETY: the caller promises that these bytes are mapped and this task's to write.
    unsafe { host::pointer(view, 0).write_bytes(0xff, view.bytes()) };
}
