//! The address range that a device's pool lives in.
#![allow(unsafe_code, reason = "declares the contract of unmapping")]

use std::ops::Range;

use crate::error::DeviceError;

/// A reserved range of addresses. Dropping it unmaps and frees all of it.
pub trait Memory: Send {
    /// The address of offset zero.
    fn base(&self) -> usize;

    /// Puts memory behind all of these whole pages, or behind none of them.
    fn map(&mut self, offsets: Range<usize>) -> Result<(), DeviceError>;

    /// Gives these whole pages back to the system.
    ///
    /// # Safety
    /// Nothing is using them, or will before they are mapped again.
    unsafe fn unmap(&mut self, offsets: Range<usize>) -> Result<(), DeviceError>;

    /// The process is exiting with work in flight, so dropping must leave the pages alone.
    fn abandon(&mut self) {}
}
