//! Asks for another core's cache lines ahead of their use, and keeps cores off each other's.
//!
//! A task is written by its submitter, then by a worker, and is freed by a submitter again. Taken one
//! by one, between the atomic operations that keep a core from running ahead, those lines cost more
//! than everything else in a submit.
#![allow(unsafe_code, reason = "a prefetch instruction")]

const LINE: usize = 64;
/// The bytes before its value in which an `Arc` keeps its counts.
const COUNTS: usize = 2 * size_of::<usize>();

/// As the first field of a `#[repr(C)]` value in an `Arc`, it puts the other fields on another line than
/// the counts. A clone on one core then takes nothing from readers on the others. Unlike a larger
/// alignment, it does not slow the allocator down.
#[derive(Clone, Copy, Default)]
pub struct RefCountPadding {
    _bytes: [u128; (LINE - COUNTS) / size_of::<u128>()],
}

/// Starts to fetch `value` for writing, with its counts if it is in an `Arc`.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).addr();
    let first = start.saturating_sub(COUNTS) / LINE * LINE;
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
