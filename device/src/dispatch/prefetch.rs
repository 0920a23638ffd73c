//! Asks for another core's cache lines ahead of their use.
//!
//! A task is written by its submitter, then by a worker, and is freed by a submitter again. Taken one
//! by one, between the atomic operations that keep a core from running ahead, those lines cost more
//! than everything else in a submit.
#![allow(unsafe_code, reason = "a prefetch instruction")]

const LINE: usize = 64;

/// Starts to fetch `value` for writing.
#[inline]
pub(super) fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).addr();
    // From a little before it, where an `Arc` keeps its counts.
    let first = start.saturating_sub(2 * size_of::<usize>()) / LINE * LINE;
    (first..start + size_of_val(value)).step_by(LINE).for_each(prefetch_line);
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch_line(address: usize) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    };
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: usize) {}
