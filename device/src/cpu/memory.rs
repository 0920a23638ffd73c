//! The CPU device's pool: a reserved range of host addresses that pages are mapped into, as on a GPU.

use std::io;
use std::ops::Range;
use std::ptr;

use crate::error::DeviceError;
use crate::memory::Memory;

const RESERVED: i32 = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;

/// A reserved range of addresses. Unmapped pages stay inaccessible, so a stray access faults instead
/// of corrupting memory.
pub(crate) struct HostMemory {
    base: usize,
    len: usize,
}

impl HostMemory {
    pub(crate) fn reserve(len: usize) -> Result<Self, DeviceError> {
        // SAFETY: this makes a new mapping, at an address that the system chooses.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, RESERVED, -1, 0) };
        check("mmap", base != libc::MAP_FAILED)?;
        let base = base.expose_provenance();
        Ok(Self { base, len })
    }

    fn start_of(&self, offsets: &Range<usize>) -> *mut libc::c_void {
        assert!(offsets.start <= offsets.end && offsets.end <= self.len);
        ptr::with_exposed_provenance_mut(self.base + offsets.start)
    }
}

impl Memory for HostMemory {
    fn base(&self) -> usize {
        self.base
    }

    fn map(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: `self` owns the pages, and allowing access invalidates nothing.
        let status = unsafe { libc::mprotect(self.start_of(&offsets), offsets.len(), access) };
        check("mprotect", status == 0)
    }

    unsafe fn unmap(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        let (start, flags) = (self.start_of(&offsets), RESERVED | libc::MAP_FIXED);
        // SAFETY: this replaces pages that `self` owns with empty ones, and the caller says that they
        // are unused.
        let at = unsafe { libc::mmap(start, offsets.len(), libc::PROT_NONE, flags, -1, 0) };
        check("mmap", at != libc::MAP_FAILED)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and the workers that used it have ended.
        let status = unsafe { libc::munmap(self.start_of(&(0..self.len)), self.len) };
        if let Err(error) = check("munmap", status == 0) {
            tracing::warn!(%error, "the pool's addresses were not freed");
        }
    }
}

fn check(call: &'static str, succeeded: bool) -> Result<(), DeviceError> {
    match succeeded {
        true => Ok(()),
        false => Err(DeviceError::from_os(call, &io::Error::last_os_error())),
    }
}
