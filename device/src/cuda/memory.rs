//! Owners of device and pinned memory.

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, driver};
use super::ffi::warn_if_not_freed;
use super::graph::between_captures;
use crate::error::DeviceError;
use crate::memory::Memory;

fn page_properties(context: &Context) -> sys::CUmemAllocationProp {
    // SAFETY: zero is a valid value of every field, and means "none" or "default".
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = context.device();
    properties
}

pub(super) fn page_size(context: &Context) -> Result<usize, DeviceError> {
    let (mut page, properties) = (0, page_properties(context));
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the call reads the properties and writes one integer.
    context.with(|| unsafe {
        driver!(cuMemGetAllocationGranularity(&mut page, &properties, least))
    })?;
    Ok(page)
}

/// The pool's address range. Each page is an allocation of its own, so that any can be unmapped.
pub(super) struct PagedMemory {
    context: Arc<Context>,
    base: usize,
    len: usize,
    page: usize,
    mapped: BTreeSet<usize>,
    abandoned: bool,
}

impl PagedMemory {
    pub(super) fn reserve(
        context: &Arc<Context>,
        len: usize,
        page: usize,
    ) -> Result<Self, DeviceError> {
        let mut base = 0;
        // SAFETY: the call writes one address.
        context.with(|| unsafe { driver!(cuMemAddressReserve(&mut base, len, page, 0, 0)) })?;
        Ok(Self {
            context: context.clone(),
            base: base as usize,
            len,
            page,
            mapped: BTreeSet::new(),
            abandoned: false,
        })
    }

    fn map_pages(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        let properties = page_properties(&self.context);
        for offset in offsets.clone().step_by(self.page) {
            let (mut page, address) = (0, (self.base + offset) as u64);
            // SAFETY: this maps a new allocation at an address inside the reserved range. Once its
            // handle is released, the allocation lives exactly as long as the mapping.
            unsafe {
                driver!(cuMemCreate(&mut page, self.page, &properties, 0))?;
                let mapped = driver!(cuMemMap(address, self.page, 0, page, 0));
                if mapped.is_ok() {
                    self.mapped.insert(offset);
                }
                mapped.and(driver!(cuMemRelease(page)))?;
            }
        }
        let access = sys::CUmemAccessDesc {
            location: properties.location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let start = (self.base + offsets.start) as u64;
        // SAFETY: these pages were just mapped.
        unsafe { driver!(cuMemSetAccess(start, offsets.len(), &access, 1)) }
    }
}

impl Memory for PagedMemory {
    fn base(&self) -> usize {
        self.base
    }

    fn map(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        assert!(offsets.end <= self.len && self.mapped.range(offsets.clone()).next().is_none());
        let outcome = self.context.clone().with(|| self.map_pages(offsets.clone()));
        if outcome.is_err() {
            // SAFETY: the caller has not been told that these pages are mapped, so nothing uses
            // them.
            unsafe { self.unmap(offsets) }?;
        }
        outcome
    }

    unsafe fn unmap(&mut self, offsets: Range<usize>) -> Result<(), DeviceError> {
        self.context.with(|| {
            while let Some(&offset) = self.mapped.range(offsets.clone()).next() {
                // SAFETY: the page is mapped, and the caller says that it is unused.
                unsafe { driver!(cuMemUnmap((self.base + offset) as u64, self.page)) }?;
                self.mapped.remove(&offset);
            }
            Ok(())
        })
    }

    fn abandon(&mut self) {
        self.abandoned = true;
    }
}

impl Drop for PagedMemory {
    fn drop(&mut self) {
        if self.abandoned {
            return;
        }
        // SAFETY: the memory is dropped after the streams, which wait for their work when dropped.
        warn_if_not_freed(unsafe { self.unmap(0..self.len) }.and_then(|()| {
            // SAFETY: `self` owns the range, and nothing is mapped in it.
            (self.context).with(|| unsafe { driver!(cuMemAddressFree(self.base as u64, self.len)) })
        }));
    }
}

/// Device memory outside the pool.
pub(super) struct DeviceBuffer {
    context: Arc<Context>,
    pub(super) address: usize,
}

impl DeviceBuffer {
    pub(super) fn new(context: &Arc<Context>, len: usize) -> Result<Self, DeviceError> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        context.with(|| unsafe { driver!(cuMemAlloc_v2(&mut address, len)) })?;
        let (context, address) = (context.clone(), address as usize);
        Ok(Self { context, address })
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and the lane that used it has waited for its stream.
        let free = || unsafe { driver!(cuMemFree_v2(self.address as u64)) };
        warn_if_not_freed(between_captures(|| self.context.with(free)));
    }
}

/// Page-locked host memory. Under unified addressing, kernels reach it by the same address.
pub(super) struct PinnedBuffer {
    context: Arc<Context>,
    pub(super) address: usize,
}

impl PinnedBuffer {
    pub(super) fn new(context: &Arc<Context>, len: usize) -> Result<Self, DeviceError> {
        let mut start = ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the call writes one pointer.
        context.with(|| unsafe { driver!(cuMemHostAlloc(&mut start, len, flags)) })?;
        let (context, address) = (context.clone(), start.expose_provenance());
        Ok(Self { context, address })
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: `self` owns the memory, and whoever gave it to the GPU has waited for that work.
        let free = || unsafe { driver!(cuMemFreeHost(start)) };
        warn_if_not_freed(between_captures(|| self.context.with(free)));
    }
}
