//! Prefetches cache lines that another core wrote, and keeps cores off each other's lines.
//!
//! A task is written by its submitter, then by a worker, and is then freed by a submitter. Without
//! prefetching, its cache lines arrive one at a time, because the atomic operations in between keep
//! the core from running ahead. That costs more than everything else in a submit.
#![allow(unsafe_code, reason = "a prefetch instruction")]

const LINE: usize = 64;
/// The bytes before its value in which an `Arc` keeps its reference counts.
const COUNTS: usize = 2 * size_of::<usize>();

/// As the first field of a `#[repr(C)]` value in an `Arc`, this puts the other fields on a
/// different cache line from the reference counts. A clone on one core then does not take the line
/// from readers on other cores. Unlike a larger alignment, it does not slow the allocator down.
#[derive(Clone, Copy, Default)]
pub struct RefCountPadding {
    _bytes: [u128; (LINE - COUNTS) / size_of::<u128>()],
}

/// Starts to fetch `value` for writing, with its counts if it is in an `Arc`.
#[inline]
pub(super) fn prefetch<T: ?Sized>(value: &T) {
    let address = std::ptr::from_ref(value).addr();
    let (mut line, end) =
        (address.saturating_sub(COUNTS) / LINE * LINE, address + size_of_val(value));
    while line < end {
        prefetch_line(line);
        line += LINE;
    }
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
