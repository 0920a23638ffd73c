//! Measures the host memory that cuDNN itself loses, so that a test can tell it from the runtime's.
#![allow(unsafe_code, reason = "calls cuDNN and the C library directly")]

use cudarc::cudnn::result::{create_handle, destroy_handle};

/// Returns the bytes of the heap that stay allocated for each cuDNN handle that is made and destroyed.
///
/// A runtime must have loaded cuDNN, a context must be current, and no other thread may allocate.
pub fn cudnn_leak_per_handle() -> usize {
    const HANDLES: usize = 20;
    let heap_after_handles = || {
        for _ in 0..HANDLES {
            // SAFETY: the handle is new, and is not used again.
            unsafe { destroy_handle(create_handle().unwrap()) }.unwrap();
        }
        // SAFETY: the call only reads the allocator's counters.
        unsafe { libc::mallinfo() }.uordblks as usize
    };
    let before = heap_after_handles();
    heap_after_handles().saturating_sub(before) / HANDLES
}
